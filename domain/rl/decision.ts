/** What a caller or a policy says at one step. */
import { z } from 'zod';
import { longList } from '../long-lists.js';
import { weightsVersionSchema } from './model.js';
import { commandSchema, secondsSchema } from './task.js';

export const numberList = (what: string, isValid: (item: unknown) => boolean, items: object) =>
  longList<number>(isValid, `must be a list of ${what}`).meta({ type: 'array', items });

const isTokenId = (id: unknown): boolean => Number.isSafeInteger(id) && (id as number) >= 0;
export const tokenIdsSchema = numberList('whole numbers from 0', isTokenId, { type: 'integer', minimum: 0 });
const fields = z.record(z.string(), z.unknown());

/** What a model said besides its command. It goes into the trajectory, and changes nothing else. */
export const remarksSchema = z.strictObject({
  message: z.string().optional(),
  reasoning: z.string().optional(),
  promptTokenIds: tokenIdsSchema.optional(),
  completionTokenIds: tokenIdsSchema.optional(),
  logprobs: numberList('numbers', Number.isFinite, { type: 'number' }).optional(),
  finishReason: z.string().max(200).optional(),
  /** Those that the model was offered. By default, the same as in the step before. */
  tools: z.array(fields).readonly().optional(),
  /** Such as the temperature. */
  sampling: fields.readonly().optional(),
  weightsVersion: weightsVersionSchema.optional(),
  /** The mean over the completion's tokens, in nats. */
  entropy: z.number().min(0).optional(),
  /** The user's own. */
  extra: fields
    .refine((given) => !('coppice' in given), 'may not have the key coppice, under which trajectories add to it')
    .readonly()
    .optional(),
});

function requireAligned(
  { completionTokenIds: ids, logprobs }: z.output<typeof remarksSchema>,
  context: z.RefinementCtx,
): void {
  if (!Array.isArray(ids) || !Array.isArray(logprobs) || ids.length === logprobs.length) return;
  const message = `has ${logprobs.length} value(s), but completionTokenIds has ${ids.length}; give one for each token`;
  context.addIssue({ code: 'custom', path: ['logprobs'], message });
}

/** What a policy of the user's own returns. With no command, the agent is done. */
export const decisionSchema = remarksSchema.extend({ command: commandSchema.optional() }).superRefine(requireAligned);
export type Decision = z.infer<typeof decisionSchema>;

export const stepRequestSchema = decisionSchema.safeExtend({
  /** The number of steps before this one. */
  index: z.int().min(0),
  generation: z.int().min(0).default(0),
  timeoutSeconds: secondsSchema.optional(),
});
