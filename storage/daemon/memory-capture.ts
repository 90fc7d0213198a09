import { readFileSync } from 'node:fs';
import { rename, truncate } from 'node:fs/promises';
import { hasType } from '../../domain/errors.js';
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

export const pagesIn = (runs: readonly { readonly pages: number }[]): number =>
  runs.reduce((sum, { pages }) => sum + pages, 0);

export const isInVmm = ({ address }: DirtyRun): boolean => address !== undefined;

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

/** Makes the layer's file. Counting the dirty pages takes time, so it first tries room for all the VMM's private memory. */
export async function reserveForDirty(memory: ProcessMemory, { path }: NewLayer): Promise<void> {
  const sizes = readFileSync(`/proc/${memory.pid}/status`, 'utf8').matchAll(/^(?:RssAnon|VmSwap):\s+(\d+) kB/gm);
  const privateBytes = [...sizes].reduce((sum, [, kb]) => sum + 1024 * Number(kb), 0);
  // A page there that has only been read counts as dirty, and not as the VMM's memory.
  const anonymousBytes = pageBytes * pagesIn(memory.spans.filter(({ anonymous }) => anonymous));
  try {
    await addon().reserveLayer(path, privateBytes + anonymousBytes);
  } catch (error) {
    if (!hasType(error, 'NoDiskSpace')) throw error;
    await addon().reserveLayer(path, pageBytes * pagesIn((await findDirty(memory)).filter(isInVmm)));
  }
}

/** After `reserveForDirty`: makes a layer of a stopped VMM's dirty pages without reading one of them. */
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
