import { getExternalWorkflowHandle, startChild, workflowInfo } from '@temporalio/workflow';
import { ignore } from '../../domain/async.js';
import { problemOf } from '../../domain/errors.js';
import type { BuildJob } from '../../domain/rl/build-queue.js';
import type { BuildTaskInput, EpisodeInput, GrowInput, PrepareInput } from '../../domain/rl/messages.js';
import { setUpNeedsOf, withWeights } from '../../domain/rl/policy-facts.js';
import type { RolloutPlan } from '../../domain/rl/rollout.js';
import type { Job, Schedule } from '../../domain/rl/schedule.js';
import { ownerMemo } from '../../domain/teams/names.js';
import { rlControl } from '../shared/activity-options.js';
import { outlivesParent } from '../shared/children.js';
import { holdSignal, weightsSignal } from '../shared/signals.js';
import type { DesiredState, Inbox } from './inbox.js';

/** A rollout's builds, set-ups and episodes. Each reports to the inbox as it ends, or is reported for. */
export class Children {
  constructor(
    private readonly rolloutId: string,
    private readonly plan: RolloutPlan,
    private readonly schedule: Schedule,
    private readonly inbox: Inbox,
  ) {}

  startBuilds({ workflowId, groups: [group = 0], attempt }: BuildJob): Promise<void> {
    const input: BuildTaskInput = { rolloutId: this.rolloutId, taskId: this.plan.tasks[group] ?? '', attempt };
    return this.#start('buildTask', workflowId, input, `Builds of group ${this.schedule.numberOf(group)}`);
  }

  /** A job with no member is its group's set-up, or the choice of its tree's next leaves. */
  startJob(job: Job): Promise<void> {
    const { workflowId, member } = job;
    const group = this.schedule.numberOf(job.group);
    const { rolloutId, plan } = this;
    const growth = this.schedule.growthOf(job);
    if (plan.tree && growth) {
      const input: GrowInput = { rolloutId, group, tree: plan.tree, ...growth };
      return this.#start('growTree', workflowId, input, `Branches of group ${group}`);
    }
    const taskId = plan.tasks[job.group] ?? '';
    const preparedId = this.schedule.preparedId(job.group);
    if (member === undefined) {
      const input: PrepareInput = { rolloutId, taskId, preparedId, ...setUpNeedsOf(plan.policy) };
      return this.#start('prepareTask', workflowId, input, `Set-up of group ${group}`);
    }
    const policy = withWeights(plan.policy, this.inbox.weightsVersion);
    const input: EpisodeInput = {
      reset: { ...plan.episode, task: taskId },
      rollout: { rolloutId, policy, preparedId, leaf: plan.tree && { from: this.schedule.startOf(job) } },
    };
    return this.#start('episode', workflowId, input, `Episode ${member} of group ${group}`);
  }

  async #start(type: string, workflowId: string, input: object, staticSummary: string): Promise<void> {
    await startChild<(input: unknown) => Promise<void>>(type, {
      ...outlivesParent,
      workflowId,
      args: [input],
      staticSummary,
      memo: ownerMemo(this.plan.team),
      workflowTaskTimeout: workflowInfo().taskTimeoutMs,
    }).catch((error: unknown) => {
      this.inbox.addReport({ workflowId, error: problemOf(error).message, mayRetry: true });
    });
  }

  async tell(desired: DesiredState): Promise<void> {
    const telling = this.schedule.children.map(async ({ workflowId, member }) => {
      const child = getExternalWorkflowHandle(workflowId);
      if (desired === 'cancelling') await child.cancel();
      else if (member !== undefined) await child.signal(holdSignal, desired === 'paused');
    });
    // One that has just ended cannot be told.
    await Promise.all(telling.map((told) => told.catch(ignore)));
  }

  async tellWeights(version: string): Promise<void> {
    const episodes = this.schedule.children.filter(({ member }) => member !== undefined);
    await Promise.all(
      episodes.map(({ workflowId }) =>
        getExternalWorkflowHandle(workflowId).signal(weightsSignal, version).catch(ignore),
      ),
    );
  }

  findClosed(): Promise<string[]> {
    return rlControl.findClosed(this.schedule.children.map(({ workflowId }) => workflowId));
  }
}
