/** With COPPICE_CHAT_ON_HOSTS, the sandbox's host takes the turns of the policy `chat` up to the next checkpoint (activities/rl/turns.ts). */
import { CancellationScope, condition, patched } from '@temporalio/workflow';
import { ignore } from '../../domain/async.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { TurnsDone } from '../../domain/rl/messages.js';
import type { ChatPolicy } from '../../domain/rl/policy.js';
import { newId } from '../shared/ids.js';
import { checkpointIfDue } from './checkpoints.js';
import type { Episode } from './episode.js';
import { noteEnding, noteStep } from './steps.js';

/** So that the episode's view is never further behind. */
const longestMs = 600_000;

/** After a fall the workflow must know each step as it is taken, to tell which one brings the guest down. */
export const mayTakeTurnsOnHost = ({ ledger }: Episode): boolean =>
  ledger.state.plan.chatsOnHost === true && ledger.falls === 0 && patched('chat-on-host');

/** Needs a turn. */
export async function takeTurnsOnHost(episode: Episode, policy: ChatPolicy): Promise<Partial<TurnsDone>> {
  const { ledger, entity } = episode;
  await checkpointIfDue(episode);
  const sandbox = episode.requireSandbox();
  await sandbox.wake();
  if (ledger.view.state === 'paused') ledger.apply('wake');
  const isOutdated = (): boolean => ledger.state.isHeld === true || ledger.state.policy !== policy;
  if (isOutdated()) return {};

  const { record, budgetMs, maxSteps, state } = ledger;
  const { stepTimeoutSeconds, outputBytes, checkpointEvery = 0, checkpointSeconds } = state.options;
  const checkpointAt =
    checkpointSeconds > 0 ? (state.checkpoints.at(-1)?.snapshot.takenAt ?? 0) + 1000 * checkpointSeconds : Infinity;
  const stop = {
    storedBytes: rlLimits.trajectoryBytes - state.storedBytes,
    afterMs: Math.min(longestMs, checkpointAt - Date.now()),
  };
  const timeoutMs = 1000 * stepTimeoutSeconds;
  const asked = {
    tryId: newId(),
    policy,
    record,
    budgetMs,
    timeoutMs,
    outputBytes,
    checkpointEvery,
    startedAt: Date.now(),
  };

  const shouldStop = (): boolean => isOutdated() || entity.hasWaiters;
  const watch = new CancellationScope();
  watch
    .run(async () => {
      await condition(shouldStop);
      await sandbox.call('Hold', 'agent', 0, (host) => host.stopTurns(asked.tryId));
    })
    .catch(ignore);
  episode.mayHaveUncountedSteps = true;
  const done = await sandbox
    // A restarted worker has not heard of the stop. The host keeps the agent's time, and notices a guest that hangs.
    .call(`Turns from ${record.view.nextIndex}`, 'agent', 1000 * rlLimits.seconds, (host, call) =>
      host.takeTurns({ ...call, ...asked, stop: { ...stop, index: shouldStop() ? 0 : maxSteps } }),
    )
    .finally(() => watch.cancel());
  episode.mayHaveUncountedSteps = false;
  if (done.steps > 0) noteStep(episode, sandbox.sandboxId, done, done.steps);
  if (ledger.limit) noteEnding(episode, ledger.limit, done.snapshot);
  return done;
}
