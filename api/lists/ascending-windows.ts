import { LRUCache } from 'lru-cache';
import { firstWindow, type Range, type TimedSource, type Window } from './time-window.js';

const maxLists = 100;
/** A guess aims between what is wanted and the most that it may find. */
const aim = 1.4;
const slack = 2;

interface Spacing {
  readonly oldest: number;
  /** The time in which the last window had somewhat more items than were wanted. */
  readonly spanMs: number;
}

/**
 * The server's own order says nothing of where the oldest items end. So the next window of a list is guessed from how its
 * last one was spaced, and one count checks the guess. Only a wrong one leads to a search.
 */
export class AscendingWindows {
  readonly #spacings = new LRUCache<string, Spacing>({ max: maxLists });

  /** `list` is the same for all windows of one source and size. */
  async first<Item>(list: string, source: TimedSource<Item>, range: Range, wanted: number): Promise<Window<Item>> {
    const spacing = this.#spacings.get(list);
    const guessed = spacing && (await guessWindow(source, range, wanted, spacing));
    const window = guessed ?? (await firstWindow(source, range, 'asc', wanted));
    const times = window.items.map((item) => source.timeOf(item)).sort((a, b) => a - b);
    const [first = 0] = times;
    if (window.rest) {
      const oldest = spacing && range.from > spacing.oldest ? spacing.oldest : first;
      const end = times[Math.ceil(aim * wanted)] ?? window.rest.from - 1;
      this.#spacings.set(list, { oldest, spanMs: end - first });
    }
    return window;
  }
}

async function guessWindow<Item>(
  source: TimedSource<Item>,
  range: Range,
  wanted: number,
  { oldest, spanMs }: Spacing,
): Promise<Window<Item> | undefined> {
  const to = Math.max(range.from, oldest) + spanMs;
  if (to >= range.to) return undefined;
  const count = await source.count({ ...range, to });
  if (count < wanted || count > slack * wanted) return undefined;
  return { items: await source.all({ ...range, to }), rest: { ...range, from: to + 1 } };
}
