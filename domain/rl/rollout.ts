/** What callers send to a rollout and get from it. */
import { z } from 'zod';
import { idSchema } from '../fleet/machine.js';
import {
  episodeOptionsSchema,
  idOrLightTaskSchema,
  keepSchema,
  outcomeSchema,
  subtaskGradeSchema,
  timingsSchema,
} from './episode.js';
import { rlLimits } from './limits.js';
import { weightsVersionSchema } from './model.js';
import { policyRequestSchema, policySchema } from './policy.js';
import { taskIdSchema, textSchema } from './task.js';
import { branchPointSchema, nodeSchema, treeSchema } from './tree.js';

export const rolloutRequestSchema = z.strictObject({
  name: textSchema(200).optional(),
  tasks: z.array(idOrLightTaskSchema).min(1).max(rlLimits.tasksPerRollout),
  policy: policyRequestSchema,
  groupSize: z.int().min(1).max(rlLimits.groupSize).default(1),
  /** Set-ups and episodes at once. */
  concurrency: z.int().min(1).max(rlLimits.concurrency).default(4),
  /** Tasks whose deferred builds run at once. They take none of `concurrency`. */
  buildConcurrency: z.int().min(1).max(rlLimits.buildConcurrency).default(4),
  /** Of each set-up and episode, while it ends in an infrastructure error. */
  attempts: z.int().min(1).max(rlLimits.attempts).default(3),
  episode: episodeOptionsSchema.prefault({}),
  /** Makes each group a tree, with `groupSize` leaves. */
  tree: treeSchema.optional(),
});
export type RolloutRequest = z.input<typeof rolloutRequestSchema>;

/** The same, as the input of a workflow. */
export const rolloutPlanSchema = rolloutRequestSchema.extend({
  tasks: z.array(taskIdSchema).min(1).max(rlLimits.tasksPerRollout),
  policy: policySchema,
  team: z.string().optional(),
  /** Of a retry: the rollout that it follows, and how many episodes each task gets if not `groupSize`. */
  retryOf: idSchema.optional(),
  groupSizes: z.array(z.int().min(1).max(rlLimits.groupSize)).max(rlLimits.tasksPerRollout).optional(),
});
export type RolloutPlan = z.infer<typeof rolloutPlanSchema>;

export const resumeRequestSchema = z.object({
  /** Of the weights that the model's server has from now on. */
  weightsVersion: weightsVersionSchema.optional(),
});

export const progressSchema = z.object({
  /** These three count episodes. */
  total: z.int(),
  finished: z.int(),
  running: z.int(),
  /** Episodes that have ended, and count as finished once the rest of their group has. */
  awaitingGroup: z.int().optional(),
  settingUp: z.int(),
  groupsFinished: z.int(),
  retries: z.int(),
  /** An older record lacks the newer counters. */
  outcomes: z.record(outcomeSchema, z.int().default(0)),
  /** Of the episodes that have a reward. */
  meanReward: z.number().nullable(),
  /** Tasks whose builds run or wait for their turn. */
  building: z.int().default(0),
});

export const rolloutStateSchema = z.enum(['running', 'paused', 'cancelling', 'completed', 'cancelled', 'failed']);
export type RolloutState = z.infer<typeof rolloutStateSchema>;

export const rolloutViewSchema = z.object({
  rolloutId: idSchema,
  team: z.string().optional().describe('Absent for the default team'),
  name: z.string().nullable(),
  state: rolloutStateSchema,
  /** Its type, and its model or queue. */
  policy: z.string(),
  weightsVersion: z.string().optional(),
  /** The first that any of its episodes gave, such as that the model's server gives no token ids. */
  warning: z.string().optional(),
  taskCount: z.int(),
  groupSize: z.int(),
  concurrency: z.int(),
  keep: keepSchema.optional(),
  retryOf: idSchema.optional(),
  /** When a regrading last changed its results. */
  regradedAt: z.iso.datetime().optional(),
  progress: progressSchema,
  /** Why it failed. */
  error: z.string().optional(),
  createdAt: z.iso.datetime(),
  endedAt: z.iso.datetime().nullable(),
});
export type RolloutView = z.infer<typeof rolloutViewSchema>;

export const resultSchema = z.object({
  task: z.string(),
  /** The task's place in the rollout, and the episode's in its group. */
  group: z.int(),
  member: z.int(),
  episode: idSchema,
  outcome: outcomeSchema,
  reward: z.number().nullable(),
  rewards: z.record(z.string(), z.number()).nullable(),
  error: z.string().nullable(),
  /** Why the reward may not mean what it says. */
  warning: z.string().nullable().default(null),
  subtasks: z.array(subtaskGradeSchema).optional(),
  /** Before each regrading, oldest first. */
  earlierRewards: z.array(z.number().nullable()).optional(),
  correctedTaskId: taskIdSchema.optional(),
  /** When its checkpoints expire. Absent if they were not kept. */
  keptUntil: z.iso.datetime().optional(),
  /** A path of the API. Null, like the sandbox, if the episode never began. */
  trajectory: z.string().nullable(),
  sandboxId: idSchema.nullable(),
  steps: z.int(),
  attempts: z.int(),
  timings: timingsSchema,
  /** Of a tree's leaf: where it left each of its ancestors, oldest first. */
  lineage: z.array(branchPointSchema).optional(),
  /** And each place on its way at which leaves part, earliest first. */
  nodes: z.array(nodeSchema).optional(),
});
export type Result = z.infer<typeof resultSchema>;

export const resultsPageSchema = z.object({
  /** By group, in the order in which they finished. Only a cancellation leaves a group short. */
  results: z.array(resultSchema),
  /** One for each group of this page whose results cannot be read. */
  errors: z.array(z.string()).optional(),
  /** The `cursor` to ask with next. */
  cursor: z.int(),
  /** No more will come. */
  done: z.boolean(),
});
export type ResultsPage = z.infer<typeof resultsPageSchema>;
