/** Episodes as lists show them, and what is worked out from such a list. */
import { z } from 'zod';
import { idSchema } from '../fleet/machine.js';
import { groupedBy } from '../grouped.js';
import { mean } from '../mean.js';
import { type EpisodeView, episodeViewSchema, outcomeSchema } from './episode.js';
import type { Selection } from './inspection.js';
import { hasPassed, isKept } from './keeping.js';
import { withFinalGrade } from './outcomes.js';
import type { Result } from './rollout.js';

const maxBars = 10;

export const episodeSummarySchema = episodeViewSchema
  .pick({ episodeId: true, task: true, rolloutId: true, state: true, parent: true, keptUntil: true })
  .extend({
    /** These two are given in the list of a rollout. */
    group: z.int().optional(),
    member: z.int().optional(),
    /** And these in any other. */
    rootId: idSchema.optional(),
    createdAt: z.iso.datetime().optional(),
    outcome: outcomeSchema.nullable(),
    reward: z.number().nullable(),
    /** Before each regrading, oldest first. */
    earlierRewards: z.array(z.number().nullable()).optional(),
    correctedTaskId: z.string().optional(),
    /** Null if it never began, or in the list of a rollout while it runs. */
    steps: z.int().nullable(),
    error: z.string().nullable(),
    warning: z.string().nullable(),
  });
export type EpisodeSummary = z.infer<typeof episodeSummarySchema>;

export function summaryOfView(given: EpisodeView): EpisodeSummary {
  const { episodeId, task, rolloutId, rootId, state, parent, keptUntil, createdAt, ...view } = withFinalGrade(given);
  const { outcome = null, reward = null, error = null, warning = null } = view.grade ?? {};
  return {
    episodeId,
    task,
    rolloutId,
    rootId,
    state,
    parent,
    keptUntil,
    createdAt,
    outcome,
    reward,
    warning,
    error: error ?? (state === 'failed' ? view.reason : null),
    earlierRewards: view.earlierGrades?.map((earlier) => earlier.reward),
    correctedTaskId: view.grade?.correctedTaskId,
    steps: view.nextIndex,
  };
}

export function summaryOfResult(rolloutId: string, result: Result): EpisodeSummary {
  const { task, group, member, outcome, reward, earlierRewards, correctedTaskId, error, warning, keptUntil } = result;
  const parent = result.lineage?.at(-1);
  return {
    rolloutId,
    task,
    group,
    member,
    outcome,
    reward,
    earlierRewards,
    correctedTaskId,
    error,
    warning,
    keptUntil,
    episodeId: result.episode,
    state: outcome === 'infrastructure_error' ? 'failed' : 'closed',
    parent: parent ? { episodeId: parent.episode, step: parent.step } : null,
    steps: result.trajectory === null ? null : result.steps,
  };
}

export const hasEnded = ({ state }: EpisodeSummary): boolean => state === 'closed' || state === 'failed';

export function selectorOf(selection: Selection): (episode: EpisodeSummary) => boolean {
  const { outcomes, minReward, maxReward, failed } = selection;
  const tasks = selection.tasks && new Set(selection.tasks);
  return (episode) => {
    const { task, outcome, reward } = episode;
    return (
      (!tasks || tasks.has(task)) &&
      (!outcomes || (outcome !== null && outcomes.includes(outcome))) &&
      (minReward === undefined || (reward !== null && reward >= minReward)) &&
      (maxReward === undefined || (reward !== null && reward <= maxReward)) &&
      (failed === undefined || (hasEnded(episode) && failed !== hasPassed(reward)))
    );
  };
}

const rewardsOf = (episodes: readonly EpisodeSummary[]): number[] => episodes.flatMap(({ reward }) => reward ?? []);

/** Of finished groups. Those with two or more rewards that are all the same teach a trainer nothing. */
export function groupsWithNoSpread(finished: readonly EpisodeSummary[]): Set<number | undefined> {
  const groups = [...groupedBy(finished, ({ group }) => group)].filter(([, members]) => {
    const rewards = rewardsOf(members);
    return rewards.length > 1 && new Set(rewards).size === 1;
  });
  return new Set(groups.map(([group]) => group));
}

