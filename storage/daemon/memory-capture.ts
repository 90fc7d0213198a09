import { rename, truncate } from 'node:fs/promises';
import { addon } from '../../native/addon.js';
import { type Change, emptyMap, inPlace, overlay, pageBytes, type PageMap, runsOf } from '../page-map.js';
import type { ProcessMemory } from './protocol.js';

export interface NewLayer {
  readonly layerId: string;
  readonly path: string;
}

/** Guest pages that may differ from the VMM's memory file. With no address in the VMM, they are zeros. */
export interface DirtyRun {
  readonly page: number;
  readonly pages: number;
  readonly address?: number;
}

/** In order, from the stopped VMM's page table. */
export async function findDirty({ pid, spans }: ProcessMemory): Promise<DirtyRun[]> {
  const dirty: DirtyRun[] = [];
  for (const span of spans.toSorted((a, b) => a.page - b.page)) {
    let done = 0;
    const zeroUpTo = (end: number): void => {
      if (span.anonymous && end > done) dirty.push({ page: span.page + done, pages: end - done });
    };
    for (const [first, pages] of runsOf(await addon().findAnonymousPages(pid, span.address, span.pages, true))) {
      zeroUpTo(first);
      dirty.push({ page: span.page + first, pages, address: span.address + first * pageBytes });
      done = first + pages;
    }
    zeroUpTo(span.pages);
  }
  return dirty;
}

/** Makes a layer of a stopped VMM's dirty pages without reading one of them. */
export async function holdMemory(parent: PageMap, memory: ProcessMemory, layer: NewLayer): Promise<PageMap> {
  const held: number[] = [];
  let nextPage = 0;
  const changes = (await findDirty(memory)).map(({ page, pages, address }): Change => {
    if (address === undefined) return { page, pages };
    held.push(address, pages);
    nextPage += pages;
    return { page, pages, source: layer.layerId, sourcePage: nextPage - pages };
  });
  const map = overlay(parent, changes);
  await addon().holdLayer(layer.path, memory.pid, Float64Array.from(held));
  return map;
}

/** Makes a layer of a whole raw file: a dump of memory, or a disk image. */
export async function takeRawFile(file: string, pages: number, layer: NewLayer): Promise<PageMap> {
  await rename(file, layer.path);
  await truncate(layer.path, pages * pageBytes);
  return overlay(emptyMap(pages), inPlace(await addon().sparsify(layer.path), layer.layerId));
}
