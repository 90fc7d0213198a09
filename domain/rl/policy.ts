/** Who chooses an episode's steps. */
import { z } from 'zod';
import type { Keys } from '../keys.js';
import { egressSchema } from '../sandbox/network.js';
import { sealedSchema } from '../templates/template.js';
import { rlLimits } from './limits.js';
import { chatFields, fitsAsJson, modelFields, patienceSecondsSchema } from './model.js';
import { secondsSchema, textSchema } from './task.js';

const scriptSchema = textSchema(rlLimits.agentCommandBytes).regex(/\S/, 'may not be empty').check(fitsAsJson);

/** An activity on a Temporal worker of the user's. */
export const usersActivityFields = (defaultName: string) => ({
  // A workflow that names one of these fails its task for ever.
  taskQueue: z
    .string()
    .min(1)
    .max(200)
    .regex(/^(?!\/_sys\/|temporal-sys-)/, "may not be one of Temporal's own queues"),
  activity: z.string().min(1).max(200).default(defaultName),
  /** For one call. A worker that dies is noticed only after this long. */
  timeoutSeconds: secondsSchema.default(300),
  patienceSeconds: patienceSecondsSchema,
});
export type UsersActivity = z.infer<z.ZodObject<ReturnType<typeof usersActivityFields>>>;

/** `apiKey` and `env` are plain in a request, and sealed from then on. */
function policyWith<Key extends z.ZodType, Variables extends z.ZodType>(apiKey: Key, env: Variables) {
  return z.discriminatedUnion('type', [
    z.strictObject({ type: z.literal('oracle') }),
    z.strictObject({ type: z.literal('noop') }),
    z.strictObject({ type: z.literal('chat'), ...chatFields, apiKey: apiKey.optional() }),
    z.strictObject({ type: z.literal('activity'), ...usersActivityFields('act') }),
    z.strictObject({
      type: z.literal('agent'),
      ...modelFields,
      apiKey: apiKey.optional(),
      command: scriptSchema,
      /** Runs as root after the task's set-up, once for the whole group. */
      install: scriptSchema.optional(),
      /** By default, that of the task's set-up. */
      installNetwork: egressSchema.strict().optional(),
      installTimeoutSeconds: secondsSchema.default(3600),
      env: env.optional(),
      /** The longest that the agent may go without calling the model. */
      silenceSeconds: secondsSchema.default(3600),
    }),
  ]);
}

export const policyRequestSchema = policyWith(
  z.string().regex(/^[\x21-\x7e]{1,8192}$/, 'must be printable, with no spaces'),
  z
    .record(
      z.string().regex(/^[^=\0]+$/, 'a name may not be empty, or hold = or NUL'),
      textSchema(rlLimits.agentCommandBytes),
    )
    .check(fitsAsJson),
);
export type PolicyRequest = z.input<typeof policyRequestSchema>;

export const policySchema = policyWith(sealedSchema, sealedSchema);
export type Policy = z.infer<typeof policySchema>;
export type ChatPolicy = Extract<Policy, { type: 'chat' }>;
export type AgentPolicy = Extract<Policy, { type: 'agent' }>;

/** Otherwise histories would have its secrets in plain text. */
export function sealedPolicy(policy: z.output<typeof policyRequestSchema>, keys: Keys): Policy {
  if (policy.type !== 'chat' && policy.type !== 'agent') return policy;
  const apiKey = policy.apiKey === undefined ? undefined : keys.seal({ apiKey: policy.apiKey });
  if (policy.type === 'chat') return { ...policy, apiKey };
  return { ...policy, apiKey, env: policy.env && keys.seal(policy.env) };
}
