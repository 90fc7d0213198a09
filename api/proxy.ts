import type { ClientRequest, IncomingMessage, ServerResponse } from 'node:http';
import type { Socket } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { TLSSocket } from 'node:tls';
import { denyAccess, isOpenToAll } from '../domain/http/access.js';
import { hasType } from '../domain/errors.js';
import type { Keys } from '../domain/keys.js';
import { backoffMs, ignore } from '../domain/async.js';
import { envdPort, hostHeaders } from '../domain/http/envd.js';
import { endToEnd, headerOf, relayResponse, relayUpgrade, sendJson, urlOf } from '../domain/http/http.js';
import { proxiedRequests } from '../domain/process/metrics.js';
import { idSchema } from '../domain/fleet/machine.js';
import type { HostClient } from './host-client.js';
import type { Route, Router } from './router.js';

/** Long enough for a host worker to restart, or a sandbox to be recovered elsewhere. */
const findWaitMs = 45_000;
const acceptWaitMs = 4000;

export interface Destination {
  /** Absent for a signed URL that does not name it. */
  readonly sandboxId?: string;
  readonly port: number;
}

/** Gives nothing for a request that is for the control plane. */
export function destinationOf(request: IncomingMessage): Destination | undefined {
  const [, port, sandboxId] = /^(\d{1,5})-([a-z0-9]+)\./.exec(request.headers.host?.toLowerCase() ?? '') ?? [];
  if (sandboxId !== undefined) return { sandboxId, port: Number(port) };
  const named = headerOf(request, 'e2b-sandbox-id');
  if (named !== undefined) return { sandboxId: named, port: Number(headerOf(request, 'e2b-sandbox-port') ?? envdPort) };
  return request.url?.startsWith('/files?') ? { port: envdPort } : undefined;
}

interface Exchange {
  readonly request: IncomingMessage;
  readonly response: ServerResponse;
  readonly isUpgrade: boolean;
}

/** Carries commands, files and port traffic to the host that runs the sandbox. None of it passes through Temporal. */
export class Proxy {
  constructor(
    private readonly router: Router,
    private readonly hosts: HostClient,
    private readonly keys: Keys,
    private readonly timeScale: number,
  ) {}

  async serve({ port, ...destination }: Destination, exchange: Exchange): Promise<void> {
    const { request, response } = exchange;
    const answer = (code: number, message: string, more = {}): void => {
      sendJson(response, code, { code, message, ...more });
    };
    const sandboxId =
      destination.sandboxId ?? (await this.router.findSigner(urlOf(request).searchParams, request.method));
    if (sandboxId === undefined) return answer(401, 'invalid signature');
    if (!Number.isInteger(port) || port < 1 || port > 65535) return answer(400, 'The port must be from 1 to 65535');

    proxiedRequests.inc({ kind: port === envdPort ? 'envd' : 'port' });
    const deadline = Date.now() + findWaitMs * this.timeScale;
    for (let attempt = 0; !response.destroyed; attempt++) {
      const route = idSchema.safeParse(sandboxId).success ? await this.router.find(sandboxId, attempt > 0) : 'gone';
      if (route === 'gone') return answer(502, 'The sandbox was not found', { sandboxId });
      if (route !== 'wait' && 'sleeper' in route) {
        if (denyAccess(this.keys, route.sleeper, port, request, response)) return;
        // Anyone may ask for these two, so they must not cost the owner a resume.
        if (port === envdPort && isOpenToAll(request) && !request.headers['x-access-token']) {
          return answer(502, 'The sandbox was not found', { sandboxId });
        }
        await this.router.wake(route.sleeper).catch((error: unknown) => {
          if (!hasType(error, 'SandboxNotFound')) throw error;
        });
      } else if (route !== 'wait') {
        const wasTaken = await this.#offer(sandboxId, port, route, exchange, attempt > 0);
        if (wasTaken) return;
      }
      if (Date.now() > deadline) return answer(503, 'The host of the sandbox cannot be reached', { sandboxId });
      if (attempt > 0) await sleep(backoffMs(attempt, 10, 500));
    }
  }

