import { Readable } from 'node:stream';
import type { FastifyReply } from 'fastify';
import { z } from 'zod';
import { CoppiceError } from '../domain/errors.js';
import { limits } from '../domain/limits.js';
import { parseJson } from '../domain/rl/any-json.js';
import type { Page, PageRequest } from '../storage/catalog/indexes.js';

export const pagingSchema = z.object({
  limit: z.coerce.number().int().min(1).max(limits.pageSize).default(limits.pageSize),
  nextToken: z.string().optional(),
});

/** A list in a query: given several times, or with commas, or both. */
export const commaList = z
  .union([z.string(), z.array(z.string())])
  .transform((given) => [given].flat().flatMap((text) => text.split(',')));

/** An item's place in a list. Each part has the same type in every item, and no two items have the same parts. */
export type Position = readonly (number | string)[];

const positionSchema = z.array(z.union([z.number(), z.string()])).min(1);

interface Paging extends z.infer<typeof pagingSchema> {
  readonly order?: 'asc' | 'desc';
}

const badToken = (): CoppiceError => new CoppiceError('BadRequest', 'nextToken is not valid');

function compareParts(a: Position, b: Position): number {
  const at = a.findIndex((part, index) => part !== b[index]);
  if (at < 0) return 0;
  return (a[at] ?? '') < (b[at] ?? '') ? -1 : 1;
}

/** The token is a position and not an offset, so changes between pages skip and repeat nothing. */
function pageAfter<Item>(
  reply: FastifyReply,
  placed: readonly { item: Item; position: Position }[],
  after: Position | undefined,
  { limit, order = 'desc' }: Paging,
  encode: (position: Position) => string,
): Item[] {
  const sign = order === 'asc' ? 1 : -1;
  const rest = placed
    .filter(({ position }) => after === undefined || sign * compareParts(after, position) < 0)
    .sort((a, b) => sign * compareParts(a.position, b.position));
  const last = rest[limit - 1];
  if (last && rest.length > limit) {
    reply.header('x-next-token', Buffer.from(encode(last.position)).toString('base64url'));
  }
  return rest.slice(0, limit).map(({ item }) => item);
}

const textOfToken = ({ nextToken }: Paging): string | undefined =>
  nextToken ? Buffer.from(nextToken, 'base64url').toString() : undefined;

/** For a list that is read a page at a time. Its tokens are those of `pageOf`. */
export async function sendPage<Item>(
  reply: FastifyReply,
  paging: Paging,
  read: (request: PageRequest) => Promise<Page<Item>>,
): Promise<Item[]> {
  const text = textOfToken(paging);
  const [, time, id] = /^(\d{15}) (\S+)$/.exec(text ?? '') ?? [];
  if (text !== undefined && id === undefined) throw badToken();
  const { items, next } = await read({ limit: paging.limit, after: id === undefined ? undefined : [Number(time), id] });
  if (next) {
    reply.header('x-next-token', Buffer.from(`${String(next[0]).padStart(15, '0')} ${next[1]}`).toString('base64url'));
  }
  return items;
}

const streamedPageSize = 500;

/** Sends all of such a list as one array, with one page in memory. A failure after the first cuts the answer short. */
export async function sendAllPages(reply: FastifyReply, read: (request: PageRequest) => Promise<Page<unknown>>) {
  let page = await read({ limit: streamedPageSize });
  if (!page.next) return page.items;
  async function* text(): AsyncGenerator<string, void> {
    for (let separator = '['; ; separator = ',') {
      if (page.items.length > 0) yield separator + JSON.stringify(page.items).slice(1, -1);
      if (!page.next) break;
      page = await read({ limit: streamedPageSize, after: page.next });
    }
    yield ']';
  }
  return reply.type('application/json').send(Readable.from(text(), { objectMode: false }));
}

/** By time. */
export function pageOf<Item>(
  reply: FastifyReply,
  items: readonly Item[],
  positionOf: (item: Item) => readonly [time: number, id: string],
  paging: Paging,
): Item[] {
  const placed = items.map((item) => {
    const [time, id] = positionOf(item);
    return { item, position: [`${String(time).padStart(15, '0')} ${id}`] };
  });
  const after = textOfToken(paging);
  if (after !== undefined && !/^\d{15} \S+$/.test(after)) throw badToken();
  return pageAfter(reply, placed, after === undefined ? undefined : [after], paging, String);
}

/** By anything. */
export function sortedPageOf<Item>(
  reply: FastifyReply,
  items: readonly Item[],
  positionOf: (item: Item) => Position,
  paging: Paging,
): Item[] {
  const text = textOfToken(paging);
  const after = text === undefined ? undefined : positionSchema.safeParse(parseJson(text));
  if (after?.error) throw badToken();
  const placed = items.map((item) => ({ item, position: positionOf(item) }));
  return pageAfter(reply, placed, after?.data, paging, JSON.stringify);
}
