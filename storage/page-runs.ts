/** Sets of pages, as sorted runs that do not touch. */
import type { PageRuns } from '../native/addon.js';
import { runsOf } from './page-map.js';

export type Run = readonly [page: number, pages: number];

/** Takes runs in any order, which may overlap. */
export function joinRuns(runs: Iterable<Run>): PageRuns {
  const joined: number[] = [];
  let start = 0;
  let end = 0;
  for (const [page, pages] of [...runs].sort((a, b) => a[0] - b[0])) {
    if (page > end) {
      if (end > start) joined.push(start, end - start);
      start = page;
    }
    end = Math.max(end, page + pages);
  }
  if (end > start) joined.push(start, end - start);
  return Uint32Array.from(joined);
}

/** The parts of `runs` that `others` lacks. */
export function* runsOutside(runs: Iterable<Run>, others: PageRuns): Generator<Run> {
  const rest = runsOf(others);
  let other = rest.next();
  for (const [first, pages] of runs) {
    let page = first;
    const end = first + pages;
    for (; !other.done && other.value[0] < end; other = rest.next()) {
      const [otherPage, otherPages] = other.value;
      if (otherPage > page) yield [page, otherPage - page];
      page = Math.max(page, otherPage + otherPages);
      if (page >= end) break;
    }
    if (page < end) yield [page, end - page];
  }
}

/** The parts of `runs` that `others` has too. */
export const runsInside = (runs: PageRuns, others: PageRuns): Generator<Run> =>
  runsOutside(runsOf(runs), joinRuns(runsOutside(runsOf(runs), others)));

export function pagesIn(runs: PageRuns): number {
  let sum = 0;
  for (const [, pages] of runsOf(runs)) sum += pages;
  return sum;
}
