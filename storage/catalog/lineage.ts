import { LRUCache } from 'lru-cache';
import { z } from 'zod';
import { mapLimited } from '../../domain/async.js';
import { idSchema } from '../../domain/fleet/machine.js';
import type { SandboxRecord } from '../../domain/sandbox/sandbox.js';
import type { ObjectStore } from '../stores/object-store.js';
import { Records } from '../stores/records.js';

const hasRecordShape = z.object({ spec: z.object({ sandboxId: idSchema, rootId: idSchema }), status: z.object({}) });
const recordSchema = z.custom<SandboxRecord>((value) => hasRecordShape.safeParse(value).success);

/** The last record of each sandbox that has ended, which outlives its workflow's history. */
export class Lineage {
  readonly byRoot: Records<SandboxRecord>;
  readonly #roots: Records<string>;
  /** These never change, and the console asks for a whole tree every few seconds. */
  readonly #cache = new LRUCache<string, SandboxRecord>({
    maxSize: 32 << 20,
    sizeCalculation: (it) => JSON.stringify(it).length,
  });

  constructor(store: ObjectStore) {
    this.byRoot = new Records(store, 'lineage/trees/', recordSchema);
    this.#roots = new Records(store, 'lineage/roots/', idSchema);
  }

  async add(record: SandboxRecord): Promise<void> {
    const { sandboxId, rootId } = record.spec;
    await Promise.all([this.byRoot.put(`${rootId}/${sandboxId}`, record), this.#roots.put(sandboxId, rootId)]);
  }

  /** `id` is that of a record in `byRoot`. */
  async delete(id: string): Promise<void> {
    await this.#roots.delete(id.slice(id.indexOf('/') + 1));
    await this.byRoot.delete(id);
  }

  async find(sandboxId: string): Promise<SandboxRecord | undefined> {
    const rootId = await this.#roots.get(sandboxId);
    return rootId === undefined ? undefined : this.byRoot.get(`${rootId}/${sandboxId}`);
  }

  async ofRoot(rootId: string): Promise<SandboxRecord[]> {
    const ids = await this.byRoot.ids(`${rootId}/`);
    const records = await mapLimited(ids, 16, async (id) => {
      const record = this.#cache.get(id) ?? (await this.byRoot.getIfReadable(id));
      if (record) this.#cache.set(id, record);
      return record ?? [];
    });
    return records.flat();
  }
}
