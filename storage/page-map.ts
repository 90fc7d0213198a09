import { CoppiceError } from '../domain/errors.js';

export const pageBytes = 4096;
export const pagesPerMb = (1 << 20) / pageBytes;
/** The unit that is compressed, fetched and evicted. */
export const blockPages = 64;

const fields = 4;

/** A run of an image's pages that lies in one piece in a source: a local layer, or a pack in the store. */
export interface Extent {
  readonly page: number;
  readonly pages: number;
  readonly source: string;
  readonly sourcePage: number;
}

/** Says where each page of an image is. It is flat, so depth in a fork tree costs reads nothing. Gaps are zeros. */
export interface PageMap {
  readonly pages: number;
  readonly sources: readonly string[];
  /** Sorted quadruples of (page, pages, index into `sources`, page in the source). */
  readonly extents: Uint32Array;
}

/** Takes extents in order, joins neighbours, and keeps only the sources that are used. */
export class PageMapBuilder {
  readonly #indexes = new Map<string, number>();
  #numbers = new Uint32Array(256 * fields);
  #length = 0;
  #end = 0;
  #lastSource: string | undefined;
  #lastSourceEnd = 0;

  constructor(readonly pages: number) {}

  add(page: number, pages: number, source: string, sourcePage: number): void {
    if (pages === 0) return;
    if (page < this.#end || page + pages > this.pages) {
      throw new CoppiceError('Corrupt', 'The extents of an image overlap or lie outside it');
    }
    if (page === this.#end && source === this.#lastSource && sourcePage === this.#lastSourceEnd) {
      this.#numbers[this.#length - 3] = at(this.#numbers, this.#length - 3) + pages;
    } else {
      this.#append(page, pages, source, sourcePage);
    }
    this.#end = page + pages;
    this.#lastSource = source;
    this.#lastSourceEnd = sourcePage + pages;
  }

  #append(page: number, pages: number, source: string, sourcePage: number): void {
    if (this.#length === this.#numbers.length) {
      const larger = new Uint32Array(2 * this.#length);
      larger.set(this.#numbers);
      this.#numbers = larger;
    }
    const index = this.#indexes.get(source) ?? this.#indexes.size;
    this.#indexes.set(source, index);
    this.#numbers[this.#length++] = page;
    this.#numbers[this.#length++] = pages;
    this.#numbers[this.#length++] = index;
    this.#numbers[this.#length++] = sourcePage;
  }

  /** Copies what `map` says of a range. `to` is where the range's first page goes. */
  copy(map: PageMap, from: number, pages: number, to = from): void {
    for (const extent of extentsIn(map, from, pages)) {
      this.add(extent.page - from + to, extent.pages, extent.source, extent.sourcePage);
    }
  }

  finish(): PageMap {
    return { pages: this.pages, sources: [...this.#indexes.keys()], extents: this.#numbers.slice(0, this.#length) };
  }
}

function at(numbers: Uint32Array, index: number): number {
  return numbers[index] ?? 0;
}

export const emptyMap = (pages: number): PageMap => new PageMapBuilder(pages).finish();

/** The extents that meet a range, cut to it. */
export function* extentsIn({ extents, sources, pages: all }: PageMap, from = 0, pages = all): Generator<Extent> {
  let low = 0;
  for (let high = extents.length / fields; low < high;) {
    const middle = (low + high) >>> 1;
    if (at(extents, middle * fields) + at(extents, middle * fields + 1) <= from) low = middle + 1;
    else high = middle;
  }
  for (let i = low * fields; pages > 0 && i < extents.length && at(extents, i) < from + pages; i += fields) {
    const start = at(extents, i);
    const page = Math.max(start, from);
    const source = sources[at(extents, i + 2)];
    if (source === undefined) throw new CoppiceError('Corrupt', 'An extent names a source that is not listed');
    const end = Math.min(start + at(extents, i + 1), from + pages);
    yield { page, pages: end - page, source, sourcePage: at(extents, i + 3) + page - start };
  }
}

export function* runsOf(pairs: Uint32Array): Generator<readonly [page: number, pages: number]> {
  for (let i = 0; i < pairs.length; i += 2) yield [at(pairs, i), at(pairs, i + 1)];
}

/** A run that no longer is what the parent has. With no source, it is now zeros. */
export type Change = Extent | { readonly page: number; readonly pages: number; readonly source?: undefined };

/** `changes` must be sorted and apart. */
export function overlay(parent: PageMap, changes: Iterable<Change>): PageMap {
  const builder = new PageMapBuilder(parent.pages);
  let done = 0;
  for (const change of changes) {
    builder.copy(parent, done, change.page - done);
    if (change.source !== undefined) builder.add(change.page, change.pages, change.source, change.sourcePage);
    done = change.page + change.pages;
  }
  builder.copy(parent, done, parent.pages - done);
  return builder.finish();
}

/** Changes for a sparse file in which each page lies at its own offset. */
export function* inPlace(runs: Uint32Array, source: string): Generator<Extent> {
  for (const [page, pages] of runsOf(runs)) yield { page, pages, source, sourcePage: page };
}

/** Looks through each source to where its own pages are. */
export function compose(map: PageMap, mapOfSource: (source: string) => PageMap): PageMap {
  const builder = new PageMapBuilder(map.pages);
  for (const extent of extentsIn(map)) {
    builder.copy(mapOfSource(extent.source), extent.sourcePage, extent.pages, extent.page);
  }
  return builder.finish();
}

export const extentBytes = ({ extents }: PageMap): Buffer =>
  Buffer.from(extents.buffer, extents.byteOffset, extents.byteLength);

/** Checks untrusted bytes, as every reader of a stored map must. */
export function mapFromBytes(pages: number, sources: readonly string[], bytes: Uint8Array): PageMap {
  if (bytes.length % (fields * 4) !== 0) throw new CoppiceError('Corrupt', 'A list of extents is cut short');
  const extents = new Uint32Array(new Uint8Array(bytes).buffer);
  let end = 0;
  for (let i = 0; i < extents.length; i += fields) {
    const page = at(extents, i);
    const count = at(extents, i + 1);
    if (page < end || count === 0 || page + count > pages || at(extents, i + 2) >= sources.length) {
      throw new CoppiceError('Corrupt', 'An extent is out of order, outside its image, or names no source');
    }
    end = page + count;
  }
  return { pages, sources, extents };
}
