/** Grades the kept episodes of a rollout that has ended again, a batch at a time. No policy is called. */
import {
  CancellationScope,
  executeChild,
  isCancellation,
  makeContinueAsNewFunc,
  upsertMemo,
  workflowInfo,
} from '@temporalio/workflow';
import type { RegradeBatch } from '../../activities/rl/regrades.js';
import { mapLimited } from '../../domain/async.js';
import type { RegradeInput } from '../../domain/rl/inspection-messages.js';
import type { Regrade } from '../../domain/rl/inspection.js';
import { rlControl } from '../shared/activity-options.js';
import { reasonOf, toFailure } from '../shared/failures.js';
import { isRunTooLong } from '../shared/runs.js';
import type { gradeEpisode } from './workflow.js';

async function regradeBatch({ regradeId, concurrency }: RegradeInput, batch: RegradeBatch, counts: Regrade) {
  const { total = 0 } = (workflowInfo().memo?.progress ?? {}) as { total?: number };
  counts.skipped += batch.skipped;
  await mapLimited(batch.episodes, concurrency, async ({ reward, outcome, ...episode }) => {
    try {
      const grade = await executeChild<typeof gradeEpisode>('gradeEpisode', {
        workflowId: `grade-${episode.episodeId}-${regradeId}`,
        args: [{ ...episode, regradeId }],
        workflowTaskTimeout: workflowInfo().taskTimeoutMs,
      });
      counts.regraded++;
      if (grade.reward !== reward || grade.outcome !== outcome) counts.changed++;
    } catch (error) {
      if (isCancellation(error)) return;
      counts.failed++;
      counts.error ??= reasonOf(error);
    }
    upsertMemo({ progress: { done: counts.regraded + counts.failed + counts.skipped, total } });
  });
}

export async function regradeRollout(input: RegradeInput): Promise<Regrade> {
  const { rolloutId, regradeId, carried } = input;
  const counts = { regraded: 0, changed: 0, skipped: 0, failed: 0, ...carried?.counts };
  let cursor = carried?.cursor ?? 0;
  try {
    do {
      const batch = await rlControl.planRegrade({ rolloutId, regradeId }, cursor);
      await regradeBatch(input, batch, counts);
      await CancellationScope.nonCancellable(() => rlControl.republishGroups(rolloutId, batch.positions));
      if (CancellationScope.current().consideredCancelled) await CancellationScope.current().cancelRequested;
      if (batch.cursor === batch.groupCount) return counts;
      cursor = batch.cursor;
    } while (!isRunTooLong('rollout'));
  } catch (error) {
    throw isCancellation(error) ? error : toFailure(error);
  } finally {
    await CancellationScope.nonCancellable(() => rlControl.recountRollout(rolloutId));
  }
  return makeContinueAsNewFunc<typeof regradeRollout>({ memo: workflowInfo().memo })({
    ...input,
    carried: { cursor, counts },
  });
}
