/** Passes the HTTP requests of one of a guest's connections on, each once it has been judged. */
import { Agent, type IncomingHttpHeaders, type IncomingMessage, request as send, type ServerResponse } from 'node:http';
import type { Duplex } from 'node:stream';
import { errorTable, messageOf, problemOf } from '../../domain/errors.js';
import { endToEnd, relayResponse, relayUpgrade, sendJson } from '../../domain/http/http.js';

export interface Passage {
  readonly connect: () => Promise<Duplex>;
  /** Gives the headers to send to the host of that name, or throws. */
  readonly admit: (
    request: IncomingMessage,
    name: string,
    headers: IncomingHttpHeaders,
  ) => Promise<IncomingHttpHeaders>;
}

export class Relay extends Agent {
  constructor(private readonly passage: Passage) {
    super({ keepAlive: true, maxSockets: 1 });
  }

  override createConnection(_options: unknown, done?: (error: Error | null, stream: Duplex) => void): undefined {
    this.passage.connect().then(
      (stream) => done?.(null, stream),
      (error: unknown) => done?.(error as Error, undefined as never),
    );
  }

  async pass(request: IncomingMessage, response: ServerResponse, isUpgrade: boolean): Promise<void> {
    const name = (request.headers.host ?? '').toLowerCase().replace(/\.?(:\d+)?$/, '');
    const refuse = (error: unknown): void => {
      const status = problemOf(error).type === 'Forbidden' ? errorTable.Forbidden.status : 502;
      sendJson(response, status, { code: status, message: `Coppice did not pass the request on: ${messageOf(error)}` });
    };
    try {
      const headers = await this.passage.admit(request, name, endToEnd(request.headers, isUpgrade));
      if (request.socket.destroyed) return;
      const outgoing = send({ agent: this, method: request.method, path: request.url, headers, setHost: false });
      // Clients repeat a request that an idle connection's end has cut, but not one that was refused.
      outgoing.on('error', (error) => (outgoing.reusedSocket ? request.socket.destroy() : refuse(error)));
      outgoing.on('response', (answer) => relayResponse(answer, response));
      outgoing.on('upgrade', (answer, far, head) => {
        if (isUpgrade) relayUpgrade(answer, far, head, request.socket);
        else [far, request.socket].forEach((socket) => socket.destroy());
      });
      if (isUpgrade) outgoing.end();
      else request.pipe(outgoing);
    } catch (error) {
      refuse(error);
    }
  }
}
