import { isCancellation, sleep } from '@temporalio/workflow';
import type { Removed } from '../../activities/fleet.js';
import { backoffMs } from '../../domain/async.js';
import { CoppiceError, hostIsAlive } from '../../domain/errors.js';
import { retried } from '../shared/activity-options.js';
import { toFailure } from '../shared/failures.js';
import { answersPing, probesPerLease, startWatch } from './takeover.js';

/** About a day at the longest gap, and so more than the longest lease. */
const maxRounds = 1200;

/** Retires a dead host, even one whose sandboxes have nowhere to go. Its watch sees it revoked, and takes it over. */
export async function removeHost(hostId: string): Promise<Removed> {
  try {
    const { watch, had, hasReport } = await retried.describeDeadHost(hostId);
    if (await answersPing(watch)) throw hostIsAlive(hostId);
    await retried.recordVerdict(hostId, { revokedGeneration: watch.generation, draining: false });
    for (let round = 0; ; round++) {
      if (await retried.forgetHostIfLost(watch)) return had;
      if (round === maxRounds) throw new CoppiceError('Unavailable', `Host ${hostId} was not taken over`);
      // Its watch may have been terminated.
      if (round === 0 && hasReport) await startWatch(watch, 'ALLOW_DUPLICATE');
      await sleep(Math.round(backoffMs(round / 8, watch.leaseMs / probesPerLease, 60_000)));
    }
  } catch (error) {
    throw isCancellation(error) ? error : toFailure(error);
  }
}
