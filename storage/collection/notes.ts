import { z } from 'zod';
import { mapLimited } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { unwrap, wrap } from '../envelope.js';
import { type ObjectStore, pagesOf } from '../stores/object-store.js';

export const notesPrefix = 'collections/';

/**
 * What one collection remembers. Each note is written once, under a name that no other attempt uses. It reaches the store
 * only when the collection pauses, so a small one writes next to nothing, and one in a full store can still free room.
 */
export class Notes {
  readonly #unsaved = new Map<string, Buffer>();

  constructor(
    private readonly store: ObjectStore,
    private readonly collectionId: string,
  ) {}

  get unsavedBytes(): number {
    return [...this.#unsaved.values()].reduce((sum, data) => sum + data.length, 0);
  }

  #keyOf(noteId: string): string {
    return `${notesPrefix}${this.collectionId}/${noteId}`;
  }

  put(noteId: string, value: unknown): void {
    this.#unsaved.set(noteId, wrap('note', value));
  }

  /** A note that is missing or damaged ends the collection, since it may have held marks. */
  async get<Value>(noteId: string): Promise<Value> {
    const data = this.#unsaved.get(noteId) ?? (await this.store.get(this.#keyOf(noteId)))?.data;
    if (!data) throw new CoppiceError('Corrupt', `The collection's note ${this.#keyOf(noteId)} is not in the store`);
    return unwrap('note', z.custom<Value>(), data).header;
  }

  forget(noteId: string): void {
    this.#unsaved.delete(noteId);
  }

  async save(): Promise<void> {
    await mapLimited([...this.#unsaved], 16, async ([noteId, data]) => {
      await this.store.put(this.#keyOf(noteId), data);
      this.#unsaved.delete(noteId);
    });
  }

  async deleteAll(): Promise<void> {
    this.#unsaved.clear();
    for await (const entries of pagesOf(this.store, this.#keyOf(''))) {
      await mapLimited(entries, 16, ({ key }) => this.store.delete(key));
    }
  }
}
