/** Zod describes every wrong item of a list. For a million, that takes seconds and a gigabyte, or overflows the stack. */
import { z } from 'zod';
import { CoppiceError } from './errors.js';

/** For a list that can be that long: it stops at the first wrong item, and has one fault for the whole. */
export const longList = <Item>(isItem: (item: unknown) => boolean, fault?: string) =>
  z.custom<Item[]>((list) => Array.isArray(list) && list.every(isItem), fault);

/** The same, where each item has a schema. The faults are those of the first wrong item. */
export const longListOf = <Item extends z.ZodType>(item: Item) =>
  z.custom<unknown[]>(Array.isArray, 'must be a list').transform((list, context): z.output<Item>[] => {
    const items: z.output<Item>[] = [];
    for (const [at, given] of list.entries()) {
      const parsed = item.safeParse(given);
      if (!parsed.success) {
        for (const { message, path } of parsed.error.issues) {
          context.addIssue({ code: 'custom', message, path: [at, ...path] });
        }
        return z.NEVER;
      }
      items.push(parsed.data);
    }
    return items;
  });

const membersInSample = 1000;

function sampleOf(value: unknown): unknown {
  if (typeof value !== 'object' || value === null) return value;
  if (Array.isArray(value)) return value.slice(0, membersInSample).map(sampleOf);
  const members = Object.entries(value).slice(0, membersInSample);
  return Object.fromEntries(members.map(([key, member]) => [key, sampleOf(member)]));
}

/** For every other list. The stack overflows at some 100,000 faults, and those of a sample then stand for them all. */
export function parseWhateverItsFaults<Schema extends z.ZodType>(schema: Schema, given: unknown) {
  try {
    return schema.safeParse(given);
  } catch (error) {
    if (!(error instanceof RangeError)) throw error;
    const sampled = schema.safeParse(sampleOf(given));
    if (!sampled.success) return sampled;
    throw new CoppiceError('BadRequest', 'body: a long list or map has too many wrong values to name', {
      cause: error,
    });
  }
}
