import { isDeepStrictEqual } from 'node:util';
import type { z } from 'zod';
import { mapLimited } from '../../domain/async.js';
import { checked } from '../../domain/checked.js';
import { CoppiceError } from '../../domain/errors.js';
import { groupedBy } from '../../domain/grouped.js';
import type { retryRequestSchema, Selection } from '../../domain/rl/inspection.js';
import { withWeights } from '../../domain/rl/policy-facts.js';
import { type RolloutPlan, rolloutPlanSchema } from '../../domain/rl/rollout.js';
import { type EpisodeSummary, selectorOf } from '../../domain/rl/summaries.js';
import type { RlCatalog } from '../../storage/rl/rl-catalog.js';
import type { RolloutEpisodes } from './episode-lists.js';

export function requireKnownTasks({ tasks = [] }: Selection, names: readonly string[], rolloutId: string): void {
  const known = new Set(names);
  const unknown = tasks.find((name) => !known.has(name));
  if (unknown !== undefined) throw new CoppiceError('BadRequest', `Rollout ${rolloutId} has no task named ${unknown}`);
}

/** The plan of a new rollout. With nothing named, it runs again each episode that got no reward, or never ran. */
export async function planRetry(
  rl: RlCatalog,
  { view, finished }: RolloutEpisodes,
  { wholeGroups, name, ...selection }: z.output<typeof retryRequestSchema>,
): Promise<RolloutPlan> {
  const { rolloutId } = view;
  const stored = await rl.plans.get(rolloutId);
  if (!stored) {
    throw new CoppiceError(
      'WrongState',
      `Rollout ${rolloutId} has no stored plan: an earlier release ran it, or it never began`,
    );
  }
  const plan = checked(rolloutPlanSchema, stored);
  const names = await mapLimited(
    plan.tasks,
    16,
    async (taskId) => (await rl.tasks.getIfReadable(taskId))?.name ?? taskId,
  );
  requireKnownTasks(selection, names, rolloutId);

  const { tasks, ...byResult } = selection;
  const asksOfResults = Object.keys(byResult).length > 0;
  const isSelected = asksOfResults || tasks ? selectorOf(selection) : ({ reward }: EpisodeSummary) => reward === null;
  const named = tasks && new Set(tasks);
  const takesUnrun = !asksOfResults || isDeepStrictEqual(byResult, { failed: true });
  const corrected = new Map(
    finished.flatMap(({ group = 0, correctedTaskId }) =>
      correctedTaskId ? [[plan.tasks[group], correctedTaskId] as const] : [],
    ),
  );
  const byGroup = groupedBy(finished, ({ group }) => group);
  const chosen = plan.tasks.flatMap((taskId, group) => {
    const size = plan.groupSizes?.[group] ?? plan.groupSize;
    const results = byGroup.get(group) ?? [];
    const isNamed = named?.has(names[group] ?? '') ?? true;
    const count = results.filter(isSelected).length + (takesUnrun && isNamed ? size - results.length : 0);
    return count === 0 ? [] : { taskId, size: wholeGroups || plan.tree ? size : count };
  });
  if (chosen.length === 0) {
    const cause = asksOfResults || tasks ? 'matches' : 'lacks a reward; name the outcomes or the tasks to run again';
    throw new CoppiceError('BadRequest', `No episode of rollout ${rolloutId} ${cause}`);
  }
  const groupSizes = chosen.map(({ size }) => size);
  return {
    ...plan,
    name: name ?? plan.name,
    retryOf: rolloutId,
    policy: withWeights(plan.policy, view.weightsVersion),
    tasks: chosen.map(({ taskId }) => corrected.get(taskId) ?? taskId),
    groupSize: groupSizes.reduce((most, size) => Math.max(most, size)),
    groupSizes,
  };
}
