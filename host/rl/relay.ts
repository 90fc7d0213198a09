/** Talks to native/relay, through which a guest with no network calls the gateway. docs/guest-link.md has its frames. */
import type { Duplex } from 'node:stream';
import { type Deferred, deferred } from '../../domain/async.js';
import { ByteQueue } from '../guest/byte-queue.js';
import { GuestProtocolError, u32 } from '../guest/fields.js';
import { type GuestRequest, RequestReader } from './guest-request.js';

/** As in native/relay. */
export const relayAddress = { host: '127.0.0.77', callersPort: 28400, hostPort: 28401 } as const;
const frames = { nextCall: 1, data: 2, inputEnded: 3 };
const headerBytes = 8;
const maxFrameBytes = 64 << 10;
/** A relay reads each answer before it asks for the next. Only the word that a write is done can lag behind. */
const maxUnreadAnswers = 4;

/** One request of a guest's, from before it is made until it is answered. */
export interface Exchange {
  /** How many steps the guest has been given. */
  readonly steps: number;
  /** Gives nothing if the connection to the relay ends first. */
  readonly request: Promise<GuestRequest | undefined>;
  /** Only the first counts. Whether it arrived shows in the next exchange's `steps`. */
  answer(response: Buffer, isStep: boolean): void;
}

/** One connection to a relay. All that it sends is hostile. */
export class RelayConnection {
  #next: Deferred<Exchange | undefined> = deferred();
  /** Absent between an answer and the relay's word that it has it. */
  #reader: RequestReader | undefined;

  #unreadAnswers = 0;

  constructor(private readonly stream: Duplex) {
    void this.#read().then(
      () => this.#end(),
      (error: unknown) => this.#end(error),
    );
  }

  /** The one in progress. Gives nothing once the connection has ended. */
  get exchange(): Promise<Exchange | undefined> {
    return this.#next.promise;
  }

  #end(error?: unknown): void {
    this.stream.destroy();
    this.#reader?.abandon();
    this.#next.resolve(undefined);
    this.#next = deferred();
    if (error instanceof GuestProtocolError) this.#next.reject(error);
    else this.#next.resolve(undefined);
  }

  #begin(steps: number): void {
    if (this.#reader || this.#unreadAnswers > maxUnreadAnswers) {
      throw new GuestProtocolError("The gateway's relay skips a call or an answer");
    }
    const reader = new RequestReader();
    this.#reader = reader;
    const answer = (response: Buffer, isStep: boolean): void => {
      if (this.#reader !== reader || this.stream.destroyed) return;
      reader.abandon();
      this.#reader = undefined;
      this.#next = deferred();
      this.#unreadAnswers++;
      this.stream.write(
        Buffer.concat([u32(Number(isStep)), u32(response.length), response]),
        () => this.#unreadAnswers--,
      );
    };
    this.#next.resolve({ steps, request: reader.request, answer });
  }

  async #read(): Promise<void> {
    const queue = new ByteQueue();
    for await (const data of this.stream as AsyncIterable<Buffer>) {
      queue.push(data);
      while (queue.length >= headerBytes) {
        const kind = queue.bytes.readUInt32LE(0);
        const value = queue.bytes.readUInt32LE(4);
        const dataBytes = kind === frames.data ? value : 0;
        if (dataBytes > maxFrameBytes || !Object.values(frames).includes(kind)) {
          throw new GuestProtocolError("The gateway's relay sends an impossible frame");
        }
        if (queue.length < headerBytes + dataBytes) break;
        if (kind === frames.nextCall) this.#begin(value);
        else if (kind === frames.data) this.#reader?.add(Buffer.copyBytesFrom(queue.bytes, headerBytes, value));
        else this.#reader?.end();
        queue.drop(headerBytes + dataBytes);
      }
    }
  }
}
