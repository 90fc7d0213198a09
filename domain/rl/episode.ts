/** What callers send to an episode and get from it. */
import { z } from 'zod';
import { durabilitySchema, idSchema } from '../fleet/machine.js';
import { rlLimits } from './limits.js';
import { policyRequestSchema, policySchema } from './policy.js';
import { lightTaskSchema, secondsSchema, taskIdSchema } from './task.js';

export const outcomeSchema = z.enum([
  'completed',
  'truncated',
  'agent_timeout',
  'agent_error',
  'verifier_error',
  'infrastructure_error',
]);
export type Outcome = z.infer<typeof outcomeSchema>;

/** An episode has failed unless it ends with a reward of 1 or more. */
export const keepSchema = z.enum(['none', 'failed', 'all']);

export const episodeOptionsSchema = z.strictObject({
  maxSteps: z.int().min(1).max(rlLimits.steps).optional(),
  stepTimeoutSeconds: secondsSchema.default(600),
  outputBytes: z.int().min(256).max(rlLimits.outputBytes).default(16_384),
  /** 0 means never, here and below. */
  idleSeconds: z.number().min(0).max(rlLimits.seconds).default(15),
  checkpointSeconds: z.number().min(0).max(rlLimits.seconds).default(60),
  /** Its default depends on `checkpointSeconds`. It is filled in when an episode opens, so older workers never see it. */
  checkpointEvery: z
    .int()
    .min(0)
    .max(rlLimits.steps)
    .optional()
    .describe('A checkpoint after every so many steps; 0 means never. By default 1, or 0 if checkpointSeconds is 0'),
  lifetimeSeconds: secondsSchema.default(7 * 86400),
  /** Closes an episode that has had no call for so long, and whose sandbox has not been used either. */
  abandonSeconds: z.number().min(0).max(rlLimits.seconds).optional(),
  /** For an agent that breaks its verifier or its guest. By default, 0. */
  agentErrorReward: z.number().optional(),
  /** These two have no defaults here, so that older workers never see them. */
  keep: keepSchema.optional().describe('Whose checkpoints outlive the episode. By default, none'),
  keepSeconds: secondsSchema.optional().describe('For how long after its end. By default, 7 days'),
});
export type EpisodeOptions = z.infer<typeof episodeOptionsSchema>;

export const idOrLightTaskSchema = z.union(
  [taskIdSchema, lightTaskSchema],
  'must be the id of a task, or {id, template, instruction, setup, verify}',
);

/** With a policy, the episode takes its own steps, and then grades and closes itself. */
export const resetSchema = episodeOptionsSchema.extend({
  task: idOrLightTaskSchema,
  policy: policyRequestSchema.optional(),
});
export type Reset = z.input<typeof resetSchema>;

/** The same, as the input of a workflow. */
export const sealedResetSchema = resetSchema.extend({ policy: policySchema.optional() });

export const observationSchema = z.object({
  /** Standard output and error, as they were written. */
  output: z.string(),
  exitCode: z.int(),
  timedOut: z.boolean(),
  /** Bytes that were cut from the middle of the output. */
  omittedBytes: z.int(),
  durationMs: z.number(),
});
export type Observation = z.infer<typeof observationSchema>;

export const stepResultSchema = observationSchema.extend({
  index: z.int(),
  generation: z.int(),
  command: z.string().nullable(),
});
export type StepResult = z.infer<typeof stepResultSchema>;

/** Where it is given, a call under another generation is refused. */
const generation = z.int().min(0).optional();

export const checkpointRequestSchema = z.strictObject({ generation, wait: durabilitySchema.default('held') });
export const gradeRequestSchema = z.strictObject({
  generation,
  /** Grades the checkpoint after so many steps. By default, the episode as it is now. */
  step: z.int().min(0).optional(),
});
export const branchRequestSchema = z.strictObject({
  generation,
  count: z.int().min(1).max(rlLimits.branchCount).default(1),
  /** How many steps the branches inherit. By default, all. */
  step: z.int().min(0).optional(),
  /** Takes no new checkpoint even of the present step, so that branches asked for one by one start alike. */
  fromCheckpoint: z.boolean().optional(),
});

