/** The capture that copies: what a stopped VM has changed since its last snapshot becomes one small layer. */
import { addon, type PageRuns, verdicts } from '../../native/addon.js';
import {
  type Change,
  emptyMap,
  type Extent,
  extentsIn,
  inPlace,
  overlay,
  type PageMap,
  PageMapBuilder,
} from '../page-map.js';
import type { Snapshot } from '../snapshot-file.js';
import type { Layers } from './layers.js';
import { type DirtyRun, type NewLayer, pagesIn } from './memory-capture.js';

export type Maps = Pick<Snapshot, 'memory' | 'disk'>;

/** Of one VMM's making, in one snapshot. Each costs a file, and a descriptor while a VM runs from it. */
export const maxOwnLayers = 32;

export interface ChangedVm {
  readonly pid: number;
  readonly diskName: string;
  /** What the VMM was started from, and so what its pages are unless they are dirty. */
  readonly base: Maps;
  /** Its last snapshot, or else `base`. */
  readonly last: Maps;
  readonly dirty: readonly DirtyRun[];
  /** The pages of its disk that were written since `last`. */
  readonly written: PageRuns;
}

/** At the limit, the half that hold the fewest pages. The VM still has all of those, so they are copied anew. */
function layersToFold({ base, last }: ChangedVm): Set<string> {
  const inherited = new Set([...base.memory.sources, ...base.disk.sources]);
  const own = new Map(
    [...last.memory.sources, ...last.disk.sources].filter((id) => !inherited.has(id)).map((id) => [id, 0]),
  );
  if (own.size < maxOwnLayers) return new Set();
  for (const { source, pages } of [...extentsIn(last.memory), ...extentsIn(last.disk)]) {
    const sum = own.get(source);
    if (sum !== undefined) own.set(source, sum + pages);
  }
  const smallestFirst = [...own].sort(([, a], [, b]) => a - b);
  return new Set(smallestFirst.slice(0, own.size - maxOwnLayers / 2).map(([layerId]) => layerId));
}

function without(map: PageMap, layerIds: ReadonlySet<string>): PageMap {
  if (layerIds.size === 0) return map;
  return overlay(
    emptyMap(map.pages),
    [...extentsIn(map)].filter(({ source }) => !layerIds.has(source)),
  );
}

/** Where the disk's pages go in the new layer: those that were written, and those of the folded layers. */
function diskChanges({ last, written }: ChangedVm, folded: ReadonlySet<string>, layerId: string): Extent[] {
  const refolded = new PageMapBuilder(last.disk.pages);
  for (const { page, pages, source } of folded.size > 0 ? extentsIn(last.disk) : []) {
    if (folded.has(source)) refolded.add(page, pages, layerId, page);
  }
  let nextPage = 0;
  return [...extentsIn(overlay(refolded.finish(), inPlace(written, layerId)))].map((extent) => {
    nextPage += extent.pages;
    return { ...extent, sourcePage: nextPage - extent.pages };
  });
}

function* memoryChanges(
  dirty: readonly DirtyRun[],
  found: Uint32Array,
  before: PageMap,
  layerId: string,
): Generator<Change> {
  let next = 0;
  for (const run of dirty) {
    if (run.address === undefined) yield run;
    for (; next < found.length && (found[next] ?? 0) < run.page + run.pages; next += 3) {
      const [page = 0, pages = 0, sourcePage = 0] = found.subarray(next, next + 3);
      if (sourcePage === verdicts.zeros) yield { page, pages };
      else if (sourcePage === verdicts.unchanged) yield* extentsIn(before, page, pages);
      else yield { page, pages, source: layerId, sourcePage };
    }
  }
}

/** Gives nothing, and makes no layer, if it would have to read more than `maxPages`. */
export async function copyChanges(
  vm: ChangedVm,
  maxPages: number,
  layer: NewLayer,
  layers: Layers,
): Promise<Maps | undefined> {
  const inMemory = vm.dirty.filter((run) => run.address !== undefined);
  if (pagesIn(inMemory) > maxPages) return undefined;
  const folded = layersToFold(vm);
  const onDisk = diskChanges(vm, folded, layer.layerId);
  if (pagesIn(inMemory) + pagesIn(onDisk) > maxPages) return undefined;
  const before = without(vm.last.memory, folded);
  const found = await addon().copyChanges(
    layer.path,
    vm.pid,
    Float64Array.from(inMemory.flatMap(({ address = 0, page, pages }) => [address, page, pages])),
    layers.image(before),
    vm.diskName,
    Uint32Array.from(onDisk.flatMap(({ page, pages }) => [page, pages])),
  );
  return {
    // Over the base, since a page that the balloon took is again what the VMM mapped.
    memory: overlay(vm.base.memory, memoryChanges(vm.dirty, found, before, layer.layerId)),
    disk: overlay(vm.last.disk, onDisk),
  };
}