export const rolloutReportSchema = z.object({
  /** A bar for each reward while there are few, and for each tenth of their range after that. */
  rewards: z.array(z.object({ from: z.number(), to: z.number(), episodes: z.int() })),
  withoutReward: z.int(),
  withWarning: z.int(),
  groups: z.int(),
  groupsWithNoSpread: z.int(),
  /** Episodes that can be entered again, and when the first of them expires. */
  kept: z.int(),
  firstExpiry: z.iso.datetime().nullable(),
});
export type RolloutReport = z.infer<typeof rolloutReportSchema>;

function barsOf(episodes: readonly EpisodeSummary[]): RolloutReport['rewards'] {
  const rewards = rewardsOf(episodes).sort((a, b) => a - b);
  const least = rewards[0] ?? 0;
  const width = new Set(rewards).size > maxBars ? ((rewards.at(-1) ?? 0) - least) / maxBars : 0;
  const barOf = (reward: number): number =>
    width > 0 ? Math.min(maxBars - 1, Math.floor((reward - least) / width)) : reward;
  return [...groupedBy(rewards, barOf).values()].map((bar) => ({
    from: bar[0] ?? 0,
    to: bar.at(-1) ?? 0,
    episodes: bar.length,
  }));
}

export function reportOf(finished: readonly EpisodeSummary[], underWay: readonly EpisodeSummary[]): RolloutReport {
  const ended = [...finished, ...underWay.filter(hasEnded)];
  const expiries = ended
    .filter(isKept)
    .flatMap(({ keptUntil }) => keptUntil ?? [])
    .sort();
  return {
    rewards: barsOf(ended),
    withoutReward: ended.length - rewardsOf(ended).length,
    withWarning: ended.filter(({ warning }) => warning !== null).length,
    groups: new Set(finished.map(({ group }) => group)).size,
    groupsWithNoSpread: groupsWithNoSpread(finished).size,
    kept: expiries.length,
    firstExpiry: expiries[0] ?? null,
  };
}

const scoreSchema = z.object({ episodes: z.int(), meanReward: z.number().nullable() });

export const comparisonSchema = z.object({
  /** Those that fell most come first, and those with no difference to give last. */
  tasks: z.array(z.object({ task: z.string(), a: scoreSchema, b: scoreSchema, difference: z.number().nullable() })),
  /** Of the tasks that have a reward in both. Each counts once. */
  shared: z.object({
    better: z.int(),
    worse: z.int(),
    same: z.int(),
    a: z.number().nullable(),
    b: z.number().nullable(),
  }),
});
export type Comparison = z.infer<typeof comparisonSchema>;

export function compare(first: readonly EpisodeSummary[], second: readonly EpisodeSummary[]): Comparison {
  const [ofA, ofB] = [first, second].map((episodes) => groupedBy(episodes, ({ task }) => task));
  // Sorted, so that the same rewards in another order have the same mean.
  const scoreOf = (episodes: readonly EpisodeSummary[] = []) => ({
    episodes: episodes.length,
    meanReward: mean(rewardsOf(episodes).sort((a, b) => a - b)),
  });
  const tasks = [...new Set([...first, ...second].map(({ task }) => task))].sort().map((task) => {
    const a = scoreOf(ofA?.get(task));
    const b = scoreOf(ofB?.get(task));
    return {
      task,
      a,
      b,
      difference: a.meanReward === null || b.meanReward === null ? null : b.meanReward - a.meanReward,
    };
  });
  const shared = tasks.filter(({ difference }) => difference !== null);
  const count = (sign: number): number => shared.filter(({ difference }) => Math.sign(difference ?? 0) === sign).length;
  return {
    tasks: tasks.sort((a, b) => (a.difference ?? Number.MAX_VALUE) - (b.difference ?? Number.MAX_VALUE)),
    shared: {
      better: count(1),
      worse: count(-1),
      same: count(0),
      a: mean(shared.map(({ a }) => a.meanReward)),
      b: mean(shared.map(({ b }) => b.meanReward)),
    },
  };
}

export const rolloutStorageSchema = z.object({
  /** Whose checkpoints the store has. An expired one counts until a collection frees it. */
  episodes: z.int(),
  checkpoints: z.int(),
  /** What the store has for those checkpoints, and not for their templates. */
  checkpointBytes: z.number(),
  /** Of the steps of the episodes in its results. */
  stepBytes: z.number(),
  /** Some groups were measured, and stand for all. */
  isEstimate: z.boolean(),
});
export type RolloutStorage = z.infer<typeof rolloutStorageSchema>;
