/**
 * An index is a folder of empty keys in the order of a list, so that a page costs one listing and a read of each item.
 * The records stay the truth: a key counts only if its record still gives it.
 */
import { z } from 'zod';
import { ignore, mapLimited } from '../../domain/async.js';
import { type Team, teamName } from '../../domain/teams/names.js';
import type { ObjectStore } from '../stores/object-store.js';
import { asUnreadable, Records, UnreadableRecord } from '../stores/records.js';

/** Lists that are the whole cluster's lie with the default team's. */
const prefixOf = (team?: Team): string => `indexes/${teamName(team)}/`;
/** Rises when stored records gain a kind of key, so that all are filled in again. 2 added `published`. */
const edition = 2;
const timeDigits = 15;
const lastTime = 10 ** timeDigits - 1;
/** Far longer than a key can be ahead of its record. */
const danglingAfterMs = 3600_000;
const recheckFilledMs = 60_000;

/** An item's place in a list, which is newest first. The id is its record's, and perhaps then a dot and more. */
export type Place = readonly [time: number, id: string];

export interface Page<Item> {
  readonly items: Item[];
  /** Absent on the last page. */
  readonly next?: Place;
}

export interface PageRequest {
  readonly after?: Place;
  readonly limit: number;
}

export const indexFolder = (list: string, team?: Team): string => `${prefixOf(team)}${list}/`;

export const indexKey = (list: string, [time, id]: Place, team?: Team): string =>
  `${indexFolder(list, team)}${String(lastTime - Math.round(time)).padStart(timeDigits, '0')}-${id}`;

function placeOf(key: string): Place {
  const name = key.slice(key.lastIndexOf('/') + 1);
  return [lastTime - Number(name.slice(0, timeDigits)), name.slice(timeDigits + 1)];
}

export class Indexes {
  readonly #marks: Records<{ filledUpTo: number; edition?: number }>;
  #seenFilledAt = -Infinity;

  constructor(private readonly store: ObjectStore) {
    this.#marks = new Records(store, prefixOf(), z.object({ filledUpTo: z.number(), edition: z.int().optional() }));
  }

  /** Every record from before this time has its keys, also if a release without indexes wrote it. */
  async filledUpTo(): Promise<number | undefined> {
    const mark = await this.#marks.getIfReadable('filled');
    return mark && (mark.edition ?? 1) >= edition ? mark.filledUpTo : undefined;
  }

  markFilled(filledUpTo: number): Promise<void> {
    return this.#marks.put('filled', { filledUpTo, edition });
  }

  async areFilled(): Promise<boolean> {
    if (performance.now() - this.#seenFilledAt < recheckFilledMs) return true;
    if ((await this.filledUpTo()) === undefined) return false;
    this.#seenFilledAt = performance.now();
    return true;
  }

  /** Leaves out the records that cannot be read. Until the indexes are filled, it reads all the rest. */
  async page<Value>(
    records: Records<Value>,
    list: string,
    request: PageRequest,
    team: Team,
  ): Promise<Page<[Place, Value]>> {
    if (!(await this.areFilled())) return scan(records, list, request, team);
    const items: [Place, Value][] = [];
    let after = request.after && indexKey(list, request.after, team);
    for (;;) {
      const wanted = request.limit - items.length;
      const entries = await this.store.page(indexFolder(list, team), after, wanted + 1);
      const read = await mapLimited(entries.slice(0, wanted), 16, async ({ key, modifiedAt }) => {
        const place = placeOf(key);
        const value = await records.get(place[1].split('.')[0] ?? '').catch(asUnreadable);
        if (value instanceof UnreadableRecord) return [];
        if (value !== undefined && records.indexKeysOf(value).includes(key)) return [[place, value] as [Place, Value]];
        if (Date.now() - modifiedAt > danglingAfterMs) await this.store.delete(key).catch(ignore);
        return [];
      });
      items.push(...read.flat());
      if (entries.length <= wanted) return { items };
      if (items.length === request.limit) return { items, next: items.at(-1)?.[0] };
      after = entries[wanted - 1]?.key;
    }
  }
}

async function scan<Value>(records: Records<Value>, list: string, { after, limit }: PageRequest, team: Team) {
  const from = after ? indexKey(list, after, team) : '';
  const rest = [...(await records.all()).values()]
    .flatMap((value) => records.indexKeysOf(value).map((key) => ({ key, value })))
    .filter(({ key }) => key.startsWith(indexFolder(list, team)) && key > from)
    .sort((a, b) => (a.key < b.key ? -1 : 1));
  const items = rest.slice(0, limit).map(({ key, value }): [Place, Value] => [placeOf(key), value]);
  return { items, next: rest.length > limit ? items.at(-1)?.[0] : undefined };
}

/** One page of two lists, from the same page of each. What is in both comes once. */
export function mergedPage<Value>(pages: readonly Page<[Place, Value]>[], limit: number): Page<[Place, Value]> {
  const byKey = new Map(pages.flatMap(({ items }) => items).map((item) => [indexKey('', item[0]), item]));
  const items = [...byKey]
    .sort(([a], [b]) => (a < b ? -1 : 1))
    .slice(0, limit)
    .map(([, item]) => item);
  const hasMore = byKey.size > limit || pages.some(({ next }) => next);
  return { items, next: hasMore ? items.at(-1)?.[0] : undefined };
}