export const advanceRequestSchema = z.strictObject({
  generation,
  subtask: z
    .int()
    .min(0)
    .max(rlLimits.subtasks)
    .describe('The one to end, counted from 0. A repeat then ends no other'),
});

export const subtaskGradeSchema = z.object({
  name: z.string(),
  outcome: outcomeSchema,
  reward: z.number().nullable(),
  rewards: z.record(z.string(), z.number()).nullable(),
  warning: z.string().optional(),
});
export type SubtaskGrade = z.infer<typeof subtaskGradeSchema>;

const begunSubtaskSchema = z.object({
  name: z.string(),
  /** How many steps had been taken at its start, and how much of the agent's time. */
  fromStep: z.int(),
  fromAgentMs: z.number(),
  /** Once the next has begun. */
  grade: subtaskGradeSchema.nullable(),
});
export type BegunSubtask = z.infer<typeof begunSubtaskSchema>;

export const gradeSchema = z.object({
  /** How many steps had been taken. */
  step: z.int(),
  outcome: outcomeSchema,
  reward: z.number().nullable(),
  rewards: z.record(z.string(), z.number()).nullable(),
  error: z.string().nullable(),
  /** Why a reward may not mean what it says. */
  warning: z.string().optional(),
  /** The start and the end of what the verifier printed. */
  output: z.string().optional(),
  /** Present if the store has more of that, which a transcript shows. */
  outputId: z.string().optional(),
  /** The episode's task with the corrected tests that gave this grade. */
  correctedTaskId: taskIdSchema.optional(),
  /** Those whose rewards make this one. */
  subtasks: z.array(subtaskGradeSchema).optional(),
});
export type Grade = z.infer<typeof gradeSchema>;

/** It has either the next subtask's `instruction`, or the whole episode's `grade`. */
export const advancedSchema = z.object({
  ended: subtaskGradeSchema.nullable(),
  instruction: z.string().nullable(),
  grade: gradeSchema.nullable(),
});
export type Advanced = z.infer<typeof advancedSchema>;

export const timingsSchema = z.object({
  setupMs: z.number(),
  agentMs: z.number(),
  gradeMs: z.number(),
  totalMs: z.number(),
});
export type Timings = z.infer<typeof timingsSchema>;

export const episodeViewSchema = z.object({
  episodeId: idSchema,
  team: z.string().optional().describe('Absent for the default team'),
  state: z.enum(['starting', 'running', 'paused', 'closed', 'failed']),
  /** The task's name. */
  task: z.string(),
  taskId: taskIdSchema,
  rolloutId: idSchema.nullable(),
  /** The type of the policy that takes its steps, and its model or queue. */
  policy: z.string().optional(),
  /** Such as that the model's server gives no token ids. */
  warning: z.string().optional(),
  sandboxId: idSchema.nullable(),
  /** The episode that it branched from, and how many steps it inherited. */
  parent: z.object({ episodeId: idSchema, step: z.int() }).nullable(),
  rootId: idSchema,
  generation: z.int(),
  nextIndex: z.int(),
  /** The steps at which it can be branched and graded, besides the current one. */
  checkpoints: z.array(z.int()),
  /** Those that have begun. The last is under way. */
  subtasks: z.array(begunSubtaskSchema).optional(),
  /** The newest. */
  grade: gradeSchema.nullable(),
  /** Those that a regrading has replaced, oldest first. */
  earlierGrades: z.array(gradeSchema.extend({ regradeId: idSchema, replacedAt: z.iso.datetime() })).optional(),
  /** When the checkpoints of an episode that has ended expire. Absent if they were not kept. */
  keptUntil: z.iso.datetime().optional(),
  /** Why it ended. */
  reason: z.string().nullable(),
  timings: timingsSchema,
  createdAt: z.iso.datetime(),
  endedAt: z.iso.datetime().nullable(),
});
export type EpisodeView = z.infer<typeof episodeViewSchema>;
