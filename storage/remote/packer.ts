import { hash } from 'node:crypto';
import { closeSync, openSync, readSync, statSync } from 'node:fs';
import { mapLimited } from '../../domain/async.js';
import { addon } from '../../native/addon.js';
import { blockPages, pageBytes, type PageMap, PageMapBuilder, runsOf } from '../page-map.js';
import { type Run, runsInside, runsOutside } from '../page-runs.js';
import { maxPackPages } from '../snapshot-file.js';
import type { Located } from '../working-set.js';
import { buildPack, chunkBytes, chunksPerPack, type Pack } from './pack.js';

/** Bounds the memory that finding repeated pages takes: 2 GiB of distinct pages. */
const maxRememberedPages = 1 << 19;
const readPages = 256;

/** Lays distinct pages end to end, and cuts that sequence into chunks and packs. */
class PageSequence {
  readonly #positions = new Map<string, number>();
  readonly #packIds: string[] = [];
  readonly #chunk = Buffer.allocUnsafe(chunkBytes);
  #chunks: Promise<Buffer>[] = [];
  #length = 0;

  get packIsFull(): boolean {
    return this.#chunks.length === chunksPerPack;
  }

  place(page: Buffer): number {
    const digest = hash('sha256', page, 'base64');
    const known = this.#positions.get(digest);
    if (known !== undefined) return known;
    if (this.#positions.size < maxRememberedPages) this.#positions.set(digest, this.#length);
    page.copy(this.#chunk, (this.#length++ % blockPages) * pageBytes);
    if (this.#length % blockPages === 0) this.#chunks.push(addon().compress(this.#chunk));
    return this.#length - 1;
  }

  async *cutPack(): AsyncGenerator<Pack> {
    const rest = (this.#length % blockPages) * pageBytes;
    if (rest > 0) this.#chunks.push(addon().compress(this.#chunk.subarray(0, rest)));
    if (this.#chunks.length === 0) return;
    const pack = buildPack(await Promise.all(this.#chunks));
    this.#chunks = [];
    this.#packIds.push(pack.packId);
    yield pack;
  }

  inPacks(): PageMap {
    const builder = new PageMapBuilder(this.#packIds.length * maxPackPages);
    for (const [index, packId] of this.#packIds.entries()) builder.add(index * maxPackPages, maxPackPages, packId, 0);
    return builder.finish();
  }
}

export interface LayerFile {
  readonly path: string;
  readonly workingSet?: Located;
}

/** Pages of a layer, and where the sequence has them. */
interface Placed {
  readonly page: number;
  pages: number;
  readonly sourcePage: number;
}

async function* placeRuns(
  sequence: PageSequence,
  path: string,
  runs: Iterable<Run>,
  placed: Placed[],
): AsyncGenerator<Pack> {
  const buffer = Buffer.allocUnsafe(readPages * pageBytes);
  // This thread has nothing else to do meanwhile, and most runs are too short to be worth a trip to another.
  const file = openSync(path, 'r');
  try {
    for (const [first, count] of runs) {
      for (let from = first; from < first + count; from += readPages) {
        const pages = Math.min(readPages, first + count - from);
        const bytesRead = readSync(file, buffer, 0, pages * pageBytes, from * pageBytes);
        if (bytesRead !== pages * pageBytes) throw new Error(`${path} is cut short`);
        for (let page = from; page < from + pages; page++) {
          const sourcePage = sequence.place(buffer.subarray((page - from) * pageBytes, (page - from + 1) * pageBytes));
          const last = placed.at(-1);
          if (last && last.page + last.pages === page && last.sourcePage + last.pages === sourcePage) last.pages++;
          else placed.push({ page, pages: 1, sourcePage });
          if (sequence.packIsFull) yield* sequence.cutPack();
        }
      }
    }
  } finally {
    closeSync(file);
  }
}

/**
 * Packs layer files together, and returns the origin of each. Zero pages are left out and repeated ones stored once,
 * so a file that is both on the guest's disk and in its page cache costs one copy. The working set comes first, so that
 * it lies in one piece.
 */
export async function* packLayers(files: readonly LayerFile[]): AsyncGenerator<Pack, PageMap[]> {
  const sequence = new PageSequence();
  const layers = await mapLimited(files, 1, async ({ path, workingSet }) => {
    const data = await addon().sparsify(path);
    const { needed, nearby } = workingSet ?? { needed: new Uint32Array(), nearby: new Uint32Array() };
    const parts = {
      needed: runsInside(data, needed),
      nearby: runsOutside(runsInside(data, nearby), needed),
      rest: runsOutside(runsOf(data), nearby),
    };
    return { path, parts, placed: [] as Placed[] };
  });
  for (const part of ['needed', 'nearby', 'rest'] as const) {
    for (const { path, parts, placed } of layers) yield* placeRuns(sequence, path, parts[part], placed);
  }
  yield* sequence.cutPack();
  const inPacks = sequence.inPacks();
  return layers.map(({ path, placed }) => {
    const builder = new PageMapBuilder(statSync(path).size / pageBytes);
    for (const { page, pages, sourcePage } of placed.sort((a, b) => a.page - b.page)) {
      builder.copy(inPacks, sourcePage, pages, page);
    }
    return builder.finish();
  });
}
