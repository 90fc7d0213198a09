/** The options of the policies that ask a model. */
import { z } from 'zod';
import { jsonBytes } from '../json.js';
import { secondsSchema, textSchema } from './task.js';

/** A policy is in the input of each episode, and one workflow task starts many of those. */
const maxPromptBytes = 64 << 10;
export const fitsAsJson = z.refine(
  (given) => jsonBytes(given) <= maxPromptBytes,
  `may have at most ${maxPromptBytes} bytes as JSON`,
);
const ownParameters = ['messages', 'model', 'tools', 'stream', 'n'];

/** How long a policy may keep failing before its episode does. */
export const patienceSecondsSchema = secondsSchema.default(900);
export const weightsVersionSchema = z.union([textSchema(200).min(1), z.int().transform(String)]);

/** Of `chat` and `agent` alike. */
export const modelFields = {
  /** Up to `/chat/completions`. */
  baseUrl: z
    .url({ protocol: /^https?$/, error: 'must be an http or https URL' })
    .max(2000)
    .regex(/^\w+:\/\/[^/@?#]+(\/[^?#]*)?$/, 'may hold no password or query; give a key as apiKey'),
  model: z.string().min(1).max(400),
  /** Added to each request. Null takes out one of Coppice's own. */
  parameters: z
    .record(z.string(), z.unknown())
    .refine((given) => !ownParameters.some((name) => name in given), `may not set ${ownParameters.join(', ')}`)
    .check(fitsAsJson)
    .default({}),
  /** For one request, which is then sent again. */
  timeoutSeconds: secondsSchema.optional(),
  patienceSeconds: patienceSecondsSchema,
  /** Recorded with each turn, unless the server names its own. */
  weightsVersion: weightsVersionSchema.optional(),
  /** A turn without token ids and logprobs then fails its episode, where it would give a warning. */
  requireTokens: z.boolean().optional(),
};
export type Model = z.infer<z.ZodObject<typeof modelFields>>;

export const chatFields = {
  ...modelFields,
  /** How the model gives a command. By default, `tool`. */
  commands: z.enum(['tool', 'fenced']).optional(),
  systemPrompt: textSchema(maxPromptBytes).check(fitsAsJson).optional(),
};
