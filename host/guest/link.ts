import { randomBytes } from 'node:crypto';
import type { Duplex } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { backoffMs, ignore } from '../../domain/async.js';
import { GuestProtocolError } from './fields.js';
import { flushingZeros, FrameReader, frameTypes } from './frames.js';
import { type Reply, Session } from './session.js';

export interface LinkTarget {
  connect(signal: AbortSignal): Promise<Duplex>;
  /** Asked after each lost connection. */
  shouldRetry(): boolean;
}

const maxReconnectMs = 1000;

/** A session with one guest's agent, kept connected to whichever VMM runs that guest now. */
export class GuestLink {
  readonly #session = new Session();
  #attachment: AbortController | undefined;
  #socket: Duplex | undefined;
  #flushIsDue = false;
  #closedBy: Error | undefined;

  /** Requests wait while the link is detached. */
  request(operation: number, fields: readonly Uint8Array[]): Promise<Reply> {
    if (this.#closedBy) return Promise.reject(this.#closedBy);
    const reply = this.#session.request(operation, fields);
    this.#flushSoon();
    return reply;
  }

  /** `onConnected` runs after each handshake. */
  attach(target: LinkTarget, onConnected: () => void = ignore): void {
    this.detach();
    if (this.#closedBy) return;
    this.#attachment = new AbortController();
    void this.#stayConnected(target, onConnected, this.#attachment.signal);
  }

  detach(): void {
    this.#attachment?.abort();
    this.#socket = undefined;
  }

  close(error: Error): void {
    this.#closedBy ??= error;
    this.detach();
    this.#session.reset(error);
  }

  async #stayConnected(target: LinkTarget, onConnected: () => void, signal: AbortSignal): Promise<void> {
    const isAttached = (): boolean => !signal.aborted;
    for (let failures = 0; isAttached(); failures++) {
      const startedAt = performance.now();
      const socket = await target.connect(signal).catch(ignore);
      if (socket) await this.#converse(socket, onConnected, signal);
      if (!isAttached() || !target.shouldRetry()) return;
      if (performance.now() - startedAt > maxReconnectMs) failures = 0;
      await sleep(backoffMs(failures, 2, maxReconnectMs));
    }
  }

  async #converse(socket: Duplex, onConnected: () => void, signal: AbortSignal): Promise<void> {
    const hangUp = (): void => void socket.destroy();
    if (signal.aborted) hangUp();
    if (socket.destroyed) return;
    signal.addEventListener('abort', hangUp);
    const nonce = randomBytes(16);
    const reader = new FrameReader(nonce);
    socket.on('error', ignore).on('end', hangUp).on('drain', this.#flushSoon.bind(this));
    socket.on('data', (data: Buffer) => {
      try {
        for (const { type, fields } of socket.destroyed ? [] : reader.read(data)) {
          const isGreeted = this.#socket === socket;
          if (type !== (isGreeted ? frameTypes.data : frameTypes.welcome)) {
            throw new GuestProtocolError('The guest sent a frame out of turn');
          }
          if (isGreeted) {
            this.#session.receive(fields);
          } else {
            this.#session.welcome(fields);
            this.#socket = socket;
            onConnected();
          }
        }
        this.#flushSoon();
      } catch (error) {
        hangUp();
        this.#session.reset(error as Error);
      }
    });
    socket.resume().write(Buffer.concat([flushingZeros, this.#session.hello(nonce)]));
    await new Promise((resolve) => socket.once('close', resolve));
    signal.removeEventListener('abort', hangUp);
    if (this.#socket === socket) this.#socket = undefined;
  }

  /** Requests made together travel together, and wake the guest once. */
  #flushSoon(): void {
    if (this.#flushIsDue) return;
    this.#flushIsDue = true;
    process.nextTick(() => {
      this.#flushIsDue = false;
      const socket = this.#socket;
      if (!socket || socket.destroyed || socket.writableNeedDrain) return;
      const frames: Buffer[] = [];
      while (frames.length < 64) {
        const frame = this.#session.nextFrame();
        if (!frame) break;
        frames.push(frame);
      }
      if (frames.length > 0 && socket.write(Buffer.concat(frames))) this.#flushSoon();
    });
  }
}
