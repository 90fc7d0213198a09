import { mapLimited } from '../../domain/async.js';
import { checked } from '../../domain/checked.js';
import type { Config } from '../../domain/process/config.js';
import { CoppiceError } from '../../domain/errors.js';
import type { Keys } from '../../domain/keys.js';
import { resultOf, withinPayload } from '../../domain/rl/actions.js';
import { type EpisodeOptions, sealedResetSchema } from '../../domain/rl/episode.js';
import {
  type BranchPoint,
  type EpisodeCheckpoint,
  type EpisodeInput,
  type EpisodeRecord,
  leafHoldId,
  type Path,
  type Prepared,
  type TaskPlan,
} from '../../domain/rl/messages.js';
import { setUpNeedsOf, withNeeds } from '../../domain/rl/policy-facts.js';
import type { Policy } from '../../domain/rl/policy.js';
import { requestOfLightTask, taskRequestSchema } from '../../domain/rl/task.js';
import type { Catalog } from '../../storage/catalog/catalog.js';
import { manifestKey } from '../../storage/remote/manifest.js';
import { systemPromptOf } from './chat.js';
import { pacingOf, planTask, type Resolver, termsOf } from './plans.js';

export interface Opened {
  readonly options: EpisodeOptions;
  readonly plan: TaskPlan;
  readonly prepared?: Prepared;
  readonly promptId?: string;
  /** Its own. A rollout's is in its input. */
  readonly policy?: Policy;
  /** Of a leaf of a tree. It starts from the last of the checkpoints. */
  readonly parent?: { readonly record: EpisodeRecord; readonly checkpoints: readonly EpisodeCheckpoint[] };
}

export function episodeActivities(
  catalog: Catalog,
  keys: Keys,
  config: Config,
  templates: Resolver = catalog.templates,
) {
  const { rl, store } = catalog;
  const planOf = async (taskId: string, isInRollout: boolean): Promise<TaskPlan> => ({
    ...(await planTask(catalog, keys, templates, taskId, pacingOf(config, isInRollout))),
    chatsOnHost: config.chatOnHosts,
  });

  /** Gives nothing if that has been damaged. The leaf then starts at the set-up, and its lineage shows it. */
  async function parentAt({ episode, step }: BranchPoint): Promise<Opened['parent']> {
    const record = await rl.episodes.getIfReadable(episode);
    const kept = (await rl.holds.getIfReadable(leafHoldId(episode)))?.prepared?.checkpoints;
    return record && kept && { record, checkpoints: kept.filter((checkpoint) => checkpoint.step <= step) };
  }

  return {
    /** Changes nothing. Fails if the task or a template of it is unknown. */
    planTask: planOf,

    /** Checks the input. Effect: a task that was given inline is in the store. */
    async openEpisode({ reset, rollout }: EpisodeInput): Promise<Opened> {
      const { task, policy: ownPolicy, ...given } = checked(sealedResetSchema, reset);
      // Whoever has turned periodic checkpoints off wants none.
      const options = {
        ...given,
        checkpointEvery: given.checkpointEvery ?? (given.checkpointSeconds > 0 ? 1 : 0),
      };
      const taskId =
        typeof task === 'string'
          ? task
          : await rl.tasks.add(checked(taskRequestSchema, requestOfLightTask(task)), keys, undefined);
      // Without it, the episode sets the task up by itself.
      const prepared = rollout && (await rl.holds.getIfReadable(rollout.preparedId))?.prepared;
      const policy = rollout?.policy ?? ownPolicy;
      const promptId = policy?.type === 'chat' ? await rl.addPrompt(systemPromptOf(policy)) : undefined;
      const plan = prepared
        ? { ...prepared.plan, ...(await termsOf(catalog, prepared.plan.team)) }
        : withNeeds(await planOf(taskId, rollout !== undefined), setUpNeedsOf(policy));
      const from = rollout?.leaf?.from;
      return { options, plan, prepared, promptId, policy: ownPolicy, parent: from && (await parentAt(from)) };
    },

    /** Changes nothing. */
    readInstruction: (taskId: string, subtask?: number | null, briefingId?: string | null) =>
      rl.instructionOf(taskId, subtask ?? undefined, briefingId ?? undefined),

    /** Changes nothing. Gives the path's length with the steps that are stored beyond its end. */
    async countSteps(path: Path): Promise<number> {
      let { length } = path;
      while (await rl.steps.find(path, length)) length++;
      return length;
    },

    /** Changes nothing. Fails if the step that was taken had another command. */
    async repeatStep(path: Path, index: number, command: string | undefined, actionId?: string) {
      const result = resultOf(await rl.steps.get(path, index), index);
      // A step deletes its own action, so one that is gone belongs to this very call, which Temporal has delivered again.
      if (actionId && !(await rl.scratch.has(actionId))) return withinPayload(result);
      const asked = actionId ? (await rl.readAction(actionId)).calls.at(-1)?.command : command;
      if ((asked ?? null) === result.command) return withinPayload(result);
      throw new CoppiceError('WrongPosition', `Step ${index} has been taken, with another command`);
    },

    /**
     * Effect: the collector keeps these snapshots, and no others under this id, while that workflow is open.
     * A branch names its parent, whose steps then outlast it.
     */
    async holdSnapshots(
      id: string,
      workflowId: string,
      snapshotIds: string[],
      prepared?: Prepared | null,
      parentId?: string | null,
    ) {
      await Promise.all([
        rl.holds.put(id, { workflowId, snapshotIds, prepared: prepared ?? undefined }),
        parentId && rl.noteBranch(parentId, id),
      ]);
    },

    /** Changes nothing. Gives those that the store lacks. */
    async findUnsaved(snapshotIds: readonly string[]): Promise<string[]> {
      const stored = await mapLimited(snapshotIds, 16, (snapshotId) => store.getRange(manifestKey(snapshotId), 0, 1));
      return snapshotIds.filter((_, at) => !stored[at]);
    },

    /** Effect: the object is gone. */
    dropScratch: (id: string) => rl.scratch.delete(id),

    /** Effect: the trajectory and then the record are in the store, and the episode holds its snapshots no longer. */
    async recordEpisode(record: EpisodeRecord): Promise<void> {
      const { episodeId } = record.view;
      await rl.putTrajectory(record);
      await Promise.all([rl.episodes.put(episodeId, record), rl.holds.delete(episodeId)]);
    },
  };
}
