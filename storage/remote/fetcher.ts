import { setTimeout as sleep } from 'node:timers/promises';
import { LRUCache } from 'lru-cache';
import { backoffMs, deferred, ignore, SharedWork } from '../../domain/async.js';
import { CoppiceError, hasType } from '../../domain/errors.js';
import type { Logger } from '../../domain/process/log.js';
import { snapshotLookups } from '../../domain/process/metrics.js';
import type { StorageClient } from '../daemon/client.js';
import type { Miss } from '../daemon/protocol.js';
import { blockPages, type Extent, extentsIn, pageBytes } from '../page-map.js';
import { encodeSnapshot, isPack } from '../snapshot-file.js';
import type { ObjectStore } from '../stores/object-store.js';
import { countFailure } from './failures.js';
import { readRoot, readTables } from './manifest.js';
import type { Origins } from './origins.js';
import { checkChunk, unpackChunk } from './pack.js';
import { PackReader } from './pack-reader.js';
import { RangeFetcher } from './range-fetcher.js';

/** Damage in transit goes away, and damage at rest does not. */
const triesOfCorruptChunk = 3;

interface Piece {
  readonly page: number;
  readonly data: Buffer;
}

/** Brings snapshots from the store: the manifest and the working set at once, and any other chunk when a VM first reads it. */
export class Fetcher {
  readonly #chunks = new LRUCache<string, Buffer>({ max: 64 });
  readonly #adoptions = new SharedWork<void>();
  readonly #chunkFetches = new SharedWork<Buffer>();
  readonly #blocks = new SharedWork<void>();
  readonly #packs: PackReader;
  readonly #ranges: RangeFetcher;

  constructor(
    private readonly store: ObjectStore,
    private readonly storage: StorageClient,
    private readonly origins: Origins,
    private readonly log: Logger,
  ) {
    this.#packs = new PackReader(store);
    this.#ranges = new RangeFetcher(this.#packs, storage, log);
  }

  async start(): Promise<void> {
    this.storage.on('miss', (miss) => {
      this.#serve(miss).catch((err: unknown) => {
        this.log.error({ err, miss }, 'cannot answer a miss');
      });
    });
    await this.storage.call('watchMisses');
  }

  /** Runs `work` with the snapshot kept on this host. */
  async withSnapshot<Value>(snapshotId: string, work: () => Promise<Value>): Promise<Value> {
    let isHere = await this.storage.call('borrow', snapshotId);
    snapshotLookups.inc({ result: isHere ? 'hit' : 'miss' });
    while (!isHere) {
      await this.#adoptions.run(snapshotId, () => this.#adopt(snapshotId));
      isHere = await this.storage.call('borrow', snapshotId);
    }
    try {
      await this.storage.call('awaitUsable', snapshotId);
      return await work();
    } finally {
      await this.storage.call('release', snapshotId);
    }
  }

  /** Does not wait for the working set, which arrives while the VMM starts. The snapshot is kept until it has. */
  async #adopt(snapshotId: string): Promise<void> {
    const root = await readRoot(this.store, snapshotId);
    if (!root) throw new CoppiceError('SnapshotNotHere', `Snapshot ${snapshotId} is not in the store`);
    const adopted = deferred();
    const ranges = root.start?.ranges.filter(({ packId }) => root.packs.includes(packId)) ?? [];
    const { arrived } = await this.#ranges.begin(ranges, adopted.promise);
    readTables(this.store, root)
      .then(({ snapshot, tables }) => this.storage.call('adopt', encodeSnapshot(snapshot), tables))
      .then(adopted.resolve, adopted.reject);
    await adopted.promise;
    arrived.then(() => this.storage.call('release', snapshotId)).catch(ignore);
  }

  /** An error on a memory file kills the VM, so a miss waits for as long as the store is down. */
  async #serve(miss: Miss): Promise<void> {
    const block = `${miss.layerId}/${Math.floor(miss.page / blockPages)}`;
    let failures = 0;
    let corrupt = 0;
    await this.#ranges.hurry(miss);
    while (await this.storage.call('isWanted', miss)) {
      const attempt = { isOwn: false };
      try {
        await this.#blocks.run(block, async () => {
          attempt.isOwn = true;
          await this.storage.call('fill', miss, await this.#piecesAround(miss));
        });
      } catch (err) {
        if (!attempt.isOwn) continue;
        countFailure('down', err);
        this.log.warn({ err, miss }, 'cannot fetch a page');
        if (hasType(err, 'Corrupt') && ++corrupt === triesOfCorruptChunk) await this.storage.call('fail', miss);
        else await sleep(backoffMs(failures++, 50, 2000));
      }
    }
  }

  /** The missed page, and whatever else of its block costs no further request. */
  async #piecesAround({ layerId, page }: Miss): Promise<Piece[]> {
    const origin = await this.origins.find(layerId);
    if (!origin) throw new CoppiceError('Corrupt', `Layer ${layerId} lacks pages and has no origin`);
    const first = page - (page % blockPages);
    const [missed] = extentsIn(origin, page, 1);
    const chunk = missed && (await this.#chunk(missed.source, Math.floor(missed.sourcePage / blockPages)));
    if (missed && (missed.sourcePage % blockPages) * pageBytes >= (chunk?.length ?? 0)) {
      throw new CoppiceError('Corrupt', `Pack ${missed.source} lacks page ${missed.sourcePage}`);
    }
    if (chunk && isPack(layerId)) return [{ page: first, data: chunk }];

    const sameChunk = (extent: Extent): boolean =>
      extent.source === missed?.source &&
      Math.floor(extent.sourcePage / blockPages) === Math.floor(missed.sourcePage / blockPages);
    const runs: { page: number; pages: Buffer[] }[] = [];
    for (let at = first; at < Math.min(origin.pages, first + blockPages); at++) {
      const [extent] = extentsIn(origin, at, 1);
      if (extent && !sameChunk(extent)) continue;
      const offset = ((extent?.sourcePage ?? 0) % blockPages) * pageBytes;
      const data = extent && chunk ? chunk.subarray(offset, offset + pageBytes) : Buffer.alloc(pageBytes);
      const last = runs.at(-1);
      if (last && last.page + last.pages.length === at) last.pages.push(data);
      else runs.push({ page: at, pages: [data] });
    }
    return runs.map((run) => ({ page: run.page, data: Buffer.concat(run.pages) }));
  }

  #chunk(packId: string, number: number): Promise<Buffer> {
    const key = `${packId}/${number}`;
    return this.#chunkFetches.run(key, async () => {
      const cached = this.#chunks.get(key);
      if (cached) return cached;
      const place = (await this.#packs.index(packId))[number];
      if (!place) throw new CoppiceError('Corrupt', `Pack ${packId} lacks chunk ${number}`);
      const compressed = await this.#packs.range(packId, place.offset, place.bytes);
      const chunk = await unpackChunk(checkChunk(packId, place, compressed));
      this.#chunks.set(key, chunk);
      return chunk;
    });
  }
}
