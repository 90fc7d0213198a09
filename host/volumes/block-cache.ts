import { mkdirSync, readdirSync, statSync } from 'node:fs';
import { readFile, rm, statfs, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { LRUCache } from 'lru-cache';
import { ignore, SharedWork } from '../../domain/async.js';
import { volumeFetchedBytes } from '../../domain/process/metrics.js';
import { isWhole, type ObjectCache } from '../../storage/volumes/objects.js';

const memoryBytes = 128 << 20;
const maxObjectsOnDisk = 200_000;
/** Twice what guests' disks are held to (storage/daemon/disk-guard.ts), so that this cache never stops one. */
const leastFree = { bytes: 8 * 2 ** 30, share: 0.2 };

/** The objects of all volumes that one host's guests have read. The least recently used go first. */
export class BlockCache implements ObjectCache {
  readonly #inMemory = new LRUCache<string, Buffer>({
    maxSize: memoryBytes,
    sizeCalculation: ({ length }) => length + 1024,
  });
  readonly #onDisk: LRUCache<string, number>;
  readonly #loads = new SharedWork<Buffer>();

  constructor(
    private readonly folder: string,
    private readonly limitBytes: number,
  ) {
    this.#onDisk = new LRUCache({
      max: maxObjectsOnDisk,
      maxSize: limitBytes + 1,
      sizeCalculation: (bytes) => bytes + 1,
      noDisposeOnSet: true,
      dispose: (_bytes, id) => void rm(join(folder, id), { force: true }).catch(ignore),
    });
    mkdirSync(folder, { recursive: true, mode: 0o700 });
    for (const id of readdirSync(folder)) this.#onDisk.set(id, Math.min(limitBytes, statSync(join(folder, id)).size));
  }

  async get(id: string, fetch: () => Promise<Buffer>): Promise<Buffer> {
    return this.#inMemory.get(id) ?? this.#loads.run(id, () => this.#load(id, fetch));
  }

  note(id: string, data: Buffer): void {
    this.#inMemory.set(id, data);
  }

  /** A file is checked each time, so none needs to be synced. */
  async #load(id: string, fetch: () => Promise<Buffer>): Promise<Buffer> {
    let data: Buffer | undefined =
      this.#onDisk.get(id) === undefined ? undefined : await readFile(join(this.folder, id)).catch(ignore);
    if (!data || !isWhole(id, data)) {
      data = await fetch();
      volumeFetchedBytes.inc(data.length);
      await this.#save(id, data).catch(ignore);
    }
    this.note(id, data);
    return data;
  }

  async #save(id: string, data: Buffer): Promise<void> {
    const { bavail, blocks, bsize } = await statfs(this.folder);
    if (data.length > this.limitBytes || bavail * bsize < Math.min(leastFree.bytes, leastFree.share * blocks * bsize)) {
      return;
    }
    this.#onDisk.set(id, data.length);
    await writeFile(join(this.folder, id), data, { mode: 0o600 });
  }
}
