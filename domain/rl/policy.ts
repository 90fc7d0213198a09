/** Who chooses an episode's steps. */
import { z } from 'zod';
import { sealedSchema } from '../templates/template.js';
import { chatFields, patienceSecondsSchema } from './model.js';
import { secondsSchema } from './task.js';

/** `apiKey` is plain in a request, and sealed from then on. */
function policyWith<Key extends z.ZodType>(apiKey: Key) {
  return z.discriminatedUnion('type', [
    z.strictObject({ type: z.literal('oracle') }),
    z.strictObject({ type: z.literal('noop') }),
    z.strictObject({ type: z.literal('chat'), ...chatFields, apiKey: apiKey.optional() }),
    z.strictObject({
      type: z.literal('activity'),
      // A workflow that names one of these fails its task for ever.
      taskQueue: z
        .string()
        .min(1)
        .max(200)
        .regex(/^(?!\/_sys\/|temporal-sys-)/, "may not be one of Temporal's own queues"),
      activity: z.string().min(1).max(200).default('act'),
      /** For one call. A worker that dies is noticed only after this long. */
      timeoutSeconds: secondsSchema.default(300),
      patienceSeconds: patienceSecondsSchema,
    }),
  ]);
}

export const policyRequestSchema = policyWith(
  z.string().regex(/^[\x21-\x7e]{1,8192}$/, 'must be printable, with no spaces'),
);

export const policySchema = policyWith(sealedSchema);
export type Policy = z.infer<typeof policySchema>;
export type ChatPolicy = Extract<Policy, { type: 'chat' }>;
