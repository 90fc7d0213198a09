/** What a caller can ask of an episode. */
import { allHandlersFinished, defineUpdate, patched, setHandler } from '@temporalio/workflow';
import { ignore } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { EpisodeUpdateName, EpisodeUpdates, StepWishes } from '../../domain/rl/messages.js';
import { followsPolicy } from '../../domain/rl/policy-facts.js';
import { subtaskIndexOf } from '../../domain/rl/subtasks.js';
import { rlControl } from '../shared/activity-options.js';
import { toFailure } from '../shared/failures.js';
import { wholeNumber } from '../shared/requests.js';
import { continuingAsNew, isEpisodeRunOverdue } from '../shared/runs.js';
import { startBranches } from './branches.js';
import { awaitSaved, checkpointIfDue, takeCheckpoint, wantsLastCheckpoint } from './checkpoints.js';
import type { Episode } from './episode.js';
import { gradeEarlier, gradeNow } from './grading.js';
import { takeStep } from './steps.js';
import { advance } from './subtasks.js';

type Handlers = {
  [Name in EpisodeUpdateName]: (
    episode: Episode,
    request: Partial<EpisodeUpdates[Name]['request']>,
    wishes: StepWishes,
  ) => Promise<EpisodeUpdates[Name]['result']>;
};

function requireCallersOwn({ ledger: { view } }: Episode): void {
  if (!followsPolicy(view)) return;
  const whose = view.rolloutId === null ? 'Its' : "Its rollout's";
  throw new CoppiceError('WrongState', `${whose} policy takes this episode's steps`);
}

const handlers: Handlers = {
  async started(episode) {
    const { view, briefingId } = episode.ledger.state;
    const instruction = await rlControl.readInstruction(view.taskId, subtaskIndexOf(view), briefingId);
    return { ...episode.ledger.view, instruction };
  },

  step(episode, { index: givenIndex, generation, timeoutSeconds, actionId, ...decision }, { byReference }) {
    const { ledger } = episode;
    const index = wholeNumber('index', givenIndex, 0, rlLimits.steps);
    const seconds = timeoutSeconds ?? undefined;
    if (seconds !== undefined && !(seconds > 0)) throw new CoppiceError('BadRequest', 'timeoutSeconds must be above 0');
    requireCallersOwn(episode);
    return episode.operate(generation ?? 0, async () => {
      const { nextIndex } = ledger.view;
      if (index < nextIndex) return rlControl.repeatStep(ledger.path, index, decision.command, actionId);
      if (index > nextIndex) throw ledger.wrongPosition(`Step ${nextIndex} has not been taken`);
      if (ledger.limit) {
        throw new CoppiceError('WrongState', `The episode takes no more steps (${ledger.limit}); grade or close it`);
      }
      await checkpointIfDue(episode);
      const source = actionId === undefined ? { decision } : { actionId };
      const done = await takeStep(episode, source, { timeoutSeconds: seconds, byReference });
      return done.result;
    });
  },

  branch(episode, request) {
    return episode.operate(request.generation ?? undefined, () => startBranches(episode, request));
  },

  async checkpoint(episode, { generation, wait }) {
    const level = wait ?? 'held';
    if (!['held', 'local', 'durable'].includes(level)) {
      throw new CoppiceError('BadRequest', 'wait must be held, local or durable');
    }
    const taken = await episode.operate(generation ?? undefined, () => takeCheckpoint(episode, 'checkpoint'));
    await awaitSaved(episode, taken, level);
    return episode.ledger.view;
  },

  grade(episode, { generation, step: givenStep }) {
    const { ledger } = episode;
    return episode
      .operate(generation ?? undefined, () => {
        const { nextIndex } = ledger.view;
        const step = wholeNumber('step', givenStep ?? nextIndex, 0, nextIndex);
        if (step < nextIndex && patched('grade-earlier')) return gradeEarlier(episode, step);
        return gradeNow(episode, ledger.limit ?? 'completed', 'checkpoint');
      })
      .catch((error: unknown) => {
        if (!episode.fatalGrade) throw error;
        return episode.fatalGrade;
      });
  },

  advance(episode, { generation, subtask }) {
    const index = wholeNumber('subtask', subtask, 0, rlLimits.subtasks);
    requireCallersOwn(episode);
    return episode.operate(generation ?? undefined, () => advance(episode, index));
  },

  async close(episode) {
    if (wantsLastCheckpoint(episode)) {
      await episode.entity.takeTurn(() => takeCheckpoint(episode, 'pause')).catch(ignore);
    }
    await episode.end('close', 'It was closed');
    return episode.ledger.view;
  },
};

function handleUpdate(name: EpisodeUpdateName, whenReady: Promise<Episode>): void {
  const handle = handlers[name] as (episode: Episode, request: object, wishes: StepWishes) => Promise<unknown>;
  const handler = async (request?: object | null, wishes?: StepWishes | null): Promise<unknown> => {
    const episode = await whenReady.catch((error: unknown) => Promise.reject(toFailure(error)));
    try {
      return await handle(episode, request ?? {}, wishes ?? {});
    } catch (error) {
      const { generation, nextIndex } = episode.ledger.view;
      throw toFailure(error, [{ generation, nextIndex }]);
    } finally {
      episode.lastUsedAt = Date.now();
    }
  };
  const validator: (...args: Parameters<typeof handler>) => void = () => {
    // Only callers whose calls always overlap get this far without a gap in which the next run can begin.
    const isOverdue = isEpisodeRunOverdue() && !allHandlersFinished();
    if (isOverdue && name !== 'close') throw toFailure(continuingAsNew());
  };
  setHandler(defineUpdate<unknown, Parameters<typeof handler>>(name), handler, { validator });
}

/** `close` need not wait for the task to be set up. The rest do. */
export function handleUpdates(opened: Promise<Episode>, started: Promise<Episode>): void {
  for (const name of Object.keys(handlers) as EpisodeUpdateName[]) {
    handleUpdate(name, name === 'close' ? opened : started);
  }
}
