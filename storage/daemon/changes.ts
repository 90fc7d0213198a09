/**
 * The capture that copies. While the VM is frozen, its dirty pages and its disk's new writes are copied to memory.
 * Afterwards, those that differ from its last snapshot become one small layer.
 */
import { addon, type PageCopy, type PageRuns, verdicts } from '../../native/addon.js';
import { type Change, emptyMap, type Extent, extentsIn, inPlace, overlay, type PageMap } from '../page-map.js';
import type { Snapshot } from '../snapshot-file.js';
import type { Layers } from './layers.js';
import { type DirtyRun, isInVmm, pagesIn } from './memory-capture.js';

type Maps = Pick<Snapshot, 'memory' | 'disk'>;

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

/** At the limit, the half that hold the fewest pages. The VM still has all of those, so they are stored anew. */
function layersToFold({ base, last }: ChangedVm): Set<string> {
  const inherited = new Set([...base.memory.sources, ...base.disk.sources]);
  const ownIds = [...last.memory.sources, ...last.disk.sources].filter((layerId) => !inherited.has(layerId));
  const sizes = new Map(ownIds.map((layerId) => [layerId, 0]));
  if (sizes.size < maxOwnLayers) return new Set();
  for (const { source, pages } of [...extentsIn(last.memory), ...extentsIn(last.disk)]) {
    const size = sizes.get(source);
    if (size !== undefined) sizes.set(source, size + pages);
  }
  const smallestFirst = [...sizes].sort(([, a], [, b]) => a - b);
  return new Set(smallestFirst.slice(0, sizes.size - maxOwnLayers / 2).map(([layerId]) => layerId));
}

const only = (map: PageMap, isKept: (layerId: string) => boolean): PageMap =>
  overlay(
    emptyMap(map.pages),
    [...extentsIn(map)].filter(({ source }) => isKept(source)),
  );

/** Where the disk's pages go in the new layer: those that were written, and those of the folded layers. */
function diskChanges({ last, written }: ChangedVm, folded: ReadonlySet<string>, layerId: string): Extent[] {
  const refolded = folded.size > 0 ? only(last.disk, (source) => folded.has(source)) : emptyMap(last.disk.pages);
  let nextPage = 0;
  return [...extentsIn(overlay(refolded, inPlace(written, layerId)))].map(({ page, pages }) => {
    nextPage += pages;
    return { page, pages, source: layerId, sourcePage: nextPage - pages };
  });
}

export class Changes {
  /** Known once it is written: the dirty pages that were copied for nothing. */
  unchangedPages = 0;

  private constructor(
    readonly layerId: string,
    private readonly vm: ChangedVm,
    private readonly folded: ReadonlySet<string>,
    private readonly onDisk: readonly Extent[],
    private readonly copy: PageCopy,
  ) {}

  /** Gives nothing if that would be more than `maxPages`. */
  static async copy(vm: ChangedVm, maxPages: number, layerId: string): Promise<Changes | undefined> {
    const inMemory = vm.dirty.filter(isInVmm);
    const folded = layersToFold(vm);
    const onDisk = diskChanges(vm, folded, layerId);
    if (pagesIn(inMemory) + pagesIn(onDisk) > maxPages) return undefined;
    const dirty = new Float64Array(3 * inMemory.length);
    inMemory.forEach(({ address = 0, page, pages }, index) => dirty.set([address, page, pages], 3 * index));
    const diskRuns = Uint32Array.from(onDisk.flatMap(({ page, pages }) => [page, pages]));
    return new Changes(layerId, vm, folded, onDisk, await addon().copyPages(vm.pid, dirty, vm.diskName, diskRuns));
  }

  /** Once. Makes the layer's file, and returns the maps of the new snapshot. */
  async write(layers: Layers): Promise<Maps> {
    const { base, last } = this.vm;
    const before = this.folded.size > 0 ? only(last.memory, (source) => !this.folded.has(source)) : last.memory;
    const found = await addon().writeChanges(this.copy, layers.path(this.layerId), layers.image(before));
    return {
      // Over the base, since a page that the balloon took is again what the VMM mapped.
      memory: overlay(base.memory, this.#inMemory(found, before)),
      disk: overlay(last.disk, this.onDisk),
    };
  }

  *#inMemory(found: Uint32Array, before: PageMap): Generator<Change> {
    let next = 0;
    for (const run of this.vm.dirty) {
      if (!isInVmm(run)) yield run;
      for (; next < found.length && (found[next] ?? 0) < run.page + run.pages; next += 3) {
        const [page = 0, pages = 0, sourcePage = 0] = found.subarray(next, next + 3);
        if (sourcePage === verdicts.zeros) yield { page, pages };
        else if (sourcePage === verdicts.unchanged) yield* extentsIn(before, page, pages);
        else yield { page, pages, source: this.layerId, sourcePage };
        if (sourcePage >= verdicts.unchanged) this.unchangedPages += pages;
      }
    }
  }
}
