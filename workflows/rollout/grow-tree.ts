import { isCancellation, scheduleActivity } from '@temporalio/workflow';
import { CoppiceError, problemOf } from '../../domain/errors.js';
import type { GrowInput } from '../../domain/rl/messages.js';
import type { UsersActivity } from '../../domain/rl/policy.js';
import { optionsOfUsersActivity, rlControl } from '../shared/activity-options.js';
import { toFailure } from '../shared/failures.js';
import { reportOfFailure, reportToRollout } from '../shared/signals.js';

/** Chooses where the next round of a tree's leaves start, and tells its rollout. */
export async function growTree(input: GrowInput): Promise<void> {
  const { rolloutId, tree } = input;
  try {
    const chosen = typeof tree.branchAt === 'object' ? await askUsersWorker(tree.branchAt, input) : undefined;
    await reportToRollout(rolloutId, { starts: await rlControl.chooseStarts(input, chosen) });
  } catch (error) {
    await reportToRollout(rolloutId, reportOfFailure(error));
    throw toFailure(error);
  }
}

async function askUsersWorker(theirs: UsersActivity, input: GrowInput): Promise<unknown> {
  const question = await rlControl.describeTree(input);
  if (question.candidates.length === 0) return undefined;
  try {
    return await scheduleActivity(theirs.activity, [question], optionsOfUsersActivity(theirs));
  } catch (error) {
    if (isCancellation(error)) throw error;
    const cause = `The activity ${theirs.activity} on ${theirs.taskQueue} failed: ${problemOf(error).message}`;
    throw new CoppiceError('PolicyFailed', cause);
  }
}
