/** What is in each volume. Its head names the latest version, and every change replaces the head atomically. */
import { setTimeout as sleep } from 'node:timers/promises';
import { z } from 'zod';
import { backoffMs, Batches } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import type { ObjectStore } from '../stores/object-store.js';
import { Records } from '../stores/records.js';
import { VolumeEditor } from './editor.js';
import { newEntry, rootKey } from './entries.js';
import { type Meter, type ObjectCache, VolumeObjects } from './objects.js';
import { VolumeReader } from './reader.js';
import { Draft, Tree } from './tree.js';

const maxAttempts = 40;

const headSchema = z.object({
  version: z.string(),
  bytes: z.int(),
  entries: z.int(),
  isDeleted: z.boolean().optional(),
});
export type Head = z.infer<typeof headSchema>;

interface Edit {
  readonly edit: (editor: VolumeEditor) => Promise<unknown>;
  readonly meter?: Meter;
}

export const volumeNotFound = (volumeId: string): CoppiceError =>
  new CoppiceError('NotFound', `Volume ${volumeId} was not found`);

export class VolumeContents {
  readonly heads: Records<Head>;
  readonly #reads = new Batches<undefined, Head>(async (volumeId, askers) => {
    const head = await this.heads.get(volumeId);
    return askers.map(() => (head && !head.isDeleted ? head : volumeNotFound(volumeId)));
  });
  readonly #edits = new Batches<Edit, unknown>((volumeId, edits) => this.#commit(volumeId, edits));

  constructor(
    private readonly store: ObjectStore,
    private readonly cache?: ObjectCache,
  ) {
    this.heads = new Records(store, 'volumes/heads/', headSchema);
  }

  objectsOf(volumeId: string, meter?: Meter): VolumeObjects {
    return new VolumeObjects(this.store, volumeId, this.cache, meter);
  }

  /** It has every change that was answered before this call. */
  head(volumeId: string): Promise<Head> {
    return this.#reads.run(volumeId, undefined);
  }

  async start(volumeId: string): Promise<void> {
    const tree = new Tree(this.objectsOf(volumeId));
    const version = await tree.change(await tree.empty(), new Map([[rootKey, newEntry({ type: 'directory' })]]));
    await this.heads.put(volumeId, { version, bytes: 0, entries: 0 });
  }

  /** Collection then deletes its objects. */
  async end(volumeId: string): Promise<void> {
    await this.heads.update(volumeId, (head) => head && { ...head, isDeleted: true });
  }

  /** By default, the latest version. */
  async open(volumeId: string, version?: string, meter?: Meter): Promise<VolumeReader> {
    const objects = this.objectsOf(volumeId, meter);
    return new VolumeReader(objects, new Draft(new Tree(objects), version ?? (await this.head(volumeId)).version));
  }

  /** All of `edit` takes effect, durably, or none of it. It runs again if another process has written meanwhile. */
  edit<Value>(volumeId: string, edit: (editor: VolumeEditor) => Promise<Value>, meter?: Meter): Promise<Value> {
    return this.#edits.run(volumeId, { edit, meter }) as Promise<Value>;
  }

  async #commit(volumeId: string, edits: readonly Edit[]): Promise<unknown[]> {
    const tree = new Tree(this.objectsOf(volumeId));
    for (let attempt = 0; attempt < maxAttempts; attempt++) {
      const head = await this.head(volumeId);
      let done = { draft: new Draft(tree, head.version), totals: { bytes: head.bytes, entries: head.entries } };
      const outcomes: unknown[] = [];
      for (const { edit, meter } of edits) {
        const draft = done.draft.copy();
        const editor = new VolumeEditor(this.objectsOf(volumeId, meter), draft, done.totals);
        const outcome = await edit(editor).catch((error: unknown) => error);
        if (!(outcome instanceof Error)) done = { draft, totals: editor.totals };
        outcomes.push(outcome);
      }
      if (done.draft.changes.size === 0) return outcomes;
      const next = { version: await tree.change(head.version, done.draft.changes), ...done.totals };
      const isUnchanged = (now: Head | undefined): boolean => now?.version === head.version && !now.isDeleted;
      const stored = await this.heads.update(volumeId, (now) => (isUnchanged(now) ? next : now));
      if (stored?.version === next.version) return outcomes;
      await sleep(Math.random() * backoffMs(attempt, 10, 1000));
    }
    throw new CoppiceError('Busy', `Too many writers are changing volume ${volumeId}`);
  }
}
