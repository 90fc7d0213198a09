import { Semaphore } from 'async-mutex';
import { LRUCache } from 'lru-cache';
import { SharedWork } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { storeBytes, timed } from '../../domain/process/metrics.js';
import type { ObjectStore } from '../stores/object-store.js';
import { type ChunkPlace, indexBytes, packKey, readIndex } from './pack.js';

const maxRequests = 32;
const maxIndexes = 4096;

/** Reads parts of packs from the store, and remembers their indexes. */
export class PackReader {
  readonly #indexes = new LRUCache<string, ChunkPlace[]>({ max: maxIndexes });
  readonly #indexFetches = new SharedWork<ChunkPlace[]>();
  readonly #requests = new Semaphore(maxRequests);

  constructor(private readonly store: ObjectStore) {}

  /** Unchecked, and shorter where the pack ends. */
  async range(packId: string, offset: number, bytes: number): Promise<Buffer> {
    const data = await this.#requests.runExclusive(() =>
      timed('fetch', this.store.getRange(packKey(packId), offset, bytes)),
    );
    storeBytes.inc({ direction: 'down' }, data?.length ?? 0);
    if (!data) throw new CoppiceError('Corrupt', `Pack ${packId} is not in the store`);
    return data;
  }

  /** For a pack that was made here. */
  remember(packId: string, pack: Uint8Array): void {
    this.#indexes.set(packId, readIndex(packId, Buffer.from(pack.subarray(0, indexBytes))));
  }

  /** `start` gives the pack's first bytes, where the caller is fetching them anyway. */
  async index(packId: string, start = (): Promise<Buffer> => this.range(packId, 0, indexBytes)): Promise<ChunkPlace[]> {
    // A copy, since what is remembered points into it.
    const ownIndex = async (): Promise<Buffer> => Buffer.from((await start()).subarray(0, indexBytes));
    const places =
      this.#indexes.get(packId) ??
      (await this.#indexFetches.run(packId, async () => readIndex(packId, await ownIndex())));
    this.#indexes.set(packId, places);
    return places;
  }
}
