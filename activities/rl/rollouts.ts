import { z } from 'zod';
import { ignore, mapLimited } from '../../domain/async.js';
import { checked } from '../../domain/checked.js';
import { CoppiceError } from '../../domain/errors.js';
import { parseJson } from '../../domain/rl/any-json.js';
import type { EpisodeView } from '../../domain/rl/episode.js';
import { shortMessage } from '../../domain/rl/excerpts.js';
import { type FinishedGroup, leafHoldId, trajectoryPath } from '../../domain/rl/messages.js';
import { resultingGrade } from '../../domain/rl/outcomes.js';
import { type Result, type RolloutPlan, rolloutPlanSchema, type RolloutView } from '../../domain/rl/rollout.js';
import { lineageOf, nodesOf } from '../../domain/rl/tree-shape.js';
import { requireSoundTree } from '../../domain/rl/tree.js';
import { firstRolloutView } from '../../domain/rl/rollout-view.js';
import { needsWindows, numberOf, windowOf } from '../../domain/rl/windows.js';
import type { RlCatalog } from '../../storage/rl/rl-catalog.js';
import { asUnreadable, UnreadableRecord } from '../../storage/stores/records.js';
import { findUnbuilt, keepRecipes, taskBuildActivities } from './task-builds.js';
import { leafOf } from './trees.js';

/** `cause` is why there is no grade, if there is none. */
export function gradePartOf(view: EpisodeView | undefined, cause: string) {
  const grade = view && resultingGrade(view);
  const {
    outcome = 'infrastructure_error',
    reward = null,
    rewards = null,
    error = cause,
    warning = null,
    correctedTaskId,
    subtasks,
  } = grade ?? {};
  const earlierRewards = view?.earlierGrades?.map((earlier) => earlier.reward);
  return { outcome, reward, rewards, error, warning, subtasks, earlierRewards, correctedTaskId };
}

export function rolloutActivities(rl: RlCatalog) {
  async function resultsOf({ group, taskId, members, error, failedBuild, isTree }: FinishedGroup): Promise<Result[]> {
    const task = (await rl.tasks.getIfReadable(taskId))?.name ?? taskId;
    const groupsCause = failedBuild ? shortMessage(await rl.tasks.builds.causeOf(failedBuild)) : error;
    const records = await mapLimited(members, 8, ({ episodeId }) => rl.episodes.get(episodeId).catch(asUnreadable));
    const leaves = records.flatMap((record) => (!record || record instanceof UnreadableRecord ? [] : leafOf(record)));
    return members.map(({ member, episodeId, attempts }, at) => {
      const record = records[at];
      const leaf = leaves.find(({ episode }) => episode === episodeId);
      const [view, damage] = record instanceof UnreadableRecord ? [undefined, record.message] : [record?.view];
      const cause = view?.reason ?? damage ?? groupsCause ?? 'Its workflow ended without a result';
      return {
        task,
        group,
        member,
        episode: episodeId,
        ...gradePartOf(view, cause),
        keptUntil: view?.keptUntil,
        attempts,
        trajectory: view ? trajectoryPath(episodeId) : null,
        sandboxId: view?.sandboxId ?? null,
        steps: view?.nextIndex ?? 0,
        timings: view?.timings ?? { setupMs: 0, agentMs: 0, gradeMs: 0, totalMs: 0 },
        ...(isTree && { lineage: leaf ? lineageOf(leaf.path) : [], nodes: leaf ? nodesOf(leaves, leaf) : [] }),
      };
    });
  }

  async function storedPlan(rolloutId: string): Promise<RolloutPlan> {
    const plan = await rl.plans.get(rolloutId);
    if (!plan) throw new CoppiceError('Corrupt', `The plan of rollout ${rolloutId} is not in the store`);
    return plan;
  }

  return {
    ...taskBuildActivities(rl.tasks),

    /**
     * Effect: the recipes that it needs are kept for another while. Fails, and names the task, if the rollout could not run one.
     * The plan of a rollout that needs windows is then in the store, and the answer has its view in place of its tasks.
     */
    async checkRollout(
      input: unknown,
      rolloutId: string,
    ): Promise<RolloutPlan & { unbuilt?: number[][]; ofWindows?: RolloutView }> {
      const planId = z.object({ planId: z.string() }).safeParse(input).data?.planId;
      const given = planId === undefined ? input : parseJson((await rl.scratch.read(planId)).toString());
      const plan = checked(rolloutPlanSchema, given);
      requireSoundTree(plan);
      await rl.tasks.requireRunnable(plan);
      if (!needsWindows({ ...plan, taskCount: plan.tasks.length })) {
        return { ...plan, unbuilt: await findUnbuilt(rl.tasks, plan.tasks) };
      }
      await rl.plans.put(rolloutId, plan);
      return { ...plan, tasks: [], groupSizes: undefined, ofWindows: firstRolloutView(rolloutId, plan) };
    },

    /** Gives a window its share of the plan. Effect: the recipes that it needs are kept for another while. */
    async planWindow(rolloutId: string, window: number) {
      const whole = await storedPlan(rolloutId);
      const share = windowOf({ ...whole, taskCount: whole.tasks.length }, window);
      if (!share) throw new CoppiceError('BadRequest', `Rollout ${rolloutId} has no window ${window}`);
      const { numbering, taskCount, ...concurrencies } = share;
      const ownOf = <Item>(all: readonly Item[]): Item[] =>
        Array.from({ length: taskCount }, (_, at) => all[numberOf(at, numbering)] as Item);
      const plan = {
        ...whole,
        ...concurrencies,
        tasks: ownOf(whole.tasks),
        groupSizes: whole.groupSizes && ownOf(whole.groupSizes),
      };
      return { plan, numbering, unbuilt: await findUnbuilt(rl.tasks, plan.tasks) };
    },

    /** Effect: as of `keepRecipes`, for all its tasks. */
    keepRecipesOf: async (rolloutId: string) => keepRecipes(rl.tasks, (await storedPlan(rolloutId)).tasks),

    /** Effect: the rollout is listed like this, and can be tried again from its plan. */
    async recordRollout(view: RolloutView, plan?: RolloutPlan): Promise<void> {
      await Promise.all([rl.rollouts.put(view.rolloutId, view), plan && rl.plans.put(view.rolloutId, plan)]);
    },

    /** Clean-up. Effect: it is listed like this. Its memo already shows the end, but Temporal keeps that only for a while. */
    recordRolloutEnd: (view: RolloutView) => rl.rollouts.put(view.rolloutId, view),

    /** Effect: the groups can be read, from `cursor` on, and their set-ups are free to go. */
    async publishGroups(rolloutId: string, cursor: number, groups: readonly FinishedGroup[]) {
      const published = await mapLimited([...groups.entries()], 16, async ([at, group]) => {
        const results = await resultsOf(group);
        // The collector drops a hold that is left.
        const ofLeaves = group.isTree ? group.members.map(({ episodeId }) => leafHoldId(episodeId)) : [];
        const freeing = mapLimited([group.preparedId, ...ofLeaves], 8, (id) => rl.holds.delete(id).catch(ignore));
        await Promise.all([rl.groups.put(`${rolloutId}/${cursor + at}`, results), freeing]);
        return results.map(({ outcome, reward }) => ({ outcome, reward }));
      });
      return published.flat();
    },
  };
}
