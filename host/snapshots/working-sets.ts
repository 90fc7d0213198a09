import { LRUCache } from 'lru-cache';
import { ignore } from '../../domain/async.js';
import { addon, type PageRuns } from '../../native/addon.js';
import type { StorageClient } from '../../storage/daemon/client.js';
import type { CaptureRequest, MemorySpan } from '../../storage/daemon/protocol.js';
import { pagesPerMb, runsOf } from '../../storage/page-map.js';
import type { Run } from '../../storage/page-runs.js';

const maxSnapshots = 2048;
const maxPages = 64 * pagesPerMb;
const maxRuns = 2048;
/** A longer run is a program's data, which waking and a first command do not touch. */
const maxRunPages = pagesPerMb;

/** The part of what a VM had mapped, as (first page, page count), that is worth reading ahead. */
function worthPrefetching(mapped: Iterable<Run>): PageRuns {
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

/** The pages of the memory file that a VMM has mapped or copied. */
export async function mappedPages(pid: number, spans: readonly MemorySpan[]): Promise<Run[]> {
  const mapped: Run[] = [];
  for (const { address, page, pages } of spans.filter(({ anonymous }) => !anonymous)) {
    for (const [first, count] of runsOf(await addon().findMappedPages(pid, address, pages))) {
      mapped.push([page + first, count]);
    }
  }
  return mapped;
}

/**
 * Reads a snapshot's working set into the cache of its memory file while its first VMM starts. One that has no set, as
 * under a template of an earlier release, makes do with what its source had mapped. No failure here matters.
 */
export class WorkingSets {
  readonly #noted = new LRUCache<string, Promise<PageRuns | undefined>>({ max: maxSnapshots });

  constructor(private readonly storage: StorageClient) {}

  async note(snapshotId: string, memory: CaptureRequest['memory']): Promise<void> {
    if (!memory || !('spans' in memory)) return;
    const scanning = mappedPages(memory.pid, memory.spans).then(worthPrefetching, ignore);
    this.#noted.set(snapshotId, scanning);
    await scanning;
  }

  /** Only for a snapshot's first VM, since the others share its cache. */
  async prefetch(snapshotId: string, memoryFile: string): Promise<void> {
    const scanning = this.#noted.get(snapshotId);
    this.#noted.delete(snapshotId);
    const stored = this.storage.knowsWorkingSets
      ? await this.storage.call('takeReadAhead', snapshotId).catch(ignore)
      : undefined;
    const runs = stored ? Uint32Array.from(stored) : await scanning;
    if (runs?.length) await addon().prefetch(memoryFile, runs).catch(ignore);
  }
}
