import { setTimeout as sleep } from 'node:timers/promises';
import { Semaphore } from 'async-mutex';
import { LRUCache } from 'lru-cache';
import { backoffMs, SharedWork } from '../../domain/async.js';
import { CoppiceError, hasType } from '../../domain/errors.js';
import type { Logger } from '../../domain/process/log.js';
import { snapshotLookups, storeBytes, timed } from '../../domain/process/metrics.js';
import type { StorageClient } from '../daemon/client.js';
import type { Miss } from '../daemon/protocol.js';
import { blockPages, type Extent, extentsIn, pageBytes } from '../page-map.js';
import { encodeSnapshot, isPack } from '../snapshot-file.js';
import type { ObjectStore } from '../stores/object-store.js';
import { countFailure } from './failures.js';
import { readManifest } from './manifest.js';
import type { Origins } from './origins.js';
import { type ChunkPlace, indexBytes, openChunk, packKey, readIndex } from './pack.js';

const maxRequests = 32;
/** Damage in transit goes away, and damage at rest does not. */
const triesOfCorruptChunk = 3;

interface Piece {
  readonly page: number;
  readonly data: Buffer;
}

/** Brings snapshots from the store: the manifest at once, and each chunk when a VM first reads it. */
export class Fetcher {
  readonly #indexes = new LRUCache<string, ChunkPlace[]>({ max: 4096 });
  readonly #chunks = new LRUCache<string, Buffer>({ max: 64 });
  readonly #indexFetches = new SharedWork<ChunkPlace[]>();
  readonly #chunkFetches = new SharedWork<Buffer>();
  readonly #blocks = new SharedWork<void>();
  readonly #requests = new Semaphore(maxRequests);

  constructor(
    private readonly store: ObjectStore,
    private readonly storage: StorageClient,
    private readonly origins: Origins,
    private readonly log: Logger,
  ) {}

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
    const isHere = await this.storage.call('borrow', snapshotId);
    snapshotLookups.inc({ result: isHere ? 'hit' : 'miss' });
    if (!isHere) {
      const manifest = await readManifest(this.store, snapshotId);
      if (!manifest) throw new CoppiceError('SnapshotNotHere', `Snapshot ${snapshotId} is not in the store`);
      await this.storage.call('adopt', encodeSnapshot(manifest.snapshot).toString('base64'), manifest.tables);
    }
    try {
      await this.storage.call('awaitUsable', snapshotId);
      return await work();
    } finally {
      await this.storage.call('release', snapshotId);
    }
  }

  /** An error on a memory file kills the VM, so a miss waits for as long as the store is down. */
  async #serve(miss: Miss): Promise<void> {
    const block = `${miss.layerId}/${Math.floor(miss.page / blockPages)}`;
    let failures = 0;
    let corrupt = 0;
    while (await this.storage.call('isWanted', miss)) {
      const attempt = { isOwn: false };
      try {
        await this.#blocks.run(block, async () => {
          attempt.isOwn = true;
          const pieces = await this.#piecesAround(miss);
          const encoded = pieces.map(({ page, data }) => ({ page, data: data.toString('base64') }));
          await this.storage.call('fill', miss, encoded);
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

  async #range(packId: string, offset: number, bytes: number): Promise<Buffer> {
    const data = await this.#requests.runExclusive(() =>
      timed('fetch', this.store.getRange(packKey(packId), offset, bytes)),
    );
    storeBytes.inc({ direction: 'down' }, data?.length ?? 0);
    if (!data) throw new CoppiceError('Corrupt', `Pack ${packId} is not in the store`);
    return data;
  }

  #chunk(packId: string, number: number): Promise<Buffer> {
    const key = `${packId}/${number}`;
    return this.#chunkFetches.run(key, async () => {
      const cached = this.#chunks.get(key);
      if (cached) return cached;
      const places =
        this.#indexes.get(packId) ??
        (await this.#indexFetches.run(packId, async () => readIndex(packId, await this.#range(packId, 0, indexBytes))));
      this.#indexes.set(packId, places);
      const place = places[number];
      if (!place) throw new CoppiceError('Corrupt', `Pack ${packId} lacks chunk ${number}`);
      const chunk = await openChunk(packId, place, await this.#range(packId, place.offset, place.bytes));
      this.#chunks.set(key, chunk);
      return chunk;
    });
  }
}
