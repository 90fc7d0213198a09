import { describePolicy } from './policy-facts.js';
import type { RolloutPlan, RolloutView } from './rollout.js';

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
