import type { HandlerContext } from '@connectrpc/connect';
import { deferred, type Deferred } from '../../../domain/async.js';
import { toConnectError } from './context.js';

const defaultKeepaliveSeconds = 90;

/** Hands events from a producer to one client's stream. The producer waits for each to be taken. */
export class EventStream<Event> {
  readonly #waiting: { event: Event; taken: Deferred<void> }[] = [];
  #wake: (() => void) | undefined;
  #ending: { error?: unknown } | undefined;
  #isAbandoned = false;

  constructor(private readonly context: HandlerContext) {
    const abandon = (): void => {
      this.#isAbandoned = true;
      for (const { taken } of this.#waiting.splice(0)) taken.resolve();
      this.#wake?.();
    };
    if (context.signal.aborted) abandon();
    context.signal.addEventListener('abort', abandon, { once: true });
  }

  send(event: Event): Promise<void> {
    if (this.#isAbandoned) return Promise.resolve();
    const taken = deferred();
    this.#waiting.push({ event, taken });
    this.#wake?.();
    return taken.promise;
  }

  /** The stream ends when `producing` does, with its error if it fails. */
  async *until(producing: Promise<unknown>, first: Event, keepalive: Event): AsyncGenerator<Event> {
    void producing
      .then(
        () => ({}),
        (error: unknown) => ({ error }),
      )
      .then((ending) => {
        this.#ending = ending;
        this.#wake?.();
      });
    const asked = Number(this.context.requestHeader.get('keepalive-ping-interval'));
    const idleMs = 1000 * (asked >= 1 && asked <= 3600 ? asked : defaultKeepaliveSeconds);
    yield first;
    for (;;) {
      this.context.signal.throwIfAborted();
      const next = this.#waiting.shift();
      if (next) {
        next.taken.resolve();
        yield next.event;
      } else if (this.#ending) {
        if ('error' in this.#ending) throw toConnectError(this.#ending.error);
        return;
      } else if (await this.#staysIdle(idleMs)) {
        yield keepalive;
      }
    }
  }

  #staysIdle(ms: number): Promise<boolean> {
    return new Promise((resolve) => {
      const timer = setTimeout(resolve, ms, true);
      this.#wake = () => {
        clearTimeout(timer);
        resolve(false);
      };
    });
  }
}
