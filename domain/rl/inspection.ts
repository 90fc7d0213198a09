/** What callers send and get when they look into an episode's checkpoints, or grade them again. */
import { z } from 'zod';
import { idSchema } from '../fleet/machine.js';
import { gradeRequestSchema, gradeSchema, idOrLightTaskSchema, outcomeSchema } from './episode.js';
import { rlLimits } from './limits.js';
import { commandSchema, pathSchema, textSchema } from './task.js';

const stepSchema = z.int().min(0);
const testPathSchema = textSchema(1024).refine(
  (path) => path.split('/').every((name) => !['', '.', '..'].includes(name)),
  'must be a path within /tests, such as test.sh',
);

/** Each part is applied over the one before. */
export const correctionSchema = z.strictObject({
  /** The verifier of the one that has the episode's task's name takes the place of that task's own. */
  tasks: z.array(idOrLightTaskSchema).min(1).max(rlLimits.tasksPerRollout).optional(),
  command: commandSchema.regex(/\S/, 'may not be empty').optional(),
  /** Text files, by their path in /tests. */
  files: z.record(testPathSchema, z.string()).optional(),
});
export type CorrectionRequest = z.input<typeof correctionSchema>;
export type Correction = z.output<typeof correctionSchema>;

export const correctedGradeRequestSchema = gradeRequestSchema.extend({ tests: correctionSchema.optional() });

export const forkRequestSchema = z.strictObject({
  /** By default, the last. */
  step: stepSchema.optional(),
  timeoutSeconds: z.int().min(1).max(86400).default(300),
});

export const episodeForkSchema = z.object({
  sandboxId: idSchema,
  envdAccessToken: z.string(),
  /** For those of its ports that are private. */
  trafficAccessToken: z.string(),
  step: z.int(),
  /** The agent's. */
  user: z.string(),
  /** A bash of that user that reads this file has the step's folder and variables. */
  rcFile: z.string(),
});
export type EpisodeFork = z.infer<typeof episodeForkSchema>;

export const diffRequestSchema = z.strictObject({
  from: stepSchema.default(0),
  /** By default, the last. */
  to: stepSchema.optional(),
  path: pathSchema.default('/'),
});

const fileStateSchema = z.object({
  type: z.enum(['file', 'folder', 'link', 'other']),
  /** In octal. */
  mode: z.string(),
  owner: z.string(),
  bytes: z.number(),
});
export type FileState = z.infer<typeof fileStateSchema>;

const fileChangeSchema = z.object({
  path: z.string(),
  change: z.enum(['added', 'removed', 'changed']),
  before: fileStateSchema.optional(),
  after: fileStateSchema.optional(),
  /** The hunks of a unified diff, for small text files and for links. */
  patch: z.string().optional(),
});
export type FileChange = z.infer<typeof fileChangeSchema>;

export const diffSchema = z.object({
  from: z.int(),
  to: z.int(),
  files: z.array(fileChangeSchema),
  /** How many more there are. */
  omitted: z.int(),
});
export type Diff = z.infer<typeof diffSchema>;

export const blameRequestSchema = z.strictObject({
  from: stepSchema.default(0),
  to: stepSchema.optional(),
  tests: correctionSchema.optional(),
  concurrency: z.int().min(1).max(rlLimits.gradesAtOnce).default(4),
});

export const blameSchema = z.object({
  grades: z.array(gradeSchema),
  changes: z.array(
    z.object({
      step: z.int(),
      /** The step that was graded before it. Any between the two may be the cause. */
      since: z.int(),
      before: z.number().nullable(),
      after: z.number().nullable(),
    }),
  ),
  /** Checkpoints that the cluster could not grade. */
  failures: z.array(z.object({ step: z.int(), error: z.string() })),
});
export type Blame = z.infer<typeof blameSchema>;

/** An episode must meet each part that is given. */
export const selectionSchema = z.strictObject({
  /** By name. */
  tasks: z.array(z.string()).min(1).max(rlLimits.tasksPerRollout).optional(),
  outcomes: z.array(outcomeSchema).min(1).optional(),
  minReward: z.number().optional(),
  maxReward: z.number().optional(),
  /** Its reward is under 1, or it has ended with none. */
  failed: z.boolean().optional(),
});
export type Selection = z.infer<typeof selectionSchema>;

export const retryRequestSchema = selectionSchema.extend({
  /** Runs all of a group again if any of it is selected. A tree always does. */
  wholeGroups: z.boolean().default(false),
  name: textSchema(200).optional(),
});

export const regradeRequestSchema = selectionSchema.extend({
  tests: correctionSchema.optional(),
  concurrency: z.int().min(1).max(rlLimits.gradesAtOnce).default(4),
});

export const regradeSchema = z.object({
  regraded: z.int(),
  /** Of those, how many have another reward or outcome. */
  changed: z.int(),
  /** Selected, but not kept, or never finished by their policy. */
  skipped: z.int(),
  /** The cluster could not grade them. They keep their grade. */
  failed: z.int(),
  /** Why the first of those failed. */
  error: z.string().optional(),
});
export type Regrade = z.infer<typeof regradeSchema>;
