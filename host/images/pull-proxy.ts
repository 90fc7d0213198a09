/**
 * The proxy of the Docker daemons in this host's guests. It answers for every registry itself, from the layer cache, so
 * no byte that a guest sends is passed on, and no login comes near one.
 */
import { open, readFile } from 'node:fs/promises';
import { createServer, type IncomingMessage, type ServerResponse } from 'node:http';
import type { Socket } from 'node:net';
import { pipeline } from 'node:stream/promises';
import { TLSSocket } from 'node:tls';
import { LRUCache } from 'lru-cache';
import { z } from 'zod';
import { ignore } from '../../domain/async.js';
import { CoppiceError, hasType, messageOf } from '../../domain/errors.js';
import type { Keys } from '../../domain/keys.js';
import { requireRegistry } from '../../domain/teams/contacts.js';
import type { Team } from '../../domain/teams/names.js';
import { type ImageMap, parseImageName } from '../../domain/templates/image-name.js';
import type { Teams } from '../../storage/teams/teams.js';
import { pullProxyPort } from '../network/addresses.js';
import type { Authority } from '../network/authority.js';
import type { Slot } from '../network/slot.js';
import { inUseMs, type LayerCache } from './layer-cache.js';

const maxConnections = 32;
/** Of one guest, waiting for the host's turn to fetch. */
const maxPulls = 8;
const route = /^\/v2\/(?:(.{1,300})\/(manifests|blobs)\/([\w.:-]{1,128}))?$/;
const manifestSchema = z.object({
  mediaType: z.string().optional(),
  manifests: z.array(z.object({ digest: z.string() })).optional(),
});

export interface PullProxyParts {
  readonly keys: Keys;
  readonly cache: LayerCache;
  readonly teams: Teams;
  readonly imageMap: ImageMap;
  /** Those that a guest may name although the image map does not. */
  readonly registries: readonly string[];
}

const denied = (cause: string): CoppiceError => new CoppiceError('Unauthorized', cause);

function refuse(response: ServerResponse, error: unknown): void {
  if (response.headersSent) {
    response.destroy();
    return;
  }
  const [status, code] = hasType(error, 'Unauthorized', 'Forbidden') ? [403, 'DENIED'] : [404, 'MANIFEST_UNKNOWN'];
  const message = error instanceof CoppiceError ? messageOf(error) : 'The host does not have that';
  response.writeHead(status, { 'content-type': 'application/json' });
  response.end(JSON.stringify({ errors: [{ code, message }] }));
}

export class PullProxy {
  #authority: Promise<Authority> | undefined;
  /** Docker asks for a tag, and then for the digests that it was given, which the image map may not know. */
  readonly #offered = new LRUCache<string, true>({ max: 10_000, ttl: inUseMs / 2 });

  constructor(private readonly parts: PullProxyParts) {}

  /** Its library is loaded on first need. */
  get authority(): Promise<Authority> {
    const secret = this.parts.keys.pullAuthorityKey();
    this.#authority ??= import('../network/authority.js').then(({ openAuthority }) =>
      openAuthority(secret, 'Coppice image pulls'),
    );
    return this.#authority;
  }

  /** Until the slot is closed. */
  serve(slot: Slot, team: Team): Promise<void> {
    const guest = { slot, team, pulls: 0 };
    const server = createServer((request, response) => {
      // Docker sends no request before it has the last one's answer. Each that waited would hold a file open.
      if (response.socket) this.#answer(guest, request, response).catch((error: unknown) => refuse(response, error));
      else request.socket.destroy();
    });
    const secure = async ({ url = '' }: IncomingMessage, socket: Socket): Promise<void> => {
      const secureContext = await (await this.authority).contextFor(new URL(`https://${url}`).hostname);
      socket.write('HTTP/1.1 200 OK\r\n\r\n');
      server.emit('connection', new TLSSocket(socket, { isServer: true, secureContext }).on('error', ignore));
    };
    server.on('connect', (request: IncomingMessage, socket: Socket) => {
      socket.on('error', ignore);
      if (socket instanceof TLSSocket) socket.destroy();
      else secure(request, socket).catch(() => socket.destroy());
    });
    server.maxConnections = maxConnections;
    return slot.serve(server, pullProxyPort);
  }

  async #answer(guest: { slot: Slot; team: Team; pulls: number }, request: IncomingMessage, response: ServerResponse) {
    const { host, pathname } = new URL(request.url ?? '', `https://${request.headers.host ?? ''}`);
    const [isKnown, path, kind, reference = ''] = route.exec(pathname) ?? [];
    if (!isKnown || !['GET', 'HEAD'].includes(request.method ?? '')) {
      throw denied("Docker's daemon can only pull images here");
    }
    if (path === undefined) {
      response.writeHead(200, { 'content-type': 'application/json' }).end('{}');
      return;
    }

    const repository = `${host === 'registry-1.docker.io' ? 'docker.io' : host}/${path}`;
    const { registry } = parseImageName(repository);
    if (!guest.slot.allows(registry.replace(/:\d+$/, ''))) {
      throw denied(`The sandbox's network rules do not allow ${registry}`);
    }
    requireRegistry(await this.parts.teams.get(guest.team), repository);
    if (kind === 'blobs') return this.#sendBlob(reference, request, response);
    if (guest.pulls === maxPulls) throw denied(`A sandbox may pull at most ${maxPulls} images at once`);
    guest.pulls++;
    const digest = await this.#find(repository, reference).finally(() => guest.pulls--);
    return this.#sendManifest(digest, response);
  }

  async #find(repository: string, reference: string): Promise<string> {
    const { imageMap, registries, cache } = this.parts;
    const name = `${repository}${reference.includes(':') ? '@' : ':'}${reference}`;
    if (this.#offered.has(name)) return reference;
    const location = imageMap.locate(name);
    if (location.kind === 'template') throw denied(`${name} is a template, which Docker cannot pull`);
    if (location.kind === 'registry' && !location.isMapped && !registries.includes(location.image.registry)) {
      throw denied(`${location.image.registry} is in neither COPPICE_GUEST_REGISTRIES nor COPPICE_IMAGE_MAP`);
    }
    const digest = await cache.fetch(location);
    const { manifests = [] } = await this.#readManifest(digest);
    for (const each of [{ digest }, ...manifests]) this.#offered.set(`${repository}@${each.digest}`, true);
    return digest;
  }

  async #readManifest(digest: string) {
    const content = await readFile(this.parts.cache.pathOf(digest));
    return { content, ...manifestSchema.parse(JSON.parse(content.toString())) };
  }

  async #sendManifest(digest: string, response: ServerResponse): Promise<void> {
    const { content, mediaType, manifests } = await this.#readManifest(digest);
    response.writeHead(200, {
      'content-type': mediaType ?? `application/vnd.oci.image.${manifests ? 'index' : 'manifest'}.v1+json`,
      'content-length': content.length,
      'docker-content-digest': digest,
    });
    response.end(content);
  }

  async #sendBlob(digest: string, { method }: IncomingMessage, response: ServerResponse): Promise<void> {
    const file = await open(this.parts.cache.pathOf(digest));
    try {
      response.writeHead(200, { 'content-length': (await file.stat()).size, 'docker-content-digest': digest });
      if (method === 'HEAD') response.end();
      else await pipeline(file.createReadStream({ autoClose: false }), response);
    } finally {
      await file.close();
    }
  }
}
