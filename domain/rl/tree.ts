/** What callers send to a tree rollout and get from it. */
import { z } from 'zod';
import { CoppiceError } from '../errors.js';
import { idSchema } from '../fleet/machine.js';
import { rlLimits } from './limits.js';
import { usersActivityFields } from './policy.js';
import type { RolloutPlan } from './rollout.js';

const leaves = z.int().min(1).max(rlLimits.groupSize);

export const treeSchema = z.strictObject({
  branchAt: z
    .union(
      [z.enum(['random', 'entropy']), z.strictObject(usersActivityFields('chooseBranches'))],
      'must be random, entropy or {taskQueue}',
    )
    .default('random'),
  /** Leaves that start at the set-up. */
  roots: leaves.default(1),
  /** The rest start in so many rounds, each when the last has ended. */
  rounds: leaves.default(3),
  /** Leaves that start at each chosen point. */
  fanOut: leaves.default(1),
  seed: z.int().optional(),
});
export type Tree = z.infer<typeof treeSchema>;

export const branchPointSchema = z.object({ episode: idSchema, step: z.int() });

export const nodeSchema = branchPointSchema.extend({
  /** How many leaves share the steps up to here. */
  leaves: z.int(),
  /** Of those that have a reward. */
  meanReward: z.number().nullable(),
});
export type TreeNode = z.infer<typeof nodeSchema>;

export function requireSoundTree({
  tree,
  groupSize,
  episode,
}: Pick<RolloutPlan, 'tree' | 'groupSize' | 'episode'>): void {
  if (!tree) return;
  if (tree.roots >= groupSize) {
    const cause = `groupSize (${groupSize}) is the number of leaves, and must be above tree.roots (${tree.roots})`;
    throw new CoppiceError('BadRequest', cause);
  }
  if ((episode.checkpointEvery ?? episode.checkpointSeconds) === 0) {
    throw new CoppiceError('BadRequest', 'A tree branches at checkpoints, so episode.checkpointEvery must be above 0');
  }
}
