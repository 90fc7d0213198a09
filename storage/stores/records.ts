import { EventEmitter } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import type { z } from 'zod';
import { backoffMs, ignore, mapLimited } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { unreadableRecords } from '../../domain/process/metrics.js';
import type { Entry, ObjectStore } from './object-store.js';

const format = 1;
const maxAttempts = 40;

/** Says each key that a read finds damaged or newer, for the process's log. */
export const recordEvents = new EventEmitter<{ unreadable: [key: string] }>();

export class UnreadableRecord extends CoppiceError {
  constructor(
    readonly key: string,
    readonly isNewer: boolean,
  ) {
    super(
      'Corrupt',
      `The record ${key} is ${isNewer ? 'from a newer release' : 'damaged, or is from a newer release'}`,
    );
  }
}

/** For `catch`: makes an unreadable record a value. */
export function asUnreadable(error: unknown): UnreadableRecord {
  if (error instanceof UnreadableRecord) return error;
  throw error;
}

export interface Survey<Value> {
  readonly readable: Map<string, Value>;
  readonly unreadable: Map<string, UnreadableRecord>;
}

export interface RecordEntry extends Entry {
  readonly id: string;
}

/**
 * Small, versioned JSON objects of one kind, under one prefix. A record's index keys (catalog/indexes.ts) are written
 * before it, so none is ever missing, and some may name nothing.
 */
export class Records<Value> {
  constructor(
    private readonly store: ObjectStore,
    private readonly prefix: string,
    private readonly schema: z.ZodType<Value>,
    readonly indexKeysOf: (value: Value) => string[] = () => [],
  ) {}

  #decode(id: string, data: Buffer): Value {
    let isNewer = false;
    try {
      const stored = JSON.parse(data.toString()) as { format: unknown; value: unknown };
      isNewer = typeof stored.format === 'number' && stored.format > format;
      if (stored.format === format) return this.schema.parse(stored.value);
    } catch {
      // Reported below, with the key.
    }
    unreadableRecords.inc({ kind: this.prefix });
    recordEvents.emit('unreadable', this.prefix + id);
    throw new UnreadableRecord(this.prefix + id, isNewer);
  }

  #decodeUnlessDamaged(id: string, data: Buffer): Value | undefined {
    try {
      return this.#decode(id, data);
    } catch (error) {
      if (asUnreadable(error).isNewer) throw error;
      return undefined;
    }
  }

  #encode(value: Value): Buffer {
    return Buffer.from(JSON.stringify({ format, value }));
  }

  async get(id: string): Promise<Value | undefined> {
    const stored = await this.store.get(this.prefix + id);
    return stored && this.#decode(id, stored.data);
  }

  /** Takes one that cannot be read as missing. */
  async getIfReadable(id: string): Promise<Value | undefined> {
    const value = await this.get(id).catch(asUnreadable);
    return value instanceof UnreadableRecord ? undefined : value;
  }

  /** False while the store cannot say. */
  async isMissing(id: string): Promise<boolean> {
    return (await this.store.getRange(this.prefix + id, 0, 1).catch(() => null)) === undefined;
  }

  /** Those that `value` has and `other` lacks. */
  #indexKeysBeyond(value: Value | undefined, other: Value | undefined): string[] {
    const others = new Set(other === undefined ? [] : this.indexKeysOf(other));
    return value === undefined ? [] : this.indexKeysOf(value).filter((key) => !others.has(key));
  }

  async index(value: Value, earlier?: Value): Promise<void> {
    await mapLimited(this.#indexKeysBeyond(value, earlier), 8, (key) => this.store.put(key, Buffer.of()));
  }

  /** One that stays is dropped by the list that meets it. */
  async #unindex(earlier: Value | undefined, value?: Value): Promise<void> {
    await mapLimited(this.#indexKeysBeyond(earlier, value), 8, (key) => this.store.delete(key).catch(ignore));
  }

  async put(id: string, value: Value): Promise<void> {
    const earlier = this.indexKeysOf(value).length > 0 ? await this.getIfReadable(id) : undefined;
    await this.index(value);
    await this.store.put(this.prefix + id, this.#encode(value));
    await this.#unindex(earlier, value);
  }

  /**
   * Atomic. `change` may run several times, and leaves the record alone by returning what it was given.
   * With `replaceDamaged` it is given a damaged record as a missing one. That of a newer release always throws.
   */
  async update<Next extends Value | undefined>(
    id: string,
    change: (current: Value | undefined) => Next,
    { replaceDamaged = false } = {},
  ): Promise<Next> {
    for (let attempt = 0; attempt < maxAttempts; attempt++) {
      const stored = await this.store.get(this.prefix + id);
      const current =
        stored && (replaceDamaged ? this.#decodeUnlessDamaged(id, stored.data) : this.#decode(id, stored.data));
      const next = change(current);
      if (next === undefined || next === current) return next;
      await this.index(next, current);
      if (await this.store.putIf(this.prefix + id, this.#encode(next), stored?.version)) {
        await this.#unindex(current, next);
        return next;
      }
      await sleep(Math.random() * backoffMs(attempt, 5, 500));
    }
    throw new CoppiceError('Busy', `Too many writers are changing ${this.prefix}${id}`);
  }

  /** With its `value`, its index keys go too. */
  async delete(id: string, value?: Value): Promise<void> {
    await this.store.delete(this.prefix + id);
    await this.#unindex(value);
  }

  /** Reads no record. `next` is the `after` of the following page, unless this is the last. */
  async page(after: string | undefined, limit: number): Promise<{ entries: RecordEntry[]; next?: string }> {
    const listed = await this.store.page(this.prefix, after && this.prefix + after, limit);
    const entries = listed.map((entry) => ({ ...entry, id: entry.key.slice(this.prefix.length) }));
    return { entries, next: entries[limit - 1]?.id };
  }

  async ids(folder = ''): Promise<string[]> {
    return (await this.store.list(this.prefix + folder)).map(({ key }) => key.slice(this.prefix.length));
  }

  /** Of each, in bytes. */
  async sizes(): Promise<Map<string, number>> {
    return new Map(
      (await this.store.list(this.prefix)).map(({ key, bytes }) => [key.slice(this.prefix.length), bytes]),
    );
  }

  async survey(folder = ''): Promise<Survey<Value>> {
    const read = async (id: string) => [id, await this.get(id).catch(asUnreadable)] as const;
    const survey: Survey<Value> = { readable: new Map(), unreadable: new Map() };
    for (const [id, value] of await mapLimited(await this.ids(folder), 16, read)) {
      if (value instanceof UnreadableRecord) survey.unreadable.set(id, value);
      else if (value !== undefined) survey.readable.set(id, value);
    }
    return survey;
  }

  /** Leaves out those that cannot be read, so that one of them never hides the others. */
  async all(folder = ''): Promise<Map<string, Value>> {
    return (await this.survey(folder)).readable;
  }
}
