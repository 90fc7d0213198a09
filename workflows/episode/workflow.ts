import {
  allHandlersFinished,
  ApplicationFailure,
  CancellationScope,
  condition,
  defineSignal,
  defineUpdate,
  getExternalWorkflowHandle,
  makeContinueAsNewFunc,
  setHandler,
  workflowInfo,
} from '@temporalio/workflow';
import { deferred, ignore } from '../../domain/async.js';
import { CoppiceError, hasType, problemOf } from '../../domain/errors.js';
import type { EpisodeView, Reset } from '../../domain/rl/episode.js';
import { shortMessage } from '../../domain/rl/excerpts.js';
import { type EpisodeInput, metadataKeys, type Report } from '../../domain/rl/messages.js';
import { resumedSignal } from '../../domain/sandbox/messages.js';
import { rolloutWorkflowId } from '../../domain/temporal/names.js';
import { toFailure } from '../shared/failures.js';
import { control } from '../shared/rl-activities.js';
import { handlers, type Name } from './updates.js';
import { Episode } from './episode.js';
import { firstState } from './ledger.js';
import { setUpTask } from './phases.js';
import { drive } from './policy.js';
import { idInWorkflowId, isRunOverdue, isRunTooLong } from '../shared/runs.js';

/** Whether another attempt could end differently. */
const mayRetry = (error: unknown): boolean =>
  !hasType(error, 'BadRequest', 'NotFound', 'TemplateNotFound', 'Unsupported');
const reasonOf = (error: unknown): string => shortMessage(problemOf(error).message);

/** By signal, since a rollout continues as new while its children run. */
async function report(rolloutId: string, failure?: unknown): Promise<void> {
  const { workflowId } = workflowInfo();
  const said: Report =
    failure === undefined ? { workflowId } : { workflowId, error: reasonOf(failure), mayRetry: mayRetry(failure) };
  const rollout = getExternalWorkflowHandle(rolloutWorkflowId(rolloutId));
  await CancellationScope.nonCancellable(() => rollout.signal('report', said)).catch(ignore);
}

export interface PrepareInput {
  readonly rolloutId: string;
  readonly taskId: string;
  readonly preparedId: string;
}

/** Sets a task up once, for all the episodes of one group of a rollout. */
export async function prepareTask({ rolloutId, taskId, preparedId }: PrepareInput): Promise<void> {
  try {
    const startedAt = Date.now();
    const plan = await control.planTask(taskId, true);
    const lifetimeMs = plan.environment.setupMs + 3600_000;
    const checkpoint = await setUpTask({ plan, metadata: { [metadataKeys.rollout]: rolloutId }, lifetimeMs });
    const prepared = { plan, checkpoint, setupMs: Date.now() - startedAt };
    await control.holdSnapshots(preparedId, rolloutWorkflowId(rolloutId), [checkpoint.snapshot.snapshotId], prepared);
    await report(rolloutId);
  } catch (error) {
    await report(rolloutId, error);
    throw toFailure(error);
  }
}

function register(name: Name, episode: Promise<Episode>): void {
  const handle = handlers[name] as (episode: Episode, request: object) => Promise<unknown>;
  const handler = async (request?: object | null): Promise<unknown> => {
    const ready = await episode.catch((error: unknown) => Promise.reject(toFailure(error)));
    try {
      return await handle(ready, request ?? {});
    } catch (error) {
      const { generation, nextIndex } = ready.ledger.view;
      throw ApplicationFailure.create({
        ...problemOf(error),
        nonRetryable: true,
        details: [{ generation, nextIndex }],
      });
    }
  };
  const validator: (request?: object | null) => void = () => {
    // Only callers whose calls always overlap get this far without a gap in which the next run can begin.
    const isOverdue = isRunOverdue() && !allHandlersFinished();
    if (isOverdue && name !== 'close') throw toFailure(new CoppiceError('Busy', 'The workflow is continuing as new'));
  };
  setHandler(defineUpdate<unknown, [request?: object | null]>(name), handler, { validator });
}

/** Returns when the episode has ended, or at a moment when nothing is under way and this run has grown too long. */
async function live(episode: Episode, { rollout }: EpisodeInput): Promise<void> {
  const policy = { isRunning: rollout !== undefined };
  const isQuiet = (): boolean =>
    !episode.isBusy && !episode.mayHaveResumed && !episode.isEnding && !policy.isRunning && allHandlersFinished();
  const chores = episode.doChores(() => episode.hasEnded || (isRunTooLong() && isQuiet()));
  if (!rollout) return chores;
  const thinking = new CancellationScope();
  const driving = thinking
    .run(() => drive(rollout.policy, episode, isRunTooLong))
    .finally(() => (policy.isRunning = false));
  await Promise.all([
    chores.finally(() => thinking.cancel()),
    driving.catch((error: unknown) => {
      if (!episode.isEnding) throw error;
    }),
  ]);
}

/** One attempt at a task. domain/rl/messages.ts lists its updates. Its id must be `episode-` and then letters and digits. */
export async function episode(given: EpisodeInput | Reset | null): Promise<EpisodeView> {
  const input = given && typeof given === 'object' && 'reset' in given ? given : { reset: given as Reset };
  const opened = deferred<Episode>();
  const started = deferred<Episode>();
  for (const name of Object.keys(handlers) as Name[]) register(name, (name === 'close' ? opened : started).promise);
  let entity: Episode | undefined;
  let isHeld = input.state?.isHeld;
  setHandler(defineSignal<[boolean]>('hold'), (wish) => {
    isHeld = wish;
    entity?.ledger.set({ isHeld });
  });

  let failure: unknown;
  try {
    const episodeId = idInWorkflowId('episode');
    entity = new Episode({
      ...(input.state ?? firstState(episodeId, input, await control.openEpisode(input))),
      isHeld,
    });
    setHandler(defineSignal(resumedSignal), entity.noteResume.bind(entity));
    opened.resolve(entity);
    if (entity.ledger.view.sandboxId === null) await entity.operate(undefined, () => Promise.resolve());
    started.resolve(entity);
    await live(entity, input);
  } catch (error) {
    failure = error;
    for (const waiting of [opened, started]) waiting.reject(toFailure(error));
  }

  if (entity && failure === undefined && !entity.isEnding) {
    const { memo } = workflowInfo();
    await makeContinueAsNewFunc<typeof episode>({ memo })({
      ...input,
      reset: { task: entity.ledger.view.taskId },
      state: entity.ledger.state,
    });
  }
  const wasCancelled = CancellationScope.current().consideredCancelled;
  return CancellationScope.nonCancellable(async () => {
    await entity?.end(wasCancelled ? 'closed' : 'failed', wasCancelled ? 'It was cancelled' : reasonOf(failure));
    const view = entity?.ledger.view;
    const fault =
      view?.state === 'closed' && view.reason === null ? undefined : (failure ?? new Error(view?.reason ?? ''));
    if (input.rollout) await report(input.rollout.rolloutId, fault);
    await condition(allHandlersFinished);
    if (view?.state !== 'closed') throw toFailure(fault);
    return view;
  });
}
