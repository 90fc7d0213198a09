/**
 * A working set names the pages that a start from a snapshot is likely to read. It only ever says what to read early,
 * so a wrong one costs time and nothing else. A guest decides what is in it, so each of its lists is bounded.
 */
import { deflateRawSync, inflateRawSync } from 'node:zlib';
import type { PageRuns } from '../native/addon.js';
import { extentsIn, type PageMap, pagesPerMb, runsOf } from './page-map.js';
import { joinRuns, pagesIn, type Run, runsInside, runsOutside } from './page-runs.js';

export interface WorkingSet {
  /** What the template's rehearsal touched. */
  readonly memory: PageRuns;
  readonly disk: PageRuns;
  /** Other memory that has changed since the template, in short runs. */
  readonly written: PageRuns;
  /** The template's memory around what it touched. No two starts touch quite the same, and this has most of the rest. */
  readonly nearby: PageRuns;
  /** False only for the snapshot that was rehearsed. */
  readonly isInherited: boolean;
}

interface Images {
  readonly memory: PageMap;
  readonly disk: PageMap;
  readonly workingSet?: WorkingSet;
}

const format = 1;
export const workingSetLimits = {
  memory: { runs: 4096, pages: 64 * pagesPerMb },
  disk: { runs: 1024, pages: 16 * pagesPerMb },
  written: { runs: 1024, pages: 8 * pagesPerMb },
  nearby: { runs: 1024, pages: 96 * pagesPerMb },
} as const;
type List = keyof typeof workingSetLimits;
const lists = ['memory', 'disk', 'written', 'nearby'] as const;

/** A longer run that was written is a program's data, which waking and a first command do not touch. */
const maxWrittenRunPages = 64;
const maxReachPages = 8 * pagesPerMb;
const maxNearbyGapPages = 16;

const shortestFirst = (runs: Iterable<Run>): Run[] => [...runs].sort((a, b) => a[1] - b[1]);

/** As many of the runs as the list has room for, preferring earlier ones. */
function fit(list: List, runs: readonly Run[]): PageRuns {
  const limit = workingSetLimits[list];
  let room: number = limit.pages;
  const fits = ([, pages]: Run): boolean => {
    if (pages > room) return false;
    room -= pages;
    return true;
  };
  return joinRuns(runs.filter(fits).slice(0, limit.runs));
}

/** The pages within the greatest reach of `touched` for which the list has room. Long runs of zeros are left out. */
function nearbyPages(touched: PageRuns, memory: PageMap): PageRuns {
  const widen = (runs: Iterable<Run>, before: number, after: number): PageRuns =>
    joinRuns([...runs].map(([page, pages]) => [Math.max(0, page - before), Math.min(page, before) + pages + after]));
  const extents = [...extentsIn(memory)].map(({ page, pages }): Run => [page, pages]);
  const data = joinRuns(runsInside(widen(extents, 0, maxNearbyGapPages), Uint32Array.of(0, memory.pages)));
  for (let reach = maxReachPages; ; reach >>= 1) {
    const nearby = joinRuns(runsInside(widen(runsOf(touched), reach, reach), data));
    if (reach === 0 || pagesIn(nearby) <= workingSetLimits.nearby.pages) return fit('nearby', [...runsOf(nearby)]);
  }
}

export function rehearsedWorkingSet(image: PageMap, memory: Iterable<Run>, disk: Iterable<Run>): WorkingSet {
  const touched = fit('memory', shortestFirst(runsOf(joinRuns(memory))));
  return {
    memory: touched,
    disk: fit('disk', shortestFirst(runsOf(joinRuns(disk)))),
    written: new Uint32Array(),
    nearby: nearbyPages(touched, image),
    isInherited: false,
  };
}

/**
 * A guest's kernel, agent and shell stay where its template had them, so a snapshot takes over its parent's set and adds
 * what is new. That needs only the two page maps. A VM that booted shares no memory with its parent, and inherits nothing.
 */
