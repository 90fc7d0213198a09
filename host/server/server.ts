import type { IncomingMessage, ServerResponse } from 'node:http';
import { createServer, type Server } from 'node:https';
import { json } from 'node:stream/consumers';
import { denyAccess } from '../../domain/http/access.js';
import { envdPort, hostHeaders } from '../../domain/http/envd.js';
import { errorTable, problemOf } from '../../domain/errors.js';
import { hostSide } from '../../domain/http/host-link.js';
import { headerOf, sendJson, serverOptions, upgradesFor, urlOf } from '../../domain/http/http.js';
import type { Keys } from '../../domain/keys.js';
import { type Hint, hintPath } from '../../domain/sandbox/hints.js';
import { serveEnvd } from './envd/envd.js';
import { proxyToPort } from './port-proxy.js';
import type { Sandboxes } from '../sandboxes/sandboxes.js';

const maxStreamsPerSandbox = 2048;

export interface ServerParts {
  readonly hostId: string;
  readonly sandboxes: Sandboxes;
  readonly keys: Keys;
  readonly hasLease: () => boolean;
  readonly onHint: (hint: Hint) => void;
  /** Questions from the API that are not traffic to a guest: `GET /<name>/<id>`. */
  readonly queries: Readonly<Record<string, (id: string, query: URLSearchParams) => Promise<unknown>>>;
}

/**
 * An offer that the API gave up on can still arrive, after a partition, with its head alone. An upload empties its file
 * first, so it must wait for the body to begin.
 */
async function isAbandonedUpload(request: IncomingMessage): Promise<boolean> {
  if (request.method !== 'POST' || urlOf(request).pathname !== '/files') return false;
  if (request.headers['content-length'] === '0') return false;
  await new Promise<void>((resolve) => {
    const settle = (): void => {
      request.off('readable', settle).off('close', settle);
      resolve();
    };
    request.on('readable', settle).on('close', settle);
  });
  return request.destroyed && !request.complete;
}

/** The host's one port. Only a holder of the cluster's secret can connect. */
export function createHostServer({ hostId, sandboxes, keys, hasLease, onHint, queries }: ServerParts): Server {
  async function route(request: IncomingMessage, response: ServerResponse, isUpgrade: boolean): Promise<void> {
    const refuse = (status: number, message: string): void => {
      sendJson(response.setHeader(hostHeaders.refused, '1'), status, { code: status, message });
    };
    const sandboxId = headerOf(request, hostHeaders.sandbox);
    const sandbox = sandboxes.find(sandboxId ?? '');
    const port = Number(headerOf(request, hostHeaders.port));
    if (sandboxId === undefined && request.url === hintPath) {
      const hint = (await json(request)) as Hint;
      if (hasLease()) onHint(hint);
      response.writeHead(204).end();
    } else if (sandboxId === undefined) {
      const url = urlOf(request);
      const [, name = '', id = ''] = url.pathname.split('/');
      const query = Object.hasOwn(queries, name) ? queries[name] : undefined;
      if (query) sendJson(response, 200, (await query(id, url.searchParams)) ?? null);
      else refuse(404, 'No such query');
    } else if (
      !sandbox ||
      sandbox.isFallingAsleep ||
      !hasLease() ||
      sandbox.placement.epoch < Number(headerOf(request, hostHeaders.epoch))
    ) {
      refuse(421, 'This host does not run that sandbox');
    } else if (denyAccess(keys, sandbox, port, request, response)) {
      return;
    } else if (sandbox.streamCount >= maxStreamsPerSandbox) {
      sendJson(response, 429, {
        code: 429,
        message: `A sandbox may have ${maxStreamsPerSandbox} requests open at most`,
      });
    } else {
      // The API sends no body until now, so after a refusal it can still ask another host.
      if (request.headers.expect) response.writeContinue();
      sandbox.track(response);
      if (port === envdPort && (await isAbandonedUpload(request))) return;
      if (port === envdPort) await serveEnvd(sandbox, request, response);
      else await proxyToPort(sandbox, port, request, response, isUpgrade);
    }
  }

  const serve = (request: IncomingMessage, response: ServerResponse, isUpgrade = false): void => {
    route(request, response, isUpgrade).catch((error: unknown) => {
      const { type, message } = problemOf(error);
      sendJson(response, errorTable[type].status, { code: errorTable[type].status, type, message });
    });
  };
  return createServer({ ...serverOptions, ...hostSide(keys, hostId) }, serve)
    .on('checkContinue', serve)
    .on('upgrade', upgradesFor(serve));
}
