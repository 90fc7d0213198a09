/**
 * Temporal's SQL stores take no ORDER BY, so the first items by some time are found as a range of that time. The server's
 * own order, newest run first, nearly always gives that range at once, and one count confirms it. Otherwise it is halved.
 */

/** Both ends belong to it. */
export interface Range {
  readonly from: number;
  readonly to: number;
}

export interface TimedSource<Item> {
  /** Any `limit` of those in the range, or all. */
  some(range: Range, limit: number): Promise<Item[]>;
  all(range: Range): Promise<Item[]>;
  count(range: Range): Promise<number>;
  timeOf(item: Item): number;
}

export interface Window<Item> {
  /** All that are in a leading part of the range. */
  readonly items: Item[];
  /** The other part, if it has any. */
  readonly rest?: Range;
}

/** A window may have so many times what was asked for, which saves halvings. */
const slack = 3;

/** Has at least one item if the range has any, and usually `wanted` or somewhat more. */
export async function firstWindow<Item>(
  source: TimedSource<Item>,
  range: Range,
  order: 'asc' | 'desc',
  wanted: number,
): Promise<Window<Item>> {
  // Siblings share their time, and a window holds all of a time or none of it.
  const asked = wanted + Math.ceil(wanted / 4);
  const sample = await source.some(range, asked);
  if (sample.length < asked) return { items: sample };

  const sign = order === 'asc' ? 1 : -1;
  const start = order === 'asc' ? range.from : range.to;
  const upTo = (edge: number): Range => (order === 'asc' ? { ...range, to: edge } : { ...range, from: edge });
  const beyond = (edge: number): Range => (order === 'asc' ? { ...range, from: edge + 1 } : { ...range, to: edge - 1 });
  const times = sample.map((item) => source.timeOf(item)).sort((a, b) => sign * (a - b));

  // Up to `far` there are enough, and up to `near` there are not.
  let far = times[wanted - 1] ?? start;
  let near = start - sign;
  let count = await source.count(upTo(far));
  const sampled = sample.filter((item) => sign * (source.timeOf(item) - far) <= 0);
  if (count <= sampled.length) return { items: sampled, rest: beyond(far) };

  // The range may be open, so the first steps go back from `far`, and double.
  for (
    let step = Math.max(1, Math.abs(far - (times[0] ?? far)));
    count > slack * wanted && Math.abs(far - near) > 1;
    step *= 4
  ) {
    const edge = far - sign * Math.min(step, Math.floor(Math.abs(far - near) / 2));
    const found = await source.count(upTo(edge));
    if (found < wanted) near = edge;
    else {
      far = edge;
      count = found;
    }
  }
  return { items: await source.all(upTo(far)), rest: beyond(far) };
}
