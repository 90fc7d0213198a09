/**
 * A policy chooses an episode's steps. To add a kind of policy:
 *
 * 1. Add its fields to the union in domain/rl/policy.ts, and seal any secret there. Its label for lists, and the model
 *    that its trajectories name, come from domain/rl/policy-facts.ts.
 * 2. Give it a case in `decide`, below, which returns its next turn. The episode goes on until a turn runs no command.
 * 3. A workflow can do no I/O. Put any in an activity in activities/rl/policies.ts, and choose its timeouts in
 *    workflows/shared/activity-options.ts.
 * 4. If its trajectories should have a system prompt, as those of `chat` do, see activities/rl/episodes.ts.
 * 5. Add it to the choices of `--policy`, with its own flags, in cli/policy-flags.ts.
 * 6. If it runs the task's solution, search for 'oracle', which has special cases.
 * 7. Test it in test/long/rollouts.test.js, and describe it in docs/policies.md.
 *
 * The policy `agent` runs its commands by itself, and is in agent.ts.
 */
import { CancellationScope, condition, isCancellation, scheduleActivity } from '@temporalio/workflow';
import { CoppiceError, hasType, problemOf } from '../../domain/errors.js';
import type { Outcome } from '../../domain/rl/episode.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { ModelTurn, StepDone } from '../../domain/rl/messages.js';
import type { Policy } from '../../domain/rl/policy.js';
import { model, optionsOfUsersActivity, rlControl } from '../shared/activity-options.js';
import { serveAgent, stopAgent, withRefusal } from './agent.js';
import { checkpointIfDue, keepForTree } from './checkpoints.js';
import type { Episode } from './episode.js';
import { gradeNow } from './grading.js';
import { mayTakeTurnsOnHost, takeTurnsOnHost } from './host-turns.js';
import { noteEnding, noteWarning, takeStep } from './steps.js';
import { endSubtask } from './subtasks.js';

type DecidingPolicy = Exclude<Policy, { type: 'agent' }>;

/** After the model has given a host no answer, a control worker asks for this many turns. */
const turnsAwayFromHost = 8;

/** Takes the policy's steps, grades the result and closes the episode. Returns early, between two steps, when `shouldYield`. */
export async function followPolicy(episode: Episode, isLeaf: boolean, shouldYield: () => boolean): Promise<void> {
  const { ledger, entity } = episode;
  let backOnHostAt = 0;
  while (!entity.isEnding && !shouldYield()) {
    await condition(() => !ledger.state.isHeld || entity.isEnding);
    const { ending, view, policy } = ledger.state;
    if (!policy) return;
    try {
      if (ending) {
        if (policy.type === 'agent') await stopAgent(policy, episode);
        const grade = await episode.operate(view.generation, () =>
          view.subtasks ? endSubtask(episode, ending) : gradeNow(episode, ending, 'pause'),
        );
        // Another subtask has begun.
        if (!grade) continue;
        if (isLeaf) await keepForTree(episode);
        await episode.end('close', null, withRefusal(grade, ledger.state));
      } else if (policy.type === 'agent') {
        await serveAgent(episode);
      } else if (policy.type === 'chat' && view.nextIndex >= backOnHostAt && mayTakeTurnsOnHost(episode)) {
        const { next, isUnanswered } = await episode.operate(view.generation, () => takeTurnsOnHost(episode, policy));
        if (isUnanswered) backOnHostAt = ledger.view.nextIndex + turnsAwayFromHost;
        if (next) await act(policy, episode, view.generation, next);
      } else {
        // It thinks outside the episode's turn, so that its sandbox can be paused meanwhile.
        await act(policy, episode, view.generation, await decide(policy, episode));
      }
    } catch (error) {
      // After a loss the policy simply goes on from where the episode now is.
      if (CancellationScope.current().consideredCancelled || !hasType(error, 'WrongPosition')) throw error;
    }
  }
}

async function act(policy: DecidingPolicy, episode: Episode, generation: number, turn: ModelTurn): Promise<void> {
  const { ledger } = episode;
  if (turn.warning !== undefined) await noteWarning(episode, turn.warning);
  await episode.operate(generation, async () => {
    // Before the thinking is counted, or going back to this checkpoint would count it twice.
    await checkpointIfDue(episode);
    ledger.change({}, ledger.spent('agentMs', turn.thinkingMs));
    const timeoutSeconds = policy.type === 'oracle' ? rlLimits.seconds : undefined;
    const done = turn.source && (await takeStep(episode, turn.source, { timeoutSeconds, byReference: true }));
    const ending = turn.ending ?? endingAfter(done, policy, episode);
    if (ending) noteEnding(episode, ending, done?.snapshot);
  });
}

function decide(policy: DecidingPolicy, episode: Episode): Promise<ModelTurn> | ModelTurn {
  const { record, budgetMs } = episode.ledger;
  switch (policy.type) {
    case 'chat':
      return model.askModel(policy, record, budgetMs);
    case 'activity':
      return askUsersWorker(policy, episode);
    case 'oracle':
      return { source: { solution: true }, thinkingMs: 0 };
    case 'noop':
      return { thinkingMs: 0 };
  }
}

/** Why the policy takes no further step, if it takes none. */
function endingAfter(step: StepDone | undefined, policy: DecidingPolicy, { ledger }: Episode): Outcome | undefined {
  if (ledger.budgetMs <= 0) return 'agent_timeout';
  if (!step?.hasCalls || policy.type === 'oracle') return 'completed';
  return ledger.limit;
}

async function askUsersWorker(policy: Extract<Policy, { type: 'activity' }>, { ledger }: Episode): Promise<ModelTurn> {
  const input = await rlControl.describeForPolicy(ledger.record);
  const { budgetMs } = ledger;
  const startedAt = Date.now();
  try {
    const decision = await scheduleActivity(policy.activity, [input], optionsOfUsersActivity(policy));
    const thinkingMs = Date.now() - startedAt;
    if (thinkingMs >= budgetMs) return { thinkingMs, ending: 'agent_timeout' };
    return { source: { decision: decision ?? {} }, thinkingMs };
  } catch (error) {
    if (isCancellation(error)) throw error;
    throw new CoppiceError(
      'PolicyFailed',
      `The activity ${policy.activity} on ${policy.taskQueue} failed: ${problemOf(error).message}`,
    );
  }
}
