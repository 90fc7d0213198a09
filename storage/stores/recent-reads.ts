import { LRUCache } from 'lru-cache';
import { SharedWork } from '../../domain/async.js';
import { hasType } from '../../domain/errors.js';
import type { Records } from './records.js';

/** For records on the path of every call. While the store is down, the last that was read goes on holding. */
export class RecentReads<Value> {
  readonly #seen = new LRUCache<string, { value: Value | undefined; at: number }>({ max: 20_000 });
  readonly #reads = new SharedWork<Value | undefined>();

  constructor(
    private readonly records: Pick<Records<Value>, 'get'>,
    private readonly maxAgeMs: number,
  ) {}

  /** With `remembersAbsence`, that there is no such record counts as read too. */
  async get(id: string, remembersAbsence = false): Promise<Value | undefined> {
    const seen = this.#seen.get(id);
    if (seen && performance.now() - seen.at < this.maxAgeMs) return seen.value;
    return this.#reads.run(id, async () => {
      const at = performance.now();
      try {
        const value = await this.records.get(id);
        // This process may have written it meanwhile.
        if (this.#seen.peek(id) !== seen) return value;
        this.#seen.set(id, value === undefined && !remembersAbsence ? undefined : { value, at });
        return value;
      } catch (error) {
        if (!seen || !hasType(error, 'Unavailable')) throw error;
        this.#seen.set(id, { ...seen, at: performance.now() });
        return seen.value;
      }
    });
  }

  noteWrite(id: string, value: Value | undefined): void {
    this.#seen.set(id, { value, at: performance.now() });
  }
}
