import { describePolicy } from './policy-facts.js';
import type { RolloutPlan, RolloutView } from './rollout.js';
import type { Published } from './rollout-messages.js';

export const noOutcomes: RolloutView['progress']['outcomes'] = {
  completed: 0,
  truncated: 0,
  agent_timeout: 0,
  agent_error: 0,
  verifier_error: 0,
  infrastructure_error: 0,
};

/** A view from a memo or an earlier run may be older than some of the counters. */
export function withEveryCounter(view: RolloutView): RolloutView {
  const { outcomes, building = 0 } = view.progress as Partial<RolloutView['progress']>;
  return { ...view, progress: { ...view.progress, outcomes: { ...noOutcomes, ...outcomes }, building } };
}

export const firstRolloutView = (rolloutId: string, plan: RolloutPlan): RolloutView => ({
  rolloutId,
  ...(plan.team !== undefined && { team: plan.team }),
  name: plan.name ?? null,
  state: 'running',
  policy: describePolicy(plan.policy),
  ...('model' in plan.policy && { weightsVersion: plan.policy.weightsVersion }),
  taskCount: plan.tasks.length,
  groupSize: plan.groupSize,
  concurrency: plan.concurrency,
  ...(plan.episode.keep && { keep: plan.episode.keep }),
  ...(plan.retryOf !== undefined && { retryOf: plan.retryOf }),
  progress: {
    total: plan.tasks.reduce((sum, _, group) => sum + (plan.groupSizes?.[group] ?? plan.groupSize), 0),
    finished: 0,
    running: 0,
    settingUp: 0,
    groupsFinished: 0,
    retries: 0,
    outcomes: { ...noOutcomes },
    meanReward: null,
    building: 0,
  },
  createdAt: new Date().toISOString(),
  endedAt: null,
});

export interface Rewards {
  sum: number;
  count: number;
}

/** The progress after so many more groups, with these results, whose rewards are added to `rewards`. */
export function withPublished(
  progress: RolloutView['progress'],
  rewards: Rewards,
  groups: number,
  results: readonly Published[],
): RolloutView['progress'] {
  const outcomes = { ...progress.outcomes };
  for (const { outcome, reward } of results) {
    outcomes[outcome]++;
    if (reward === null) continue;
    rewards.sum += reward;
    rewards.count++;
  }
  return {
    ...progress,
    finished: progress.finished + results.length,
    groupsFinished: progress.groupsFinished + groups,
    outcomes,
    meanReward: rewards.count > 0 ? rewards.sum / rewards.count : null,
  };
}
