import { mapLimited } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import type { Keys } from '../../domain/keys.js';
import type { EpisodeView, Grade } from '../../domain/rl/episode.js';
import type { Correction } from '../../domain/rl/inspection.js';
import { isKept, notKept } from '../../domain/rl/keeping.js';
import type { EpisodeUpdates } from '../../domain/rl/messages.js';
import { finalAgentError } from '../../domain/rl/outcomes.js';
import type { Team } from '../../domain/teams/names.js';
import type { Catalog } from '../../storage/catalog/catalog.js';
import { correctTask, taskIdsByName } from '../../storage/rl/corrected-tasks.js';
import type { InspectionWorkflows } from '../temporal/inspection-workflows.js';
import type { Episodes } from './episodes.js';
import { taskIdsOf } from './inline-tasks.js';

interface Place {
  readonly step?: number;
  readonly generation?: number;
}

/** Calls that use an episode's checkpoints, whether it is open or kept. */
export class Inspections {
  constructor(
    private readonly episodes: Episodes,
    readonly workflows: InspectionWorkflows,
    private readonly catalog: Catalog,
    private readonly keys: Keys,
  ) {}

  /** By default the last step, of which an open episode then takes a checkpoint. */
  async locate(episodeId: string, { step, generation }: Place): Promise<{ view: EpisodeView; step: number }> {
    let { view } = await this.episodes.read(episodeId);
    if (
      view.endedAt === null &&
      (step === undefined || (step === view.nextIndex && !view.checkpoints.includes(step)))
    ) {
      view = await this.episodes.send(episodeId, 'checkpoint', { generation }).catch(async (error: unknown) => {
        const { view: now } = await this.episodes.read(episodeId);
        if (now.endedAt === null) throw error;
        return now;
      });
    }
    if (view.endedAt !== null && !isKept(view)) throw notKept(view);
    if ((generation ?? view.generation) !== view.generation) {
      throw new CoppiceError('WrongPosition', `The episode is in generation ${view.generation}`);
    }
    // Its policy may have gone on since that checkpoint.
    const last = view.endedAt === null ? (view.checkpoints.at(-1) ?? 0) : view.nextIndex;
    if ((step ?? last) <= view.nextIndex) return { view, step: step ?? last };
    throw new CoppiceError(
      'BadRequest',
      `Episode ${episodeId} has no step ${step ?? last}; its last is ${view.nextIndex}`,
    );
  }

  async correctedTasks({ tasks = [] }: Correction, team: Team): Promise<Map<string, string>> {
    await mapLimited(tasks, 16, async (task) => typeof task === 'string' && this.catalog.rl.tasks.getOwn(task, team));
    return taskIdsByName(this.catalog.rl, await taskIdsOf(tasks, this.catalog, this.keys, team));
  }

  /** Gives the id of the corrected task to grade by, if any. With no `tests`, it is that of the latest regrading. */
  async correct(view: EpisodeView, tests?: Correction): Promise<string | undefined> {
    const correctedTaskId = view.grade?.correctedTaskId;
    if (!tests) return correctedTaskId;
    const taskId = (await this.correctedTasks(tests, view.team)).get(view.task);
    if (tests.tasks && taskId === undefined) {
      throw new CoppiceError('BadRequest', `None of the corrected tasks is named ${view.task}, as the episode's is`);
    }
    return correctTask(this.catalog.rl, { taskId: view.taskId, correctedTaskId }, { ...tests, taskId });
  }

  /** Asks the episode itself, unless it has ended and is, or was, kept. */
  async #orIfKept<Value>(episodeId: string, ask: () => Promise<Value>, ifKept: () => Promise<Value>): Promise<Value> {
    try {
      return await ask();
    } catch (error) {
      if (!(error instanceof CoppiceError) || error.type !== 'WrongState') throw error;
      const { view } = await this.episodes.read(episodeId);
      if (view.endedAt === null) throw error;
      return ifKept();
    }
  }

  async grade(episodeId: string, { tests, ...place }: Place & { tests?: Correction }, unwanted: AbortSignal) {
    const fromCheckpoint = async (): Promise<Grade> => {
      const { view, step } = await this.locate(episodeId, place);
      const input = { episodeId, step, correctedTaskId: await this.correct(view, tests) };
      return this.catalog.rl.verifierOutputs.expand(await this.workflows.run('gradeEpisode', input, unwanted));
    };
    if (tests) return fromCheckpoint();
    const { view } = await this.episodes.read(episodeId);
    // A guest that its agent has brought down left no last checkpoint.
    const isFatal = finalAgentError(view) && !view.checkpoints.includes(place.step ?? view.nextIndex);
    if (isKept(view) && !isFatal) return fromCheckpoint();
    return this.#orIfKept(episodeId, () => this.episodes.grade(episodeId, place), fromCheckpoint);
  }

  async branch(episodeId: string, request: EpisodeUpdates['branch']['request'] & { count: number; key: string }) {
    const { count, key } = request;
    const branchIds = await this.#orIfKept(
      episodeId,
      () => this.episodes.send(episodeId, 'branch', request),
      async () => {
        const { view, step } = await this.locate(episodeId, request);
        const correctedTaskId = await this.correct(view);
        return this.workflows.run('branchKeptEpisode', { episodeId, step, count, key, correctedTaskId });
      },
    );
    return this.episodes.awaitBranches(branchIds);
  }
}
