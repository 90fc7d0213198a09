/** What every watch of a host has in common, whichever release started it. */
import { sleep, startChild, upsertMemo } from '@temporalio/workflow';
import type { HostLease } from '../../domain/sandbox/sandbox.js';
import { hostWorkflowId } from '../../domain/temporal/names.js';
import { fleetControl, localRead, onHostWithin } from '../shared/activity-options.js';
import { ignoreUnlessCancelled } from '../shared/failures.js';
import type { watchHost } from './workflow.js';

export const probesPerLease = 4;
/** Half a lease of these, and half a lease for the ping. */
export const silencesBeforePing = probesPerLease / 2;
/** Allows for clocks that tick at slightly different rates, and for the time that freezing takes. */
const leaseMargin = 1.1;
/** In leases. Sandboxes that were being born when the host went show up late. */
const announcementGaps = [0.25, 1, 4, 16];

export interface WatchInput extends HostLease {
  /** What a takeover waits out. The watch's memo says it too, and the host never grants itself more. */
  readonly leaseMs: number;
}

/** Gives nothing if the store does not answer. */
export const probe = ({ hostId, generation }: HostLease, isSilent: boolean) =>
  localRead.probeHost(hostId, isSilent, generation).catch(ignoreUnlessCancelled);

export const waitOutLease = (leaseMs: number): Promise<void> => sleep(Math.round(leaseMs * leaseMargin));

/** `recordVerdict` writes the host's standing. Histories have that name, and a probe's `hasHeir`. */
export async function takeOver(
  { hostId, generation, leaseMs }: WatchInput,
  awaitLapse: () => Promise<void>,
): Promise<void> {
  upsertMemo({ revoked: true });
  await fleetControl.recordVerdict(hostId, { revokedGeneration: generation });
  await awaitLapse();

  await fleetControl.recordVerdict(hostId, { lostGeneration: generation });
  await fleetControl.announceHostLoss({ hostId, generation });
  for (const leases of announcementGaps) {
    await sleep(Math.round(leases * leaseMs));
    await fleetControl.announceHostLoss({ hostId, generation });
  }
}

export async function answersPing({ hostId, leaseMs }: WatchInput): Promise<boolean> {
  try {
    await onHostWithin(hostId, Math.round(leaseMs / 2)).ping();
    return true;
  } catch (error) {
    ignoreUnlessCancelled(error);
    return false;
  }
}

export async function startWatch(watch: WatchInput, reuse: 'REJECT_DUPLICATE' | 'ALLOW_DUPLICATE'): Promise<void> {
  await startChild<typeof watchHost>('watchHost', {
    workflowId: hostWorkflowId(watch.hostId, watch.generation),
    args: [watch],
    memo: { leaseMs: watch.leaseMs },
    parentClosePolicy: 'ABANDON',
    workflowIdReusePolicy: reuse,
  }).catch(ignoreUnlessCancelled);
}
