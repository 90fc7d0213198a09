import { LRUCache } from 'lru-cache';
import { ignore } from '../../domain/async.js';
import { addon, type PageRuns } from '../../native/addon.js';
import type { CaptureRequest, MemorySpan } from '../../storage/daemon/protocol.js';
import { pagesPerMb, runsOf } from '../../storage/page-map.js';

const maxSnapshots = 2048;
const maxPages = 64 * pagesPerMb;
const maxRuns = 2048;
/** A longer run is a program's data, which waking and a first command do not touch. */
const maxRunPages = pagesPerMb;

/** The part of what a VM had mapped, as (first page, page count), that is worth reading ahead. */
function worthPrefetching(mapped: Iterable<readonly [number, number]>): PageRuns {
  const chosen: number[] = [];
  let room = maxPages;
  for (const [first, pages] of mapped) {
    if (pages > maxRunPages) continue;
    room -= pages;
    if (room < 0 || chosen.length === 2 * maxRuns) break;
    chosen.push(first, pages);
  }
  return Uint32Array.from(chosen);
}

async function scan(pid: number, spans: readonly MemorySpan[]): Promise<PageRuns> {
  const mapped: [number, number][] = [];
  for (const { address, page, pages } of spans.filter(({ anonymous }) => !anonymous)) {
    for (const [first, count] of runsOf(await addon().findMappedPages(pid, address, pages))) {
      mapped.push([page + first, count]);
    }
  }
  return worthPrefetching(mapped);
}

/**
 * A new snapshot's memory file is not cached, and its first VM will touch much the same pages as its source did.
 * Those are read while that VMM starts. They are only hints, so nothing is stored and no failure matters.
 */
export class WorkingSets {
  readonly #noted = new LRUCache<string, Promise<PageRuns | undefined>>({ max: maxSnapshots });

  async note(snapshotId: string, memory: CaptureRequest['memory']): Promise<void> {
    if (!memory || !('spans' in memory)) return;
    const scanning = scan(memory.pid, memory.spans).catch(ignore);
    this.#noted.set(snapshotId, scanning);
    await scanning;
  }

  /** Only for a snapshot's first VM, since the others share its cache. */
  async prefetch(snapshotId: string, memoryFile: string): Promise<void> {
    const scanning = this.#noted.get(snapshotId);
    this.#noted.delete(snapshotId);
    const runs = await scanning;
    if (runs) await addon().prefetch(memoryFile, runs).catch(ignore);
  }
}
