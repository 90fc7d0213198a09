/**
 * Takes the connections to ports 80 and 443 that a sandbox's rules cannot judge by address. It reads the name that each
 * asks for. It ends TLS only where a header rule covers that name, and otherwise passes the bytes on untouched.
 */
import { once } from 'node:events';
import { createServer as createHttpServer, type IncomingMessage, type ServerResponse } from 'node:http';
import { createServer, type Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { connect as connectTls, createSecureContext, rootCertificates, type SecureContext, TLSSocket } from 'node:tls';
import { LRUCache } from 'lru-cache';
import { getExtensionData, readTlsClientHello } from 'read-tls-client-hello';
import { ignore, within } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { serverOptions, upgradesFor } from '../../domain/http/http.js';
import { allowsName, type Egress, isDomain } from '../../domain/sandbox/network.js';
import { headersFor, openRules } from '../../domain/secrets/header-rules.js';
import { addon } from '../../native/addon.js';
import { isInRanges, webProxyPort } from '../network/addresses.js';
import type { Authority } from '../network/authority.js';
import { rangesAllowedBy } from '../network/rules.js';
import type { Site } from '../network/site.js';
import type { Slot } from '../network/slot.js';
import { type SecretSource, withRule } from './headers.js';
import { type Passage, Relay } from './relay.js';

const maxConnections = 1024;
const helloWaitMs = 60_000;

/** `other.org:x.example.com` ends as an allowed name does, and a server may read only its start. */
const isHostName = (name: string): boolean => isDomain(name) && !name.includes('*');

/** Its address has been judged already, but may be open only because an allowed name led to it. */
function mayAskFor(egress: Egress | undefined, address: string, name: string): boolean {
  return (
    !egress?.allowOut.some(isDomain) ||
    allowsName(egress, isHostName(name) ? name : '') ||
    isInRanges(address, rangesAllowedBy(egress))
  );
}

const forbidden = (cause: string): CoppiceError => new CoppiceError('Forbidden', cause);

/** A path that is a whole URL would name another host than the header does. */
function requirePlainPath({ url = '' }: IncomingMessage): void {
  if (!url.startsWith('/') && url !== '*') throw forbidden('its target must be a path');
}

/** An orderly end is passed on as one, and a cut as a cut. */
function join(near: Socket, far: Socket): void {
  near.pipe(far).pipe(near);
  far.once('close', () => far.readableEnded || near.resetAndDestroy());
}

export interface GuestsProxy {
  /** Cuts the connections that the slot's new rules would not have let begin so. */
  readonly review: () => void;
}

export class WebProxy {
  #authority: Promise<Authority> | undefined;
  #trustingSite: Promise<Site> | undefined;
  #trusted: SecureContext | undefined;
  readonly #contexts = new LRUCache<string, Promise<SecureContext>>({ max: 1000 });

  constructor(private readonly parts: SecretSource & { readonly site: Site }) {}

  /** Its library is loaded on first need. */
  get #signer(): Promise<Authority> {
    const { keys } = this.parts;
    this.#authority ??= import('../network/authority.js').then(({ openAuthority }) =>
      openAuthority(keys.headerAuthorityKey(), `Coppice header rules ${keys.fingerprint}`),
    );
    return this.#authority;
  }

  /** What a guest that has header rules is equipped with. */
  get trustingSite(): Promise<Site> {
    const { site, keys } = this.parts;
    this.#trustingSite ??= this.#signer.then(({ certificate }) =>
      site.withAuthority({ certificate, name: keys.fingerprint }),
    );
    return this.#trustingSite;
  }

  #ruleFor(egress: Egress | undefined, name: string) {
    if (!egress?.headerRules || !isHostName(name)) return undefined;
    const { team, rules } = openRules(this.parts.keys, egress.headerRules);
    const headers = headersFor(rules, name);
    return headers && { team, headers };
  }

  /** The guest has chosen the address, so only the certificate shows that a secret goes to the right site. */
  async #secure(socket: Socket, servername: string): Promise<Duplex> {
    this.#trusted ??= createSecureContext({ ca: [...rootCertificates, ...this.parts.site.authorities] });
    const secured = connectTls({ socket, servername, secureContext: this.#trusted, rejectUnauthorized: true });
    await once(secured.on('error', ignore), 'secureConnect');
    return secured;
  }

  async #endTls(near: Socket, name: string): Promise<TLSSocket> {
    const context = this.#contexts.get(name) ?? this.#signer.then(({ contextFor }) => contextFor(name));
    this.#contexts.set(name, context);
    const secured = new TLSSocket(near, { isServer: true, secureContext: await context, ALPNProtocols: ['http/1.1'] });
    return secured.on('error', ignore);
  }

  /** Until the slot is closed. */
  async serve(slot: Slot): Promise<GuestsProxy> {
    const relays = new WeakMap<Duplex, Relay>();
    const stillHolds = new Map<Socket, () => boolean>();
    const onRequest = (request: IncomingMessage, response: ServerResponse, isUpgrade = false): void => {
      // Each request that a guest sent ahead of its answers would wait in memory.
      if (response.socket) void relays.get(request.socket)?.pass(request, response, isUpgrade);
      else request.socket.destroy();
    };
    const http = createHttpServer({ ...serverOptions, maxHeaderSize: 64 << 10 }, onRequest);
    http.on('upgrade', upgradesFor(onRequest));
    const relay = (socket: Socket, passage: Passage): void => {
      const own = new Relay(passage);
      relays.set(socket, own);
      socket.once('close', () => own.destroy());
      http.emit('connection', socket);
    };

    const take = async (near: Socket): Promise<void> => {
      const { address, port } = addon().originalDestination(
        (near as unknown as { _handle: { fd: number } })._handle.fd,
      );
      const connect = async (): Promise<Socket> => {
        const far = await slot.connect(address, port);
        const drop = (): void => void (near.readableEnded && near.writableEnded ? far.end() : far.destroy());
        if (near.destroyed) far.destroy();
        near.once('close', drop);
        return far.once('close', () => near.off('close', drop));
      };
      const requireName = (name: string): void => {
        if (!mayAskFor(slot.egress, address, name)) throw forbidden(`the sandbox's network rules do not allow ${name}`);
        stillHolds.set(near, () => mayAskFor(slot.egress, address, name));
      };
      if (port === 80) {
        return relay(near, {
          connect,
          admit(request, name, headers) {
            requirePlainPath(request);
            requireName(name);
            return Promise.resolve(headers);
          },
        });
      }

      const hello = await within(helloWaitMs, 'The hello', readTlsClientHello(near).catch(ignore));
      const name = (hello && getExtensionData(hello, 'sni'))?.serverName?.toLowerCase().replace(/\.$/, '') ?? '';
      if (near.destroyed) return;
      requireName(name);
      if (!this.#ruleFor(slot.egress, name)) {
        stillHolds.set(near, () => mayAskFor(slot.egress, address, name) && !this.#ruleFor(slot.egress, name));
        return join(near, await connect());
      }
      relay(await this.#endTls(near, name), {
        connect: async () => this.#secure(await connect(), name),
        admit: async (request, hostName, headers) => {
          requirePlainPath(request);
          // Or the secret could go to a neighbour behind the same server, or come back in an echo.
          if (hostName !== name) throw forbidden(`its Host header must be ${name}, as in the TLS handshake`);
          if (request.method === 'TRACE') throw forbidden('TRACE is not allowed where a header rule holds');
          const rule = this.#ruleFor(slot.egress, name);
          return rule ? withRule(this.parts, rule.team, rule.headers, headers) : headers;
        },
      });
    };

    const server = createServer({ noDelay: true, allowHalfOpen: true }, (near) => {
      near.on('error', ignore).once('close', () => stillHolds.delete(near));
      take(near).catch(() => near.resetAndDestroy());
    });
    server.maxConnections = maxConnections;
    await slot.serve(server, webProxyPort);
    return { review: () => stillHolds.forEach((holds, near) => holds() || near.destroy()) };
  }
}
