/** How a caller follows a rollout's finished groups. */
import type { FastifyReply } from 'fastify';
import { z } from 'zod';

export const resultsQuerySchema = z.object({
  cursor: z.coerce.number().int().min(0).default(0),
  wait: z.coerce.number().min(0).max(55).default(0),
});

/** Holds for so many seconds from now, unless the caller leaves. */
export function patienceOf(seconds: number, reply: Pick<FastifyReply, 'raw'>): () => boolean {
  const deadline = Date.now() + 1000 * seconds;
  return () => Date.now() < deadline && !reply.raw.destroyed;
}
