/** Start ranges say which bytes of which packs hold a snapshot's working set, so that a cold host can ask for all at once. */
import { z } from 'zod';
import { ignore, mapLimited } from '../../domain/async.js';
import type { PageRuns } from '../../native/addon.js';
import { blockPages, runsOf } from '../page-map.js';
import { joinRuns, pagesIn, type Run, runsInside } from '../page-runs.js';
import { hashSchema } from '../snapshot-file.js';
import type { Located } from '../working-set.js';
import { chunksPerPack, maxPackBytes } from './pack.js';
import type { PackReader } from './pack-reader.js';

const maxRanges = 64;
/** Of all ranges together: 128 MiB once unpacked. */
const maxChunks = 512;
/** Fetching this many chunks for nothing takes about as long as another request. */
const maxGapChunks = 6;

const rangeSchema = z
  .object({
    packId: hashSchema,
    chunk: z.int().min(0),
    chunks: z.int().min(1),
    /** How many of its first chunks a start will need. The others are only nearby. */
    needed: z.int().min(0),
    /** One that starts at chunk 0 starts at byte 0, and so has the index too. */
    offset: z.int().min(0),
    bytes: z.int().min(1),
  })
  .refine(({ chunk, chunks, offset, bytes }) => chunk + chunks <= chunksPerPack && offset + bytes <= maxPackBytes)
  .refine(({ chunks, bytes }) => bytes <= ((chunks + 1) * maxPackBytes) / chunksPerPack);
export type StartRange = z.infer<typeof rangeSchema>;

export const startRangesSchema = z
  .array(rangeSchema)
  .max(maxRanges)
  .refine((ranges) => ranges.reduce((sum, { chunks }) => sum + chunks, 0) <= maxChunks);

function mergedChunks(pages: PageRuns): PageRuns {
  // Each run is stretched back over the gap that it may close, which also takes the first to the index if that is near.
  const stretched = [...runsOf(pages)].map(([page, count]): Run => {
    const first = Math.max(0, Math.floor(page / blockPages) - maxGapChunks);
    return [first, Math.ceil((page + count) / blockPages) - first];
  });
  const cutBack = ([first, count]: Run): Run =>
    first === 0 ? [0, count] : [first + maxGapChunks, count - maxGapChunks];
  return joinRuns([...runsOf(joinRuns(stretched))].map(cutBack));
}

function chunksOf(packId: string, { needed, nearby }: Located) {
  return [...runsOf(mergedChunks(nearby))].map(([chunk, chunks]) => {
    const inside = joinRuns(runsInside(needed, Uint32Array.of(chunk * blockPages, chunks * blockPages)));
    const [page, pages] = [...runsOf(inside)].at(-1) ?? [chunk * blockPages, 0];
    return {
      packId,
      chunk,
      chunks,
      needed: Math.ceil((page + pages) / blockPages) - chunk,
      neededPages: pagesIn(inside),
    };
  });
}

/** Where the limits bind, ranges with more of the needed pages come first. A pack whose index cannot be read is left out. */
export async function planStartRanges(
  byPack: ReadonlyMap<string, Located>,
  packs: Pick<PackReader, 'index'>,
): Promise<StartRange[]> {
  let room = maxChunks;
  const chosen = [...byPack]
    .flatMap(([packId, located]) => chunksOf(packId, located))
    .sort((a, b) => b.neededPages - a.neededPages)
    .filter(({ chunks }) => {
      room -= chunks;
      return room >= 0;
    })
    .slice(0, maxRanges);
  const ranges = await mapLimited(chosen, 16, async ({ packId, chunk, chunks, needed }) => {
    const places = await packs.index(packId).catch(ignore);
    const offset = chunk === 0 ? 0 : places?.[chunk]?.offset;
    const last = places?.[chunk + chunks - 1];
    if (!last || offset === undefined) return [];
    return [{ packId, chunk, chunks, needed, offset, bytes: last.offset + last.bytes - offset }];
  });
  return ranges.flat();
}
