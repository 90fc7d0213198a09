import type { FastifyReply } from 'fastify';
import { z } from 'zod';

/** Under the minute after which many proxies give up. */
export const waitSecondsSchema = z.coerce.number().min(0).max(55).default(0);

export function mayWaitFor(seconds: number, reply: FastifyReply): () => boolean {
  const deadline = Date.now() + 1000 * seconds;
  return () => Date.now() < deadline && !reply.raw.destroyed;
}
