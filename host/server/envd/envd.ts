import type { IncomingMessage, ServerResponse } from 'node:http';
import { createContextValues } from '@connectrpc/connect';
import { connectNodeAdapter } from '@connectrpc/connect-node';
import { sendJson, urlOf } from '../../../domain/http/http.js';
import type { LiveSandbox } from '../../sandboxes/live-sandbox.js';
import { sandboxKey } from './context.js';
import { transferFile } from './file-transfer.js';
import { filesystemService } from './filesystem-service.js';
import { Filesystem } from './gen/filesystem_pb.js';
import { Process } from './gen/process_pb.js';
import { processService } from './process-service.js';

const maxRpcBytes = 32 << 20;

const browserHeaders = {
  'access-control-allow-origin': '*',
  'access-control-allow-methods': 'GET, POST',
  'access-control-allow-headers': '*, authorization',
  'access-control-expose-headers': '*',
};

const sandboxOfRequest = new WeakMap<object, LiveSandbox>();

const serveRpc = connectNodeAdapter({
  routes: (router) => router.service(Process, processService).service(Filesystem, filesystemService),
  contextValues: (request) => createContextValues().set(sandboxKey, sandboxOfRequest.get(request)),
  acceptCompression: [],
  readMaxBytes: maxRpcBytes,
  jsonOptions: { ignoreUnknownFields: true },
  grpc: false,
  grpcWeb: false,
});

/** E2B's envd, served on the host: tokens never enter the guest, and the guest needs no network. */
export async function serveEnvd(
  sandbox: LiveSandbox,
  request: IncomingMessage,
  response: ServerResponse,
): Promise<void> {
  const url = urlOf(request);
  if (request.headers.origin) response.setHeaders(new Map(Object.entries(browserHeaders)));
  if (request.method === 'OPTIONS' || url.pathname === '/health') {
    response.writeHead(204).end();
    return;
  }
  const isRpc = /^\/(process|filesystem)\./.test(url.pathname);
  await sandbox.guest.ready;
  if (isRpc) {
    sandboxOfRequest.set(request, sandbox);
    serveRpc(request, response);
  } else if (url.pathname === '/files' && (request.method === 'GET' || request.method === 'POST')) {
    await transferFile(sandbox, request, response, url.searchParams);
  } else if (url.pathname === '/envs') {
    sendJson(response, 200, sandbox.environment);
  } else {
    sendJson(response, 404, { code: 404, message: `envd has no ${request.method ?? ''} ${url.pathname}` });
  }
}
