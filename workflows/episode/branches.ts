/** A branch is a new episode that starts from one of this one's checkpoints, and shares the steps before it. */
import { CancellationScope, startChild, workflowInfo } from '@temporalio/workflow';
import { CoppiceError } from '../../domain/errors.js';
import { checkpointAt } from '../../domain/rl/keeping.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { EpisodeCheckpoint, EpisodeInput, EpisodeState, EpisodeUpdates } from '../../domain/rl/messages.js';
import { childIdsOf } from '../../domain/sandbox/sandbox.js';
import { ownerMemo } from '../../domain/teams/names.js';
import { episodeWorkflowId } from '../../domain/temporal/names.js';
import { ignoreIfAlreadyStarted, outlivesParent } from '../shared/children.js';
import { newId } from '../shared/ids.js';
import { requireId, wholeNumber } from '../shared/requests.js';
import { takeCheckpoint } from './checkpoints.js';
import type { Episode } from './episode.js';
import { nowInIso, stateAt } from './ledger.js';

/** Each one's input can be 430 KiB, and one workflow task may carry 4 MiB. */
const branchesPerTask = 8;

/** Needs a turn. The ids are made from `key`, so a repeat starts no more branches. */
export async function startBranches(episode: Episode, request: EpisodeUpdates['branch']['request']): Promise<string[]> {
  const { ledger } = episode;
  const { nextIndex } = ledger.view;
  const count = wholeNumber('count', request.count ?? 1, 1, rlLimits.branchCount);
  const step = wholeNumber('step', request.step ?? nextIndex, 0, nextIndex);
  const key = request.key ?? newId();
  requireId('key', key);

  const isOfPresent = step === nextIndex && request.fromCheckpoint !== true;
  const from = isOfPresent ? await takeCheckpoint(episode, 'checkpoint') : checkpointAt(ledger.state.checkpoints, step);
  return await startBranchesAt(() => ledger.state, from, { count, key });
}

export async function startBranchesAt(
  parentState: () => EpisodeState,
  from: EpisodeCheckpoint,
  { count, key }: { count: number; key: string },
): Promise<string[]> {
  const ids = childIdsOf(key, count);
  for (let first = 0; first < count; first += branchesPerTask) {
    const batch = ids.slice(first, first + branchesPerTask);
    await CancellationScope.nonCancellable(() => Promise.all(batch.map((id) => startBranch(parentState(), from, id))));
  }
  return ids;
}

async function startBranch(parentState: EpisodeState, from: EpisodeCheckpoint, episodeId: string): Promise<void> {
  const state = stateAt(parentState, from, { episodeId, generation: 0 });
  if (state.segments.length > rlLimits.depth) {
    throw new CoppiceError('BadRequest', `A tree may be at most ${rlLimits.depth} deep`);
  }
  const parent = { episodeId: parentState.view.episodeId, step: from.step };
  // The branches of a rollout's episode are their caller's to drive, but nobody can drive an agent that is in the guest.
  const policy = state.view.rolloutId === null || state.policy?.type === 'agent' ? state.policy : undefined;
  const ending = policy && from.ending;
  const view = {
    ...state.view,
    policy: policy && state.view.policy,
    parent,
    rolloutId: null,
    grade: null,
    createdAt: nowInIso(),
    timings: { ...state.view.timings, gradeMs: 0 },
  };
  await startChild<(input: EpisodeInput) => Promise<void>>('episode', {
    ...outlivesParent,
    workflowId: episodeWorkflowId(episodeId),
    args: [{ reset: { task: view.taskId }, state: { ...state, view, policy, ending, isHeld: false, falls: 0 } }],
    memo: ownerMemo(view.team),
    staticSummary: `Branch of ${parent.episodeId} at step ${parent.step}`,
    workflowTaskTimeout: workflowInfo().taskTimeoutMs,
    workflowIdReusePolicy: 'REJECT_DUPLICATE',
  }).catch(ignoreIfAlreadyStarted);
}
