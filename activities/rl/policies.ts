import { ApplicationFailure, Context } from '@temporalio/activity';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import type { Keys } from '../../domain/keys.js';
import { jsonBytes } from '../../domain/json.js';
import { resultOf } from '../../domain/rl/actions.js';
import { excerpt } from '../../domain/rl/excerpts.js';
import { rlLimits } from '../../domain/rl/limits.js';
import { type EpisodeRecord, type ModelTurn, type PolicyInput, trajectoryPath } from '../../domain/rl/messages.js';
import type { ChatPolicy } from '../../domain/rl/policy.js';
import { presentStartOf, subtaskIndexOf } from '../../domain/rl/subtasks.js';
import { wellFormed } from '../../domain/text.js';
import { pathOf, type RlCatalog } from '../../storage/rl/rl-catalog.js';
import { ServerBusy } from './chat-server.js';
import { think, turnOf } from './thinking.js';

const maxHistoryBytes = 256 << 10;
const maxRetryAfterMs = 300_000;

type Step = PolicyInput['history'][number];

/** The latest step is given even if it is too long for the history, but it must fit in one payload with the instruction. */
function fitted(step: Step, roomBytes: number): Step {
  if (jsonBytes(step) <= roomBytes) return step;
  const brief = (text: string): string => excerpt(text, rlLimits.inlineActionBytes);
  const rest = { ...step, command: step.command && brief(step.command), message: step.message && brief(step.message) };
  return { ...rest, output: excerpt(step.output, roomBytes - jsonBytes({ ...rest, output: '' })) };
}

export const policyActivities = (rl: RlCatalog, keys: Keys) => ({
  /** Effect: a large action is in the store. Time lost to failures is not held against the agent. */
  async askModel(policy: ChatPolicy, record: EpisodeRecord, budgetMs: number): Promise<ModelTurn> {
    const { info, cancellationSignal: signal, log } = Context.current();
    // One long reply can outlast the patience, and a first failure after it still deserves a second try.
    const isPatienceOver = (): boolean =>
      info.attempt !== 1 && Date.now() - info.scheduledTimestampMs > 1000 * policy.patienceSeconds;
    try {
      const thought = await think(rl, keys, { policy, record, budgetMs, signal, isPatienceOver });
      if (thought.warning) log.warn(thought.warning);
      return await turnOf(rl, thought);
    } catch (error) {
      if (!(error instanceof ServerBusy)) throw error;
      if (isPatienceOver()) {
        throw new CoppiceError('PolicyFailed', `${messageOf(error)} (for ${policy.patienceSeconds} s)`);
      }
      const nextRetryDelay = error.retryAfterMs && Math.ceil(Math.min(error.retryAfterMs, maxRetryAfterMs));
      throw ApplicationFailure.create({ type: error.type, message: error.message, nextRetryDelay });
    }
  },

  /** Changes nothing. */
  async describeForPolicy(record: EpisodeRecord): Promise<PolicyInput> {
    const { episodeId, task, taskId, generation, nextIndex } = record.view;
    const instruction = await rl.instructionOf(taskId, subtaskIndexOf(record.view), record.briefingId);
    const subtask = record.view.subtasks?.at(-1)?.name;
    const history: Step[] = [];
    let bytes = 0;
    for (let index = nextIndex - 1; index >= presentStartOf(record.view).fromStep; index--) {
      const turn = await rl.steps.get(pathOf(record), index);
      const step = {
        ...resultOf(turn, index),
        message: turn.message && wellFormed(turn.message.slice(0, maxHistoryBytes >> 2)),
      };
      bytes += jsonBytes(step);
      if (bytes > maxHistoryBytes && history.length > 0) break;
      history.unshift(fitted(step, rlLimits.resultBytes - jsonBytes(instruction)));
    }
    return {
      episodeId,
      task,
      subtask,
      instruction,
      generation,
      nextIndex,
      history,
      trajectory: trajectoryPath(episodeId),
    };
  },
});
