/** What a caller or a policy says at one step. */
import { z } from 'zod';
import { longList } from '../long-lists.js';
import { commandSchema, secondsSchema } from './task.js';

const numbers = (what: string, isValid: (item: unknown) => boolean, items: object) =>
  longList<number>(isValid, `must be a list of ${what}`).meta({ type: 'array', items });

const tokenIds = numbers('whole numbers from 0', (id) => Number.isSafeInteger(id) && (id as number) >= 0, {
  type: 'integer',
  minimum: 0,
});

/** What a model said besides its command. It goes into the trajectory, and changes nothing else. */
export const remarksSchema = z.strictObject({
  message: z.string().optional(),
  reasoning: z.string().optional(),
  promptTokenIds: tokenIds.optional(),
  completionTokenIds: tokenIds.optional(),
  logprobs: numbers('numbers', Number.isFinite, { type: 'number' }).optional(),
});

/** What a policy of the user's own returns. With no command, the agent is done. */
export const decisionSchema = remarksSchema.extend({ command: commandSchema.optional() });
export type Decision = z.infer<typeof decisionSchema>;

export const stepRequestSchema = decisionSchema.extend({
  /** The number of steps before this one. */
  index: z.int().min(0),
  generation: z.int().min(0).default(0),
  timeoutSeconds: secondsSchema.optional(),
});
