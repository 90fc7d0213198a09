import { CancellationScope, condition, isCancellation, scheduleActivity } from '@temporalio/workflow';
import { CoppiceError, hasType, problemOf } from '../../domain/errors.js';
import type { Outcome } from '../../domain/rl/episode.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { ModelTurn } from '../../domain/rl/messages.js';
import type { Policy } from '../../domain/rl/rollout.js';
import { control, model } from '../shared/rl-activities.js';
import type { Episode } from './episode.js';

async function askWorker(
  policy: Extract<Policy, { type: 'activity' }>,
  { ledger: journal }: Episode,
): Promise<ModelTurn> {
  const input = await control.describeForPolicy(journal.record);
  const { budgetMs } = journal;
  const startedAt = Date.now();
  const patienceMs = 1000 * (policy.timeoutSeconds + policy.patienceSeconds);
  try {
    const decision = await scheduleActivity(policy.activity, [input], {
      taskQueue: policy.taskQueue,
      startToCloseTimeout: Math.ceil(1000 * policy.timeoutSeconds),
      scheduleToCloseTimeout: Math.ceil(patienceMs),
      retry: { initialInterval: '500 ms', maximumInterval: '30 seconds' },
    });
    const thinkingMs = Date.now() - startedAt;
    return thinkingMs >= budgetMs
      ? { thinkingMs, ending: 'agent_timeout' }
      : { source: { decision: decision ?? {} }, thinkingMs };
  } catch (error) {
    if (isCancellation(error)) throw error;
    throw new CoppiceError(
      'PolicyFailed',
      `The activity ${policy.activity} on ${policy.taskQueue} failed: ${problemOf(error).message}`,
    );
  }
}

/** Thinks outside the episode's turn, so that its sandbox can be paused meanwhile. */
function decide(policy: Policy, episode: Episode): Promise<ModelTurn> | ModelTurn {
  const { record, budgetMs } = episode.ledger;
  if (policy.type === 'chat') return model.askModel(policy, record, budgetMs);
  if (policy.type === 'activity') return askWorker(policy, episode);
  return { source: policy.type === 'oracle' ? { solution: true } : undefined, thinkingMs: 0 };
}

async function takeTurn(policy: Policy, episode: Episode): Promise<void> {
  const { ledger: journal } = episode;
  const { generation } = journal.view;
  const { source, thinkingMs, ending } = await decide(policy, episode);
  await episode.operate(generation, async () => {
    // Before the thinking is counted, or going back to this checkpoint would count it twice.
    await episode.checkpointIfDue();
    journal.set({}, journal.spent('agentMs', thinkingMs));
    const done = source && (await episode.step(source, policy.type === 'oracle' ? rlLimits.seconds : undefined));
    const isDone = !done?.hasCalls || policy.type === 'oracle';
    const byLimit: Outcome | undefined = journal.budgetMs <= 0 ? 'agent_timeout' : isDone ? 'completed' : journal.limit;
    if (ending ?? byLimit) journal.set({ ending: ending ?? byLimit });
  });
}

/** Runs the policy and grades the result. Returns early, between two steps, when `shouldYield`. */
export async function drive(policy: Policy, episode: Episode, shouldYield: () => boolean): Promise<void> {
  const { ledger: journal } = episode;
  while (!episode.isEnding && !shouldYield()) {
    await condition(() => !journal.state.isHeld || episode.isEnding);
    const { ending, view } = journal.state;
    try {
      if (!ending) await takeTurn(policy, episode);
      else {
        await episode.end('closed', null, await episode.operate(view.generation, () => episode.grade(ending, 'pause')));
      }
    } catch (error) {
      // After a loss the policy simply goes on from where the episode now is.
      if (CancellationScope.current().consideredCancelled || !hasType(error, 'WrongPosition')) throw error;
    }
  }
}
