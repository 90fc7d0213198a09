import {
  continueAsNew,
  isCancellation,
  proxyActivities,
  sleep,
  startChild,
  upsertMemo,
  workflowInfo,
} from '@temporalio/workflow';
import type { DrainProgress } from '../../activities/control.js';
import type { Removed } from '../../activities/fleet.js';
import type { HostActivities } from '../../activities/host.js';
import { backoffMs } from '../../domain/async.js';
import { CoppiceError, hostIsAlive } from '../../domain/errors.js';
import type { HostLease } from '../../domain/sandbox/sandbox.js';
import { hostQueue, hostWorkflowId } from '../../domain/temporal/names.js';
import { eventually, quickly, withinMs } from '../shared/activity-options.js';
import { toFailure } from '../shared/failures.js';

const probesPerLease = 4;
/** Allows for clocks that tick at slightly different rates, and for the time that freezing takes. */
const leaseMargin = 1.1;
/** In leases. Sandboxes that were being born when the host went show up late. */
const announcementGaps = [0.25, 1, 4, 16];
const uploadWaitMs = 600_000;
const maxEventsPerRun = 2000;
/** About a day at the longest gap, and so more than the longest lease. */
const maxRemovalRounds = 1200;

export interface WatchInput extends HostLease {
  /** What a takeover waits out. The watch's memo says it too, and the host never grants itself more. */
  readonly leaseMs: number;
}

function unlessCancelled(error: unknown): undefined {
  if (isCancellation(error)) throw error;
  return undefined;
}

async function answersPing({ hostId, leaseMs }: WatchInput): Promise<boolean> {
  const host = proxyActivities<HostActivities>({
    taskQueue: hostQueue(hostId),
    scheduleToCloseTimeout: Math.round(leaseMs / 2),
    retry: { maximumAttempts: 1 },
  });
  return (await host.ping().then(() => true, unlessCancelled)) ?? false;
}

async function startWatch(watch: WatchInput, reuse: 'REJECT_DUPLICATE' | 'ALLOW_DUPLICATE'): Promise<void> {
  await startChild<typeof watchHost>('watchHost', {
    workflowId: hostWorkflowId(watch.hostId, watch.generation),
    args: [watch],
    memo: { leaseMs: watch.leaseMs },
    parentClosePolicy: 'ABANDON',
    workflowIdReusePolicy: reuse,
  }).catch(unlessCancelled);
}

async function takeOver({ hostId, generation, leaseMs }: WatchInput): Promise<void> {
  upsertMemo({ revoked: true });
  await eventually.recordVerdict(hostId, { revokedGeneration: generation });
  await sleep(Math.round(leaseMs * leaseMargin));
  await eventually.recordVerdict(hostId, { lostGeneration: generation });
  await eventually.announceHostLoss({ hostId, generation });
  for (const leases of announcementGaps) {
    await sleep(Math.round(leases * leaseMs));
    await eventually.announceHostLoss({ hostId, generation });
  }
}

/**
 * Watches one generation of one host, and takes its sandboxes over when it is silent both to the store and to
 * Temporal. Silence is counted in probes that reached the store, so an outage of either is never held against a host.
 */
export async function watchHost(input: WatchInput): Promise<'superseded' | 'lost'> {
  const { hostId, generation } = input;
  const probe = (isSilent: boolean) => quickly.probeHost(hostId, isSilent, generation).catch(unlessCancelled);
  // The pace follows the host's setting. The lease only rises, since what the host has granted itself may still last.
  let paceMs = input.leaseMs;
  let leaseMs = input.leaseMs;
  for (let lastBeat: number | undefined, silences = 0; ; await sleep(Math.round(paceMs / probesPerLease))) {
    if (workflowInfo().historyLength > maxEventsPerRun) await continueAsNew<typeof watchHost>({ ...input, leaseMs });
    const seen = await probe(silences + 1 >= probesPerLease / 2);
    if (seen && seen.generation !== generation) {
      // The host starts its next watch itself, but may die before it can.
      if (seen.generation !== undefined) {
        await startWatch({ hostId, generation: seen.generation, leaseMs: seen.leaseMs ?? leaseMs }, 'REJECT_DUPLICATE');
      }
      return 'superseded';
    }
    if (seen?.leaseMs !== undefined) {
      paceMs = seen.leaseMs;
      leaseMs = Math.max(leaseMs, seen.leaseMs);
      if (workflowInfo().memo?.leaseMs !== leaseMs) upsertMemo({ leaseMs });
    }
    if (seen?.isRevoked) break;
    silences = seen && seen.beat === lastBeat ? silences + 1 : 0;
    lastBeat = seen?.beat;
    // With no other host to go to, revoking would only destroy VMs that may yet come back.
    if (silences < probesPerLease / 2 || !seen?.hasHeir) continue;
    if (await answersPing({ ...input, leaseMs: paceMs })) silences = 0;
    else if ((await probe(false))?.beat === lastBeat) break;
  }
  await takeOver({ ...input, leaseMs });
  return 'lost';
}

/** Retires a dead host, even one whose sandboxes have nowhere to go. Its watch sees the verdict and takes it over. */
export async function removeHost(hostId: string): Promise<Removed> {
  try {
    const { watch, had, hasReport } = await eventually.describeDeadHost(hostId);
    if (await answersPing(watch)) throw hostIsAlive(hostId);
    await eventually.recordVerdict(hostId, { revokedGeneration: watch.generation, draining: false });
    for (let round = 0; !(await eventually.forgetHostIfLost(watch)); round++) {
      if (round === maxRemovalRounds) throw new CoppiceError('Unavailable', `Host ${hostId} was not taken over`);
      // Its watch may have been terminated.
      if (round === 0 && hasReport) await startWatch(watch, 'ALLOW_DUPLICATE');
      await sleep(Math.round(backoffMs(round / 8, watch.leaseMs / probesPerLease, 60_000)));
    }
    return had;
  } catch (error) {
    throw isCancellation(error) ? error : toFailure(error);
  }
}

/** Stops placing sandboxes on a host, and moves those it has. */
export async function drainHost(hostId: string): Promise<DrainProgress> {
  await eventually.recordVerdict(hostId, { draining: true });
  // Until every worker's copy of the fleet has the verdict.
  await sleep('1500 ms');
  for (let moved = 0, round = 1; ; round++) {
    const progress = await eventually.moveSandboxesOff(hostId);
    moved += progress.moved;
    // Sandboxes that forked meanwhile have left children behind.
    if ((progress.mayHaveForked ?? progress.moved > 0) && round < 10) continue;
    // Named snapshots belong to no sandbox, and must not be left behind either.
    if (progress.stuck.length === 0) await withinMs(uploadWaitMs).requireAllDurable(hostId);
    return { moved, stuck: progress.stuck };
  }
}
