/**
 * The life of one episode: one attempt at a task. Its states are in domain/rl/episode-states.ts, and its messages in
 * domain/rl/messages.ts.
 *
 * Its steps come from a caller, as updates (updates.ts), or from a policy (policy.ts). Either way they take turns
 * on a sandbox that the episode owns. If that is lost, the episode goes back to a checkpoint (recovery.ts).
 */
import {
  allHandlersFinished,
  CancellationScope,
  condition,
  defineQuery,
  makeContinueAsNewFunc,
  setHandler,
  workflowInfo,
} from '@temporalio/workflow';
import { deferred } from '../../domain/async.js';
import type { EpisodeView, Reset } from '../../domain/rl/episode.js';
import type { EpisodeInput, EpisodeState } from '../../domain/rl/messages.js';
import { withWeights } from '../../domain/rl/policy-facts.js';
import { rlControl } from '../shared/activity-options.js';
import { reasonOf, toFailure } from '../shared/failures.js';
import { idInWorkflowId } from '../shared/ids.js';
import { isRunTooLong } from '../shared/runs.js';
import {
  holdSignal,
  reportOfFailure,
  reportToRollout,
  sandboxResumedSignal,
  weightsSignal,
} from '../shared/signals.js';
import { EpisodeChores } from './chores.js';
import { Episode } from './episode.js';
import { firstState } from './ledger.js';
import { followPolicy } from './policy.js';
import { handleUpdates } from './updates.js';

/** Its id must be `episode-` and then letters and digits. A plain Temporal client may give just the `Reset`. */
export async function episode(given: EpisodeInput | Reset | null): Promise<EpisodeView> {
  const input = given && typeof given === 'object' && 'reset' in given ? given : { reset: given as Reset };
  let self: Episode | undefined;

  // Messages can come before there is an episode to take them.
  const opened = deferred<Episode>();
  const started = deferred<Episode>();
  handleUpdates(opened.promise, started.promise);
  // For workflows/inspection.
  setHandler(defineQuery<EpisodeState | undefined>('state'), () => self?.state);
  // Whether its rollout is paused.
  let isHeld = input.state?.isHeld;
  setHandler(holdSignal, (shouldWait) => {
    isHeld = shouldWait;
    self?.ledger.change({ isHeld });
  });
  let weightsVersion: string | undefined;
  setHandler(weightsSignal, (version) => {
    weightsVersion = version;
    const policy = self?.ledger.state.policy;
    self?.ledger.change({ policy: policy && withWeights(policy, version) });
  });

  let failure: unknown;
  try {
    // It opens: a new episode looks its task up, and a branch or a later run is given its state.
    const episodeId = idInWorkflowId('episode');
    const state = input.state ?? firstState(episodeId, input, await rlControl.openEpisode(input));
    const policy = state.policy ?? input.rollout?.policy;
    self = new Episode({ ...state, isHeld, policy: policy && withWeights(policy, weightsVersion) });
    setHandler(sandboxResumedSignal, () => self?.noteResume());
    opened.resolve(self);

    // It starts, and sets the task up first if it has no checkpoint.
    if (!self.sandbox) await self.ensureSandbox();
    started.resolve(self);

    await live(self, input);
  } catch (error) {
    failure = error;
    opened.reject(toFailure(error));
    started.reject(toFailure(error));
  }

  // Its history has grown long, so it hands all that it knows to a new run.
  if (self && failure === undefined && !self.entity.isEnding) {
    const { view, state } = self.ledger;
    const continueAsNew = makeContinueAsNewFunc<typeof episode>({ memo: workflowInfo().memo });
    await continueAsNew({ ...input, reset: { task: view.taskId }, state });
  }

  const wasCancelled = CancellationScope.current().consideredCancelled;
  return CancellationScope.nonCancellable(() => finish(self, input, failure, wasCancelled));
}

/** Returns when the episode has ended, or at a moment when nothing is under way and this run has grown too long. */
async function live(self: Episode, { rollout }: EpisodeInput): Promise<void> {
  const { entity } = self;
  const isTooLong = (): boolean => isRunTooLong('episode');
  let isPolicyRunning = self.ledger.state.policy !== undefined;
  const isQuiet = (): boolean =>
    !entity.isBusy && !self.mayHaveResumed && !entity.isEnding && !isPolicyRunning && allHandlersFinished();
  const chores = entity.doChores(new EpisodeChores(self), () => self.hasEnded || (isTooLong() && isQuiet()));
  if (!isPolicyRunning) return chores;

  const policyScope = new CancellationScope();
  const policy = policyScope
    .run(() => followPolicy(self, rollout?.leaf !== undefined, isTooLong))
    .finally(() => {
      isPolicyRunning = false;
    });
  await Promise.all([
    chores.finally(() => policyScope.cancel()),
    policy.catch((error: unknown) => {
      if (!entity.isEnding) throw error;
    }),
  ]);
}

/** Ends the episode if nothing has yet, and tells its rollout. Only a closed episode completes its workflow. */
async function finish(
  self: Episode | undefined,
  { rollout }: EpisodeInput,
  failure: unknown,
  wasCancelled: boolean,
): Promise<EpisodeView> {
  if (wasCancelled) await self?.end('close', 'It was cancelled');
  else await self?.end('fail', reasonOf(failure));
  const view = self?.ledger.view;
  const cause = failure ?? new Error(view?.reason ?? '');
  if (rollout) await reportToRollout(rollout.rolloutId, view && endedWithGrade(view) ? {} : reportOfFailure(cause));
  await condition(allHandlersFinished);
  if (view?.state !== 'closed') throw toFailure(cause);
  return view;
}

/** Every other ending, a caller's close included, gives a reason. */
const endedWithGrade = ({ state, reason }: EpisodeView): boolean => state === 'closed' && reason === null;
