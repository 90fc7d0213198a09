import { type IncomingMessage, request as send, type ServerResponse } from 'node:http';
import { connect as connectTls } from 'node:tls';
import { ignore } from '../../domain/async.js';
import { endToEnd, relayResponse, relayUpgrade, sendJson } from '../../domain/http/http.js';
import { connectToPort } from '../guest/port-stream.js';
import type { LiveSandbox } from '../sandboxes/live-sandbox.js';

/** Tells interpreter/server/routes.py the sandbox's variables, since its kernels started before the sandbox did. */
const encodedEnvironment = ({ environment }: LiveSandbox): string =>
  Buffer.from(JSON.stringify(environment)).toString('base64');

/** Passes an HTTP request, or a WebSocket, to a server in the guest. */
export async function proxyToPort(
  sandbox: LiveSandbox,
  port: number,
  request: IncomingMessage,
  response: ServerResponse,
  isUpgrade: boolean,
): Promise<void> {
  const { sandboxId, ingress } = sandbox;
  const refuse = (message: string): void => {
    sendJson(response, 502, { code: 502, message, sandboxId, port });
  };
  await sandbox.guest.ready;
  const stream = await connectToPort(sandbox.guest.agent, port).catch(ignore);
  if (!stream) {
    refuse('The sandbox is running but port is not open');
    return;
  }
  if (response.destroyed) {
    stream.destroy();
    return;
  }
  response.once('close', () => stream.destroy());

  const headers = endToEnd(request.headers, isUpgrade);
  // The sandbox's own credentials are not the guest's business.
  delete headers['x-access-token'];
  delete headers['e2b-traffic-access-token'];
  if (port === ingress?.interpreterPort) headers['x-coppice-environment'] = encodedEnvironment(sandbox);
  if (ingress?.maskRequestHost) {
    headers['x-forwarded-host'] = headers.host;
    headers.host = ingress.maskRequestHost.replaceAll('${PORT}', String(port));
  }
  // The agent has already shown which guest this is, and a guest's certificate is of its own making.
  const connection = ingress?.httpsPorts?.includes(port)
    ? connectTls({ socket: stream, rejectUnauthorized: false }).on('error', ignore)
    : stream;
  const outgoing = send({
    method: request.method,
    path: request.url,
    headers,
    createConnection: () => connection,
  });
  const fail = (): void => {
    if (!response.writableEnded) refuse(`The server on port ${port} closed the connection or did not speak HTTP`);
  };
  outgoing.on('error', fail);
  outgoing.on('response', (answer) => {
    relayResponse(answer, response);
  });
  if (!isUpgrade) {
    // Node would drop an upgrade that was not asked for with no error, and leave the caller waiting.
    outgoing.on('upgrade', fail);
    request.pipe(outgoing);
    return;
  }
  outgoing.end().on('upgrade', (answer, far, head) => {
    relayUpgrade(answer, far, head, request.socket);
  });
}
