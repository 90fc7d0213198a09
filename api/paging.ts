import type { FastifyReply } from 'fastify';
import { z } from 'zod';
import { CoppiceError } from '../domain/errors.js';
import { limits } from '../domain/limits.js';

export const pagingSchema = z.object({
  limit: z.coerce.number().int().min(1).max(limits.pageSize).default(limits.pageSize),
  nextToken: z.string().optional(),
});

/** A list in a query: given several times, or with commas, or both. */
export const commaList = z
  .union([z.string(), z.array(z.string())])
  .transform((given) => [given].flat().flatMap((text) => text.split(',')));

/** The token is a position and not an offset, so changes between pages skip and repeat nothing. */
export function pageOf<Item>(
  reply: FastifyReply,
  items: readonly Item[],
  positionOf: (item: Item) => readonly [time: number, id: string],
  { limit, nextToken, order = 'desc' }: z.infer<typeof pagingSchema> & { order?: 'asc' | 'desc' },
): Item[] {
  const keyOf = (item: Item): string => {
    const [time, id] = positionOf(item);
    return `${String(time).padStart(15, '0')} ${id}`;
  };
  const after = nextToken ? Buffer.from(nextToken, 'base64url').toString() : undefined;
  if (after !== undefined && !/^\d{15} \S+$/.test(after)) {
    throw new CoppiceError('BadRequest', 'nextToken is not valid');
  }
  const isBefore = (a: string, b: string): boolean => (order === 'asc' ? a < b : a > b);
  const rest = items
    .map((item) => ({ item, key: keyOf(item) }))
    .filter(({ key }) => after === undefined || isBefore(after, key))
    .sort((a, b) => (isBefore(a.key, b.key) ? -1 : 1));
  const last = rest[limit - 1];
  if (last && rest.length > limit) reply.header('x-next-token', Buffer.from(last.key).toString('base64url'));
  return rest.slice(0, limit).map(({ item }) => item);
}