export function inheritWorkingSet(parent: Images | undefined, memory: PageMap): WorkingSet | undefined {
  const inherited = parent?.workingSet;
  const oldLayers = new Set(parent?.memory.sources);
  if (!inherited || !memory.sources.some((layerId) => oldLayers.has(layerId))) return undefined;
  const changes: Run[] = [];
  for (const { page, pages, source } of extentsIn(memory)) if (!oldLayers.has(source)) changes.push([page, pages]);
  const changed = joinRuns(changes);
  const isShort = ([, pages]: Run): boolean => pages <= maxWrittenRunPages;
  const added = [...runsOutside(runsOf(changed), inherited.memory)];
  const older = runsOutside(runsOf(inherited.written), changed);
  const written = fit('written', [...shortestFirst(added.filter(isShort)), ...shortestFirst(older)]);
  const data = joinRuns(added.filter((run) => !isShort(run)));
  const nearby = fit('nearby', [...runsOutside(runsOf(inherited.nearby), data)]);
  return { ...inherited, written, nearby, isInherited: true };
}

/** What is read ahead. */
export const memoryOf = ({ memory, written }: WorkingSet): PageRuns =>
  joinRuns([...runsOf(memory), ...runsOf(written)]);

/** The pages of one layer or pack that are in a working set. */
export interface Located {
  readonly needed: PageRuns;
  /** Those too. */
  readonly nearby: PageRuns;
}

/** Where the set's pages are, by source. Zero pages are nowhere. */
export function locateWorkingSet({ memory, disk, workingSet }: Images): Map<string, Located> {
  const found = new Map<string, Record<keyof Located, Run[]>>();
  const locate = (kind: keyof Located, map: PageMap, runs: PageRuns): void => {
    for (const run of runsOf(runs)) {
      for (const { source, sourcePage, pages } of extentsIn(map, ...run)) {
        if (!found.has(source)) found.set(source, { needed: [], nearby: [] });
        found.get(source)?.[kind].push([sourcePage, pages]);
      }
    }
  };
  if (workingSet) {
    locate('needed', memory, memoryOf(workingSet));
    locate('needed', disk, workingSet.disk);
    locate('nearby', memory, workingSet.nearby);
  }
  return new Map(
    [...found].map(([source, { needed, nearby }]) => [
      source,
      { needed: joinRuns(needed), nearby: joinRuns([...needed, ...nearby]) },
    ]),
  );
}

export function encodeWorkingSet(set: WorkingSet): Buffer {
  const numbers = lists.flatMap((list) => {
    let end = 0;
    const steps = [...runsOf(set[list])].flatMap(([page, pages]) => {
      const gap = page - end;
      end = page + pages;
      return [gap, pages];
    });
    return [steps.length / 2, ...steps];
  });
  return deflateRawSync(Uint32Array.from([format, Number(set.isInherited), ...numbers]), { level: 1 });
}

const maxEncodedBytes = 4 * lists.reduce((sum, list) => sum + 1 + 2 * workingSetLimits[list].runs, 2);

/** Gives nothing for one that is malformed, of another format, over a limit, or outside its images. */
export function decodeWorkingSet(data: Buffer | undefined, images: Images): WorkingSet | undefined {
  if (!data) return undefined;
  try {
    const bytes = inflateRawSync(data, { maxOutputLength: maxEncodedBytes });
    let at = 0;
    const next = (): number => bytes.readUInt32LE(4 * at++);
    const read = (list: List, image: PageMap): PageRuns => {
      const count = next();
      if (count > workingSetLimits[list].runs) throw new RangeError('Too many runs');
      let end = 0;
      const runs = Array.from({ length: count }, (): Run => {
        const page = end + next();
        const pages = next();
        end = page + pages;
        return [page, pages];
      });
      const joined = joinRuns(runs);
      if (end > image.pages || pagesIn(joined) > workingSetLimits[list].pages) throw new RangeError('Too many pages');
      return joined;
    };
    if (next() !== format) return undefined;
    const isInherited = next() !== 0;
    const { memory, disk } = images;
    return {
      memory: read('memory', memory),
      disk: read('disk', disk),
      written: read('written', memory),
      nearby: read('nearby', memory),
      isInherited,
    };
  } catch {
    return undefined;
  }
}
