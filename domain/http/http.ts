import { type IncomingHttpHeaders, type IncomingMessage, ServerResponse, STATUS_CODES } from 'node:http';
import type { Duplex } from 'node:stream';
import { ignore } from '../async.js';

const hopByHop = new Set(['connection', 'keep-alive', 'proxy-connection', 'te', 'trailer', 'expect', 'upgrade']);

/** Clients keep idle connections for 300 s, and must be the ones to close them. */
export const serverOptions = { keepAliveTimeout: 620_000, requestTimeout: 0, noDelay: true } as const;

export const headerOf = (request: IncomingMessage, name: string): string | undefined =>
  [request.headers[name]].flat()[0];

export const urlOf = (request: IncomingMessage): URL =>
  new URL(`http://host${request.url?.startsWith('/') ? request.url : '/'}`);

/** What a proxy may pass on. Coppice's own headers never cross one, in either direction. */
export function endToEnd(headers: IncomingHttpHeaders, keepUpgrade = false): IncomingHttpHeaders {
  const passed = Object.entries(headers).filter(([name]) => !hopByHop.has(name) && !name.startsWith('x-coppice-'));
  return { ...Object.fromEntries(passed), ...(keepUpgrade && { connection: 'Upgrade', upgrade: headers.upgrade }) };
}

export function sendJson(response: ServerResponse, status: number, body: unknown): void {
  if (response.headersSent) {
    response.destroy();
    return;
  }
  const text = JSON.stringify(body);
  response
    .writeHead(status, { 'content-type': 'application/json', 'content-length': Buffer.byteLength(text) })
    .end(text);
}

export function relayResponse(from: IncomingMessage, to: ServerResponse): void {
  try {
    to.writeHead(from.statusCode ?? 502, endToEnd(from.headers));
  } catch {
    from.destroy();
    to.destroy();
    return;
  }
  if (from.headers['content-length'] === undefined) to.flushHeaders();
  from.on('error', ignore).pipe(to);
  // A cut must reach the client as a cut, not as an orderly end.
  from.once('close', () => {
    if (!from.complete) to.destroy();
  });
  to.once('close', () => {
    if (!from.complete) from.destroy();
  });
}

export function writeHead(socket: Duplex, status: number, headers: IncomingHttpHeaders): void {
  const lines = Object.entries(headers).flatMap(([name, value = []]) => [value].flat().map((v) => `${name}: ${v}\r\n`));
  socket.write(`HTTP/1.1 ${status} ${STATUS_CODES[status] ?? ''}\r\n${lines.join('')}\r\n`, 'latin1');
}

/** Joins two connections after the far one has agreed to an upgrade. */
export function relayUpgrade(answer: IncomingMessage, far: Duplex, farHead: Buffer, near: Duplex): void {
  writeHead(near, 101, endToEnd(answer.headers, true));
  near.write(farHead);
  far.on('error', ignore).pipe(near).pipe(far);
  far.once('close', () => {
    if (!far.readableEnded) near.destroy();
  });
  near.once('close', () => {
    if (!near.readableEnded) far.destroy();
  });
}

/** Lets one handler serve plain requests and upgrades: it answers either through a response. */
export const upgradesFor =
  (serve: (request: IncomingMessage, response: ServerResponse, isUpgrade: boolean) => void) =>
  (request: IncomingMessage, _socket: Duplex, head: Buffer): void => {
    request.socket.on('error', ignore).unshift(head);
    const response = new ServerResponse(request);
    response.shouldKeepAlive = false;
    try {
      response.assignSocket(request.socket);
    } catch {
      // It was sent behind a request that has not been answered yet.
      request.socket.destroy();
      return;
    }
    serve(
      request,
      response.once('finish', () => request.socket.end()),
      true,
    );
  };
