/**
 * A manifest's root can carry compressed copies of its tables, which spare a cold host a request each. Extents are
 * written as differences, each of their four numbers in a column of its own, and then take about three bytes.
 */
import { deflateRawSync, inflateRawSync } from 'node:zlib';
import { extentsIn, mapFromBytes, type PageMap } from '../page-map.js';

const fields = 4;
export const maxCopiedExtents = 1 << 18;

/** The map's sources must all be among `packs`. */
export function encodeTableCopies(map: PageMap, packs: readonly string[]): Buffer {
  const count = map.extents.length / fields;
  const indexes = new Map(packs.map((packId, index) => [packId, index]));
  const sourceEnds = new Uint32Array(packs.length);
  const columns = new Uint32Array(fields * count);
  let row = 0;
  let end = 0;
  for (const { page, pages, source, sourcePage } of extentsIn(map)) {
    const index = indexes.get(source) ?? 0;
    columns[row] = page - end;
    columns[count + row] = pages;
    columns[2 * count + row] = index;
    columns[3 * count + row++] = sourcePage - (sourceEnds[index] ?? 0);
    end = page + pages;
    sourceEnds[index] = sourcePage + pages;
  }
  return deflateRawSync(columns, { level: 1 });
}

/** Throws if they are malformed. */
export function decodeTableCopies(data: Buffer, pages: number, packs: readonly string[]): PageMap {
  const bytes = inflateRawSync(data, { maxOutputLength: 4 * fields * maxCopiedExtents });
  const columns = new Int32Array(new Uint8Array(bytes).buffer);
  const count = columns.length / fields;
  const sourceEnds = new Uint32Array(packs.length);
  const extents = new Uint32Array(columns.length);
  let end = 0;
  for (let row = 0; row < count; row++) {
    const page = end + (columns[row] ?? 0);
    const length = columns[count + row] ?? 0;
    const index = columns[2 * count + row] ?? 0;
    const sourcePage = (sourceEnds[index] ?? 0) + (columns[3 * count + row] ?? 0);
    extents.set([page, length, index, sourcePage], fields * row);
    end = page + length;
    sourceEnds[index] = sourcePage + length;
  }
  return mapFromBytes(pages, packs, new Uint8Array(extents.buffer));
}
