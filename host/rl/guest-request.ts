import { createServer, type IncomingMessage } from 'node:http';
import { Duplex } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { deferred, ignore } from '../../domain/async.js';
import { rlLimits } from '../../domain/rl/limits.js';

export type GuestRequest =
  | { readonly method: string; readonly url: string; readonly body: Buffer }
  | { readonly fault: 'malformed' | 'too large' };

/** Makes one HTTP request of the bytes that a guest sends, with Node's own parser. */
export class RequestReader {
  readonly #request = deferred<GuestRequest | undefined>();
  readonly #socket = new Duplex({ read: ignore, write: (_data, _encoding, done) => done() });
  #bytes = 0;

  constructor() {
    const refuse = (): void => this.#settle({ fault: 'malformed' });
    const read = (message: IncomingMessage): void => {
      const { method = '', url = '' } = message;
      buffer(message).then((body) => this.#settle({ method, url, body }), refuse);
    };
    // A caller may close its half as soon as it has written, while its body is still being parsed.
    Object.assign(createServer({ requireHostHeader: false }, read), { httpAllowHalfOpen: true })
      .on('checkExpectation', read)
      .on('clientError', refuse)
      .emit('connection', this.#socket);
    this.#socket.on('close', refuse);
  }

  /** Gives nothing if it is abandoned first. */
  get request(): Promise<GuestRequest | undefined> {
    return this.#request.promise;
  }

  #settle(request: GuestRequest | undefined): void {
    this.#request.resolve(request);
    this.#socket.destroy();
  }

  add(data: Buffer): void {
    this.#bytes += data.length;
    if (this.#bytes > rlLimits.actionBytes) this.#settle({ fault: 'too large' });
    else if (!this.#socket.destroyed) this.#socket.push(data);
  }

  end(): void {
    if (!this.#socket.destroyed) this.#socket.push(null);
  }

  abandon(): void {
    this.#settle(undefined);
  }
}