  /** False if the host did not take the request, none of whose body has then been read. */
  async #offer(sandboxId: string, port: number, route: Route, exchange: Exchange, isRetry: boolean): Promise<boolean> {
    const { request, isUpgrade } = exchange;
    const url = await this.hosts.urlOf(route.hostId, isRetry).catch(ignore);
    if (url === undefined) return false;
    const outgoing = this.hosts.send(route.hostId, url, {
      method: request.method,
      path: request.url,
      headers: {
        ...endToEnd(request.headers, isUpgrade),
        ...(!request.headers['transfer-encoding'] && { 'content-length': request.headers['content-length'] ?? '0' }),
        expect: '100-continue',
        [hostHeaders.sandbox]: sandboxId,
        [hostHeaders.epoch]: route.epoch,
        [hostHeaders.port]: port,
      },
    });
    return new Promise((resolve) => {
      const timer = setTimeout(() => outgoing.destroy(), acceptWaitMs * this.timeScale);
      const settle = (isTaken: boolean): void => {
        clearTimeout(timer);
        resolve(isTaken);
      };
      const onEarlyAnswer = (answer: IncomingMessage): void => {
        const isRefusal = hostHeaders.refused in answer.headers && answer.statusCode === 421;
        settle(!isRefusal);
        if (isRefusal) {
          outgoing.destroy();
          return;
        }
        answer.once('end', () => outgoing.destroy());
        relayResponse(answer, exchange.response);
      };
      outgoing.once('response', onEarlyAnswer);
      outgoing.once('close', () => settle(false));
      outgoing.once('continue', () => {
        settle(true);
        const isRpc = port === envdPort && /^\/(process|filesystem)\./.test(request.url ?? '');
        outgoing.off('response', onEarlyAnswer);
        connect(outgoing, exchange, isRpc);
      });
    });
  }
}

/**
 * Over HTTP/1.1, E2B's Python SDK 2.45 asks whether the sandbox has gone only if an RPC ends in a TCP reset. For a file
 * transfer it asks only after a plain close.
 */
function reset({ socket }: ServerResponse): void {
  // Node can reset only the TCP socket under a TLS one, and has no public name for it.
  const tcp = socket instanceof TLSSocket ? (socket as { _parent?: Socket | null })._parent : socket;
  if (tcp && !tcp.destroyed) tcp.resetAndDestroy();
}

/** What comes in one turn of the event loop leaves in one write, so a command's last event and its end wake a client once. */
function writeByTurn(answer: IncomingMessage, { socket }: ServerResponse): void {
  let isHolding = false;
  const hold = (): void => {
    if (isHolding) return;
    isHolding = true;
    socket?.cork();
    setImmediate(() => {
      isHolding = false;
      socket?.uncork();
    });
  };
  hold();
  answer.on('data', hold);
}

function connect(outgoing: ClientRequest, { request, response, isUpgrade }: Exchange, isRpc: boolean): void {
  let isAnswered = false;
  const cut = (): void => {
    if (isRpc) reset(response);
    response.destroy();
  };
  outgoing.once('response', (answer) => {
    isAnswered = true;
    answer.once('close', () => {
      if (!answer.complete) cut();
    });
    answer.once('end', () => {
      if (outgoing.writableEnded) return;
      // What is left of a body that the host has stopped reading.
      request.unpipe().resume();
      outgoing.destroy();
    });
    if (isRpc) writeByTurn(answer, response);
    relayResponse(answer, response);
  });
  outgoing.once('upgrade', (answer, far, head) => {
    isAnswered = true;
    relayUpgrade(answer, far, head, request.socket);
  });
  outgoing.once('close', () => {
    if (!isAnswered) cut();
  });
  response.once('close', () => {
    if (!isAnswered) outgoing.destroy();
  });
  if (response.destroyed) outgoing.destroy();
  else if (isUpgrade) outgoing.end();
  else request.pipe(outgoing);
}
