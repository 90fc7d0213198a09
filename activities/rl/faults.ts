import { setTimeout as sleep } from 'node:timers/promises';
import { Context } from '@temporalio/activity';
import { backoffMs } from '../../domain/async.js';
import { actionOf, nothingRun, toolName } from '../../domain/rl/actions.js';
import type { Action, ActionSource, Baseline, Path, TaskPlan } from '../../domain/rl/messages.js';
import type { RlCatalog } from '../../storage/rl/rl-catalog.js';

/** For episodes whose agent may have broken its verifier or its guest. */
export function faultActivities(rl: RlCatalog, isOpen: (workflowId: string) => Promise<boolean>) {
  async function actionFrom(source: ActionSource, taskId: string, index: number): Promise<Action> {
    if ('action' in source) return source.action;
    if ('decision' in source) return actionOf(source.decision, index);
    if ('actionId' in source) return rl.readAction(source.actionId);
    const { solution } = await rl.tasks.get(taskId);
    return { calls: [{ id: 'solution', name: toolName, command: solution?.command }] };
  }

  return {
    /** Waits while another workflow has the claim. Effect: if the answer is `yours`, this one has it. */
    async claimBaseline(plan: TaskPlan, workflowId: string): Promise<Baseline | 'yours'> {
      for (let round = 0; ; round++) {
        const answer = await rl.baselines.claim(plan, workflowId, isOpen);
        if (answer !== 'taken') return answer;
        await sleep(backoffMs(round, 250, 5000), undefined, { signal: Context.current().cancellationSignal });
      }
    },

    /** Effect: the claim is gone, and the baseline, if there is one, is remembered. */
    settleBaseline: (plan: TaskPlan, workflowId: string, baseline: Baseline | null) =>
      rl.baselines.settle(plan, workflowId, baseline ?? undefined),

    /** Changes nothing. Whether the step that follows the path is in the store. */
    hasStep: async (path: Path) => (await rl.steps.find(path, path.length)) !== undefined,

    /** Effect: the step that its guest did not outlive is in the store, so that a trainer sees what earned the reward. */
    async recordFatalStep(taskId: string, path: Path, source: ActionSource): Promise<void> {
      if (await rl.steps.find(path, path.length)) return;
      const action = await actionFrom(source, taskId, path.length);
      const unseen = { ...nothingRun, output: '[the sandbox went down]', exitCode: 255 };
      await rl.steps.append(
        path,
        action,
        action.calls.map(() => unseen),
      );
    },
  };
}
