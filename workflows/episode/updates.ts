import { WorkflowExecutionAlreadyStartedError } from '@temporalio/common';
import {
  CancellationScope,
  ChildWorkflowCancellationType,
  ParentClosePolicy,
  startChild,
  workflowInfo,
} from '@temporalio/workflow';
import { CoppiceError } from '../../domain/errors.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { EpisodeInput, EpisodeUpdates, StepUpdate } from '../../domain/rl/messages.js';
import { childId } from '../../domain/sandbox/sandbox.js';
import { episodeWorkflowId } from '../../domain/temporal/names.js';
import { newOperationId } from '../sandbox/operations.js';
import { control } from '../shared/rl-activities.js';
import type { Episode } from './episode.js';
import { nowInIso, stateAt } from './ledger.js';

/** Each one's input can be 300 KiB, and one workflow task may carry 4 MiB. */
const branchesPerTask = 8;

export type Name = keyof EpisodeUpdates;
export type Handlers = {
  [Key in Name]: (
    episode: Episode,
    request: Partial<EpisodeUpdates[Key]['request']>,
  ) => Promise<EpisodeUpdates[Key]['result']>;
};

/** The API has checked these, and a plain Temporal client has not. */
function whole(name: string, value: unknown, min: number, max: number): number {
  if (typeof value === 'number' && Number.isInteger(value) && value >= min && value <= max) return value;
  throw new CoppiceError('BadRequest', `${name} must be a whole number from ${min} to ${max}`);
}

function step(
  episode: Episode,
  { index: given, generation, timeoutSeconds, actionId, ...decision }: Partial<StepUpdate>,
) {
  const { ledger: journal } = episode;
  const index = whole('index', given, 0, rlLimits.steps);
  const seconds = timeoutSeconds ?? undefined;
  if (seconds !== undefined && !(seconds > 0)) throw new CoppiceError('BadRequest', 'timeoutSeconds must be above 0');
  if (journal.view.rolloutId !== null) {
    throw new CoppiceError('WrongState', "Its rollout's policy takes this episode's steps");
  }
  return episode.operate(generation ?? 0, async () => {
    const { nextIndex } = journal.view;
    if (index < nextIndex) return control.repeatStep(journal.path, index, decision.command, actionId);
    if (index > nextIndex) throw episode.wrongPosition(`Step ${nextIndex} has not been taken`);
    if (journal.limit) {
      throw new CoppiceError('WrongState', `The episode takes no more steps (${journal.limit}); grade or close it`);
    }
    await episode.checkpointIfDue();
    return (await episode.step(actionId === undefined ? { decision } : { actionId }, seconds)).result;
  });
}

const branch: Handlers['branch'] = (episode, request) =>
  episode.operate(request.generation ?? undefined, async () => {
    const { ledger: journal } = episode;
    const count = whole('count', request.count ?? 1, 1, rlLimits.branchCount);
    const at = whole('step', request.step ?? journal.view.nextIndex, 0, journal.view.nextIndex);
    const key = request.key ?? newOperationId();
    if (!/^[a-z0-9]{8,40}$/.test(key)) {
      throw new CoppiceError('BadRequest', 'key must be 8 to 40 lowercase letters and digits');
    }
    const from =
      at === journal.view.nextIndex
        ? await episode.checkpoint('checkpoint')
        : journal.state.checkpoints.findLast(({ step }) => step === at);
    if (!from) {
      throw new CoppiceError(
        'WrongState',
        `Step ${at} has no checkpoint; these do: ${journal.view.checkpoints.join(', ')}`,
      );
    }

    const parent = { episodeId: journal.view.episodeId, step: at };
    const start = async (episodeId: string): Promise<void> => {
      const state = stateAt(journal.state, from, { episodeId, generation: 0 });
      if (state.segments.length > rlLimits.depth) {
        throw new CoppiceError('BadRequest', `A tree may be at most ${rlLimits.depth} deep`);
      }
      const view = {
        ...state.view,
        parent,
        rolloutId: null,
        grade: null,
        createdAt: nowInIso(),
        timings: { ...state.view.timings, gradeMs: 0 },
      };
      await startChild<(input: EpisodeInput) => Promise<void>>('episode', {
        workflowId: episodeWorkflowId(episodeId),
        args: [{ reset: { task: view.taskId }, state: { ...state, view, isHeld: false, falls: 0 } }],
        staticSummary: `Branch of ${parent.episodeId} at step ${at}`,
        workflowTaskTimeout: workflowInfo().taskTimeoutMs,
        workflowIdReusePolicy: 'REJECT_DUPLICATE',
        parentClosePolicy: ParentClosePolicy.ABANDON,
        cancellationType: ChildWorkflowCancellationType.ABANDON,
      }).catch((error: unknown) => {
        if (!(error instanceof WorkflowExecutionAlreadyStartedError)) throw error;
      });
    };
    const ids = Array.from({ length: count }, (_, index) => childId(key, index));
    for (let first = 0; first < count; first += branchesPerTask) {
      await CancellationScope.nonCancellable(() => Promise.all(ids.slice(first, first + branchesPerTask).map(start)));
    }
    return ids;
  });

export const handlers: Handlers = {
  async started(episode) {
    const instruction = await control.readInstruction(episode.ledger.view.taskId);
    return { ...episode.ledger.view, instruction };
  },
  step,
  branch,
  async checkpoint(episode, { generation, wait }) {
    const level = wait ?? 'held';
    if (!['held', 'local', 'durable'].includes(level)) {
      throw new CoppiceError('BadRequest', 'wait must be held, local or durable');
    }
    await episode.awaitLevel(
      await episode.operate(generation ?? undefined, () => episode.checkpoint('checkpoint')),
      level,
    );
    return episode.ledger.view;
  },
  grade: (episode, { generation }) =>
    episode
      .operate(generation ?? undefined, () => episode.grade(episode.ledger.limit ?? 'completed', 'checkpoint'))
      .catch((error: unknown) => {
        if (!episode.fatalGrade) throw error;
        return episode.fatalGrade;
      }),
  async close(episode) {
    await episode.end('closed', 'It was closed');
    return episode.ledger.view;
  },
};
