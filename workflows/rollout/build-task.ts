import { CancellationScope, condition, ParentClosePolicy, startChild, workflowInfo } from '@temporalio/workflow';
import type { BuildTaskInput, BuildTurn } from '../../domain/rl/messages.js';
import type { BuildRef } from '../../domain/templates/build.js';
import { buildWorkflowId } from '../../domain/temporal/names.js';
import { rlControl } from '../shared/activity-options.js';
import { reasonOf, toFailure } from '../shared/failures.js';
import { reportToRollout } from '../shared/signals.js';
import type { buildTemplate } from '../templates/workflow.js';

/** Runs the deferred builds of one task of a rollout, each within its time, or waits for whoever is running them. */
export async function buildTask(input: BuildTaskInput): Promise<void> {
  const { rolloutId } = input;
  try {
    const failedBuild = await buildAll(input);
    await reportToRollout(rolloutId, failedBuild ? { error: 'The build failed', failedBuild } : {});
  } catch (error) {
    await reportToRollout(rolloutId, { error: reasonOf(error) });
    throw toFailure(error);
  }
}

/** Returns the build that failed, if one did. */
async function buildAll(input: BuildTaskInput): Promise<BuildRef | undefined> {
  const { workflowId } = workflowInfo();
  const stop = { isAsked: false };
  const { cancelRequested } = CancellationScope.current();
  cancelRequested.catch(() => {
    stop.isAsked = true;
  });
  for (;;) {
    const turn = await CancellationScope.nonCancellable(() => rlControl.claimBuild(input, workflowId));
    if (turn.state === 'built') return undefined;
    if (turn.state === 'failed') return turn.build;
    if (turn.state === 'busy') await rlControl.awaitBuildTurn(input, workflowId);
    else await CancellationScope.nonCancellable(() => runBuild(turn, stop));
    if (stop.isAsked) await cancelRequested;
  }
}

/** Returns once the build has ended and its record says so. Call it where nothing cancels it. */
async function runBuild({ input, timeoutSeconds }: BuildTurn & { state: 'claimed' }, stop: { isAsked: boolean }) {
  const build = { templateId: input.templateId, buildId: input.buildId };
  const scope = new CancellationScope();
  const child = { hasEnded: false, hasFailed: false };
  const ending = scope
    .run(async () => {
      const handle = await startChild<typeof buildTemplate>('buildTemplate', {
        workflowId: buildWorkflowId(input.buildId),
        args: [input],
        parentClosePolicy: ParentClosePolicy.REQUEST_CANCEL,
      });
      await handle.result();
    })
    .catch(() => {
      child.hasFailed = true;
    })
    .finally(() => {
      child.hasEnded = true;
    });
  const isInTime = await condition(() => child.hasEnded || stop.isAsked, Math.ceil(1000 * timeoutSeconds));
  // Before the cancellation, since a record keeps the first reason that it is given.
  if (!isInTime) await rlControl.giveUpBuild(build, `It took more than ${timeoutSeconds} s (build_timeout_sec)`);
  if (!child.hasEnded) scope.cancel();
  await ending;
  if (child.hasFailed) await rlControl.giveUpBuild(build, "The build's workflow was terminated");
}
