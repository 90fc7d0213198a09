/** Who may send traffic to a sandbox. Its host asks, and so does the API before it wakes one. */
import type { IncomingMessage, ServerResponse } from 'node:http';
import { envdPort, fileSignature } from './envd.js';
import { headerOf, sendJson, urlOf } from './http.js';
import { type Keys, sameSecret } from '../keys.js';
import type { Ingress } from '../sandbox/sandbox.js';

export const isOpenToAll = (request: IncomingMessage): boolean =>
  request.method === 'OPTIONS' || urlOf(request).pathname === '/health';

const isAmong = (given: string, accepted: readonly string[]): boolean =>
  accepted.some((each) => sameSecret(given, each));

function envdRefusal(request: IncomingMessage, tokens: readonly string[]): string | undefined {
  const { pathname, searchParams: query } = urlOf(request);
  const given = headerOf(request, 'x-access-token');
  const signature = query.get('signature');
  if (given !== undefined) {
    return isAmong(given, tokens) ? undefined : 'access token present in header but does not match';
  }
  if (isOpenToAll(request)) return undefined;
  if (pathname !== '/files') return 'unauthorized access, please provide a valid access token';
  if (signature === null) return 'missing signature query parameter';
  const signatures = tokens.map((token) => fileSignature(query, request.method === 'GET' ? 'read' : 'write', token));
  if (!isAmong(signature, signatures)) return 'invalid signature';
  const expiry = query.get('signature_expiration');
  return expiry && !(Number(expiry) >= Date.now() / 1000) ? 'signature is already expired' : undefined;
}

/** Answers the request and returns true if it may not pass. */
export function denyAccess(
  keys: Keys,
  { sandboxId, ingress }: { readonly sandboxId: string; readonly ingress?: Ingress },
  port: number,
  request: IncomingMessage,
  response: ServerResponse,
): boolean {
  if (port === envdPort) {
    const message = envdRefusal(request, keys.acceptedTokens('envd', sandboxId));
    const isRpc = /^\/(process|filesystem)\./.test(request.url ?? '');
    if (message !== undefined) sendJson(response, 401, { code: isRpc ? 'unauthenticated' : 401, message });
    return message !== undefined;
  }
  const token = headerOf(request, 'e2b-traffic-access-token') ?? '';
  const isPublic = ingress?.allowPublicTraffic !== false && port !== ingress?.interpreterPort;
  if (isPublic || isAmong(token, keys.acceptedTokens('traffic', sandboxId))) return false;
  const message = "The sandbox's ports need its traffic token in the e2b-traffic-access-token header";
  sendJson(response, 403, { code: 403, message, sandboxId });
  return true;
}
