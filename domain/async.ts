import { CoppiceError } from './errors.js';

/** The most that a timer takes. */
export const maxTimerMs = 2 ** 31 - 1;

export const ignore = (): undefined => undefined;

export interface Deferred<Value> {
  readonly promise: Promise<Value>;
  readonly resolve: (value: Value) => void;
  readonly reject: (error: Error) => void;
}

/** Rejecting it is harmless when nobody waits. */
export function deferred<Value = void>(): Deferred<Value> {
  let resolve!: (value: Value) => void;
  let reject!: (error: Error) => void;
  const promise = new Promise<Value>((...settle) => {
    [resolve, reject] = settle;
  });
  promise.catch(ignore);
  return { promise, resolve, reject };
}

/** Stops waiting; the work itself goes on. */
export async function within<Value>(ms: number, what: string, work: Promise<Value>): Promise<Value> {
  const late = deferred<never>();
  const timer = setTimeout(() => {
    late.reject(new CoppiceError('Unavailable', `${what} took more than ${(ms / 1000).toFixed(1)} s`));
  }, ms);
  try {
    return await Promise.race([work, late.promise]);
  } finally {
    clearTimeout(timer);
  }
}

/** Keeps the order of `items`, and starts no more after a failure. */
export async function mapLimited<Item, Value>(
  items: readonly Item[],
  atOnce: number,
  work: (item: Item) => Promise<Value>,
): Promise<Value[]> {
  const values: Value[] = [];
  const queue = items.entries();
  let failed = false;
  const lane = async (): Promise<void> => {
    for (const [index, item] of queue) {
      if (failed) return;
      values[index] = await work(item).catch((error: unknown) => {
        failed = true;
        throw error;
      });
    }
  };
  await Promise.all(Array.from({ length: Math.min(atOnce, items.length) }, lane));
  return values;
}

/** Callers with the same key share one run of the work. */
export class SharedWork<Value> {
  readonly #running = new Map<string, Promise<Value>>();

  run(key: string, work: () => Promise<Value>): Promise<Value> {
    let running = this.#running.get(key);
    if (!running) {
      running = work().finally(() => this.#running.delete(key));
      this.#running.set(key, running);
    }
    return running;
  }
}

/** Callers with the same key take turns. */
export class KeyedMutex {
  readonly #last = new Map<string, Promise<unknown>>();

  isBusy(key: string): boolean {
    return this.#last.has(key);
  }

  run<Value>(key: string, work: () => Promise<Value>): Promise<Value> {
    const result = (this.#last.get(key) ?? Promise.resolve()).then(work);
    const last = result.catch(ignore).then(() => {
      if (this.#last.get(key) === last) this.#last.delete(key);
    });
    this.#last.set(key, last);
    return result;
  }
}

export const backoffMs = (attempt: number, firstMs: number, maxMs: number): number =>
  Math.min(maxMs, firstMs * 2 ** attempt);

/** Callers with the same key are served in batches, each of which begins after all its callers have asked. */
export class Batches<Item, Value> {
  readonly #waiting = new Map<string, { item: Item; answer: Deferred<Value> }[]>();

  /** `work` gives a value or an error for each item. */
  constructor(private readonly work: (key: string, items: Item[]) => Promise<(Value | Error)[]>) {}

  run(key: string, item: Item): Promise<Value> {
    const answer = deferred<Value>();
    const waiting = this.#waiting.get(key);
    if (waiting) waiting.push({ item, answer });
    else void this.#serve(key, [{ item, answer }]);
    return answer.promise;
  }

  async #serve(key: string, waiting: { item: Item; answer: Deferred<Value> }[]): Promise<void> {
    this.#waiting.set(key, waiting);
    while (waiting.length > 0) {
      const batch = waiting.splice(0);
      const items = batch.map(({ item }) => item);
      const outcomes = await this.work(key, items).catch((error: unknown) => items.map(() => error as Error));
      for (const [at, { answer }] of batch.entries()) {
        const outcome = outcomes[at] as Value | Error;
        if (outcome instanceof Error) answer.reject(outcome);
        else answer.resolve(outcome);
      }
    }
    this.#waiting.delete(key);
  }
}
