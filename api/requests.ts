import type { FastifyReply, FastifyRequest } from 'fastify';
import { z } from 'zod';
import { checked as parse } from '../domain/checked.js';
import { CoppiceError, sandboxNotFound } from '../domain/errors.js';
import { jsonBytes } from '../domain/json.js';
import { limits } from '../domain/limits.js';
import { type Durability, durabilitySchema, idSchema } from '../domain/fleet/machine.js';
import { hasEnded, type Idempotency, type SandboxRecord } from '../domain/sandbox/sandbox.js';
import type { Services } from './services.js';

export { parse };

export const paramOf = (request: FastifyRequest, name: string): string =>
  (request.params as Record<string, string | undefined>)[name] ?? '';

export function sandboxIdOf(request: FastifyRequest): string {
  const sandboxId = paramOf(request, 'id');
  if (!idSchema.safeParse(sandboxId).success) throw sandboxNotFound(sandboxId);
  return sandboxId;
}

export const timeoutSchema = z.int().min(0).max(limits.timeoutSeconds);

/** From an hour to a hundred years. */
export const retentionSchema = z
  .int()
  .min(3600)
  .max(100 * 366 * 86400);

export function stringMap(
  maxBytes: number,
  keySchema: z.ZodString = z.string(),
  valueSchema: z.ZodString = z.string(),
) {
  return z
    .record(keySchema, valueSchema)
    .refine((map) => jsonBytes(map) <= maxBytes, `may have at most ${maxBytes} bytes`);
}

export function idempotencyOf({ keys }: Services, request: FastifyRequest, body: unknown): Idempotency | undefined {
  const key = request.headers['idempotency-key'];
  if (key === undefined) return undefined;
  if (typeof key !== 'string' || !/^[\x21-\x7e]{1,255}$/.test(key)) {
    throw new CoppiceError('BadRequest', 'Idempotency-Key must be 1 to 255 printable characters');
  }
  return { key: keys.digest(`key ${key}`), fingerprint: keys.digest(`body ${JSON.stringify(body)}`) };
}

/** A header too, because E2B's SDKs can add headers but not queries. */
export function waitOf({ config }: Services, request: FastifyRequest): Durability {
  const given = (request.query as { wait?: unknown }).wait ?? request.headers['coppice-wait'];
  return parse(z.object({ wait: durabilitySchema.default(config.wait) }), { wait: given }).wait;
}

export const pagingSchema = z.object({
  limit: z.coerce.number().int().min(1).max(limits.pageSize).default(limits.pageSize),
  nextToken: z.string().optional(),
});

/** The token is a position and not an offset, so changes between pages skip and repeat nothing. */
export function pageOf<Item>(
  reply: FastifyReply,
  items: readonly Item[],
  positionOf: (item: Item) => readonly [time: number, id: string],
  { limit, nextToken, order = 'desc' }: z.infer<typeof pagingSchema> & { order?: 'asc' | 'desc' },
): Item[] {
  const keyOf = (item: Item): string =>
    positionOf(item)
      .map((part, i) => (i ? part : String(part).padStart(15, '0')))
      .join(' ');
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

export async function liveRecord({ workflows }: Services, sandboxId: string): Promise<SandboxRecord> {
  const { record } = await workflows.describe(sandboxId);
  if (!record || hasEnded(record.status.state) || record.status.state === 'starting') {
    throw sandboxNotFound(sandboxId, record?.status.reason);
  }
  return record;
}
