import { EventEmitter } from 'node:events';
import { closeSync, existsSync, ftruncateSync, openSync, readdirSync, readFileSync, rmSync, statSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { SharedWork } from '../../domain/async.js';
import type { Logger } from '../../domain/process/log.js';
import { addon, type NativeImage, type PageRuns } from '../../native/addon.js';
import { writeDurably } from '../files.js';
import { blockPages, pageBytes, type PageMap, runsOf } from '../page-map.js';
import { decodeOrigin, isPack, maxPackPages, originSuffix } from '../snapshot-file.js';
import type { Miss } from './protocol.js';

/** Marks a layer with evicted pages. Which ones is not stored, so after a restart all of it is fetched again. */
const partialSuffix = '.partial';
const evictDownTo = 0.8;
/** The same thread renews the host's lease and answers misses. */
const evictionsPerTurn = 64;

const keyOf = ({ layerId, page }: Miss): string => `${layerId}/${page}`;

interface Cached {
  bytes: number;
  partial: boolean;
  /** Blocks that may hold data. A disk's layer is as long as the disk, and nearly all holes. */
  readonly present: Set<number>;
}

function markPresent({ present }: Cached, page: number, pages: number): void {
  for (let block = Math.floor(page / blockPages); block * blockPages < page + pages; block++) present.add(block);
}

/** The layer files of one host. Those that the store also has form a cache of bounded size. */
export class Layers extends EventEmitter<{ miss: [Miss]; deleted: [layerId: string] }> {
  readonly #cached = new Map<string, Cached>();
  readonly #misses = new Map<string, Miss>();
  readonly #deleting = new Map<string, Promise<unknown>>();
  readonly #trimming = new SharedWork<void>();
  /** Layers that lack pages, and cannot say where the store has them. */
  readonly #unusable = new Set<string>();
  #cachedBytes = 0;
  unreadableFiles = 0;

  constructor(
    private readonly folder: string,
    private readonly limitBytes: number,
    private readonly log: Logger,
  ) {
    super();
    const names = new Set(readdirSync(folder));
    for (const name of names) {
      try {
        if (isPack(name)) this.#addEmptyPack(name);
        else if (names.has(name + originSuffix)) this.#load(name, names.has(name + partialSuffix));
      } catch (err) {
        this.#unusable.add(name);
        this.unreadableFiles++;
        log.error({ err, file: this.path(name) }, 'cannot use a layer');
      }
    }
  }

  #load(layerId: string, partial: boolean): void {
    const file = this.path(layerId) + originSuffix;
    try {
      decodeOrigin(readFileSync(file));
    } catch (err) {
      if (partial) throw err;
      rmSync(file, { recursive: true });
      this.unreadableFiles++;
      this.log.error({ err, file }, 'cannot read an origin; its layer is whole, and is uploaded again if needed');
      return;
    }
    this.#addCached(layerId, partial);
  }

  /** Of a layer that was stored before this start. */
  isUsable(layerId: string): boolean {
    return isPack(layerId) || (!this.#unusable.has(layerId) && existsSync(this.path(layerId)));
  }

  get cachedBytes(): number {
    return this.#cachedBytes;
  }

  /** Of those of these layers that the store lacks. */
  bytesOnlyHere(layerIds: readonly string[]): number {
    const sizeOf = (layerId: string): number =>
      512 * (statSync(this.path(layerId), { throwIfNoEntry: false })?.blocks ?? 0);
    return layerIds.reduce((sum, layerId) => sum + (this.#cached.has(layerId) ? 0 : sizeOf(layerId)), 0);
  }

  path(layerId: string): string {
    return join(this.folder, layerId);
  }

  image({ pages, sources, extents }: PageMap): NativeImage {
    return { pages, extents, layers: sources.map((layerId) => this.path(layerId)) };
  }

  /** Leftovers beside a layer count as that layer. */
  onDisk(): Set<string> {
    return new Set(readdirSync(this.folder).map((name) => name.split('.')[0] ?? name));
  }

  #addCached(layerId: string, partial: boolean): void {
    const path = this.path(layerId);
    const cached = { bytes: 0, partial, present: new Set<number>() };
    if (partial) addon().evictPages(path, 0, statSync(path).size / pageBytes);
    else for (const [page, pages] of runsOf(addon().findData(path))) markPresent(cached, page, pages);
    this.#cached.set(layerId, cached);
    this.#measure(layerId);
  }

  #addEmptyPack(packId: string): void {
    const file = openSync(this.path(packId), 'a', 0o600);
    try {
      ftruncateSync(file, maxPackPages * pageBytes);
    } finally {
      closeSync(file);
    }
    this.#addCached(packId, true);
  }

  /** The caller must already count as a user of these packs. */
  async ensurePacks(packIds: readonly string[]): Promise<void> {
    for (const packId of packIds) {
      await this.#deleting.get(packId);
      if (!this.#cached.has(packId)) this.#addEmptyPack(packId);
    }
  }

  async setOrigin(layerId: string, origin: Buffer): Promise<void> {
    if (this.#cached.has(layerId)) return;
    await writeDurably(this.path(layerId) + originSuffix, origin);
    this.#addCached(layerId, false);
    this.trim();
  }

  delete(layerId: string): void {
    const path = this.path(layerId);
    addon().forgetLayer(path);
    this.emit('deleted', layerId);
    this.#cachedBytes -= this.#cached.get(layerId)?.bytes ?? 0;
    this.#cached.delete(layerId);
    for (const [key, miss] of this.#misses) if (miss.layerId === layerId) this.#misses.delete(key);
    // The data goes first: without its markers, a partial layer would pass for a whole one.
    const deleting = rm(path, { force: true })
      .then(() => Promise.all([originSuffix, partialSuffix].map((suffix) => rm(path + suffix, { force: true }))))
      .catch((err: unknown) => {
        this.log.error({ err, layerId }, 'cannot delete a layer');
      })
      .finally(() => this.#deleting.delete(layerId));
    this.#deleting.set(layerId, deleting);
  }

  noteMiss(path: string, page: number): void {
    const miss = { layerId: basename(path), page };
    this.#misses.set(keyOf(miss), miss);
    this.emit('miss', miss);
  }

  waitingMisses(): Miss[] {
    return [...this.#misses.values()];
  }

  isWanted(miss: Miss): boolean {
    // A fill answers misses that this thread has not even heard of yet. One that misses again is reported again.
    if (this.#misses.has(keyOf(miss)) && addon().isAwaited(this.path(miss.layerId), miss.page)) return true;
    this.#misses.delete(keyOf(miss));
    return false;
  }

  async fill({ layerId }: Miss, pieces: readonly { page: number; data: Buffer }[]): Promise<void> {
    for (const { page, data } of pieces) {
      await this.#fill(layerId, async (path) => {
        await addon().fillLayer(path, page, data);
        return Uint32Array.of(page, data.length / pageBytes);
      });
    }
    this.#measure(layerId);
    this.trim();
  }

  async fillChunks(packId: string, firstChunk: number, chunks: readonly Buffer[]): Promise<void> {
    try {
      await this.#fill(packId, (path) => addon().fillChunks(path, firstChunk, chunks));
    } finally {
      this.#measure(packId);
      this.trim();
    }
  }

  /** `write` gives the pages that it has filled. */
  async #fill(layerId: string, write: (path: string) => Promise<PageRuns>): Promise<void> {
    const cached = this.#cached.get(layerId);
    if (!cached) return;
    for (const [page, pages] of runsOf(await write(this.path(layerId)))) markPresent(cached, page, pages);
  }

  cachedBlocks(layerId: string): number[] {
    return [...(this.#cached.get(layerId)?.present ?? [])];
  }

  fail(miss: Miss): void {
    if (this.#misses.delete(keyOf(miss))) addon().failReads(this.path(miss.layerId), miss.page, 1);
  }

  #measure(layerId: string): void {
    const cached = this.#cached.get(layerId);
    if (!cached) return;
    const bytes = statSync(this.path(layerId)).blocks * 512;
    this.#cachedBytes += bytes - cached.bytes;
    cached.bytes = bytes;
  }

  /** Evicts the blocks that were read longest ago, once the cache is over its limit. */
  trim(): void {
    const isOver = (): boolean => this.#cachedBytes > this.limitBytes;
    if (!isOver()) return;
    this.#trimming
      .run('', async () => {
        // Fills go on during a pass, and it does not see their blocks.
        while (isOver()) if (!(await this.#evictOldest(this.limitBytes * evictDownTo))) return;
      })
      .catch((err: unknown) => {
        this.log.error({ err }, 'cannot trim the cache');
      });
  }

  /** Returns whether there was anything to evict. */
  async #evictOldest(targetBytes: number): Promise<boolean> {
    const blocks = [];
    for (const [layerId, cached] of this.#cached) {
      if (cached.present.size === 0) continue;
      const uses = addon().lastUses(this.path(layerId));
      for (const block of cached.present) blocks.push({ layerId, cached, block, usedAt: uses[block] ?? 0 });
      await nextTurn();
    }
    for (const [count, { layerId, cached, block }] of blocks.sort((a, b) => a.usedAt - b.usedAt).entries()) {
      if (count % evictionsPerTurn === 0) await nextTurn();
      if (this.#cachedBytes <= targetBytes) break;
      const isDeleted = (): boolean => this.#cached.get(layerId) !== cached;
      if (!cached.partial && !isDeleted()) await writeDurably(this.path(layerId) + partialSuffix, '');
      cached.partial = true;
      if (isDeleted()) continue;
      addon().evictPages(this.path(layerId), block * blockPages, blockPages);
      cached.present.delete(block);
      this.#measure(layerId);
    }
    return blocks.length > 0;
  }
}
