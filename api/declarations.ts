/** What a route declares itself with. Its `schema` checks requests, types its handler, and makes the OpenAPI document. */
import type {
  FastifyBaseLogger,
  FastifyInstance,
  RawReplyDefaultExpression,
  RawRequestDefaultExpression,
  RawServerDefault,
} from 'fastify';
import type { ZodTypeProvider } from 'fastify-type-provider-zod';
import { z } from 'zod';

declare module 'fastify' {
  interface FastifySchema {
    /** The handler reads the `Idempotency-Key` header. */
    takesKey?: boolean;
    /** The body is a tar archive, which the handler reads as a stream. */
    takesArchive?: boolean;
  }
}

export type Api = FastifyInstance<
  RawServerDefault,
  RawRequestDefaultExpression,
  RawReplyDefaultExpression,
  FastifyBaseLogger,
  ZodTypeProvider
>;

/** Takes any text. The handler says when there is no such thing. */
export const idParams = z.object({ id: z.string() });

export const noContent = z.undefined();

/** An answer that E2B's own specification describes. */
export const asInE2b = z.unknown();
