/**
 * The life of one generation of a host, and what happens when it is lost. Its states are in domain/fleet/states.ts.
 *
 * 1. A host may run VMs only while it has a lease: for one lease's length after Temporal or the store last said that it
 *    is not revoked (host/cluster/lease.ts). When that lapses, its storage daemon freezes them.
 * 2. This workflow, which the host starts as it joins, watches its reports in the store. When they stop, and another
 *    host could take its sandboxes, it pings the host through Temporal.
 * 3. With no answer either way, it revokes the lease in both places, and waits one out. The VMs have then stopped,
 *    even if the host is only cut off. So no sandbox ever runs twice.
 * 4. It marks the generation as lost, and signals each sandbox that was awake there. That sandbox's own workflow
 *    (sandbox/recovery.ts) restores it on another host from its newest checkpoint in the store, and what it did since
 *    is gone. A fork's birth counts as one. With none it fails, and periodic checkpoints are off by default.
 *    A paused sandbox is not told. It meets the loss when it resumes, and then fares the same way.
 *    An episode discards its sandbox, and goes back to a checkpoint of its own (episode/recovery.ts).
 * 5. A host that comes back learns that it was revoked, ends its VMs, and joins as a new generation with a new watch.
 */
import { continueAsNew, sleep, startChild, upsertMemo, workflowInfo } from '@temporalio/workflow';
import type { HostLease } from '../../domain/sandbox/sandbox.js';
import { hostWorkflowId } from '../../domain/temporal/names.js';
import { localRead, onHostWithin, retried } from '../shared/activity-options.js';
import { ignoreUnlessCancelled } from '../shared/failures.js';
import { maxEventsPerRun } from '../shared/runs.js';

export const probesPerLease = 4;
/** Half a lease of these, and half a lease for the ping. */
const silencesBeforePing = probesPerLease / 2;
/** Allows for clocks that tick at slightly different rates, and for the time that freezing takes. */
const leaseMargin = 1.1;
/** In leases. Sandboxes that were being born when the host went show up late. */
const announcementGaps = [0.25, 1, 4, 16];

export interface WatchInput extends HostLease {
  /** What a takeover waits out. The watch's memo says it too, and the host never grants itself more. */
  readonly leaseMs: number;
}

/** Silence is counted in probes that reached the store, so an outage of it or of Temporal is never held against a host. */
export async function watchHost(input: WatchInput): Promise<'superseded' | 'lost'> {
  const { hostId, generation } = input;
  const probe = (isSilent: boolean) => localRead.probeHost(hostId, isSilent, generation).catch(ignoreUnlessCancelled);
  // The pace follows the host's setting. The lease only rises, since what the host has granted itself may still last.
  let paceMs = input.leaseMs;
  let leaseMs = input.leaseMs;
  let lastBeat: number | undefined;
  let silences = 0;

  for (;;) {
    if (workflowInfo().historyLength > maxEventsPerRun.watchHost) {
      await continueAsNew<typeof watchHost>({ ...input, leaseMs });
    }
    const seen = await probe(silences + 1 >= silencesBeforePing);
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
    // `removeHost` has revoked it.
    if (seen?.isRevoked) break;

    silences = seen && seen.beat === lastBeat ? silences + 1 : 0;
    lastBeat = seen?.beat;
    // With no other host to go to, revoking would only destroy VMs that may yet come back.
    const hasFailoverHost = seen?.hasHeir;
    if (silences >= silencesBeforePing && hasFailoverHost) {
      if (await answersPing({ ...input, leaseMs: paceMs })) silences = 0;
      else if ((await probe(false))?.beat === lastBeat) break;
    }
    await sleep(Math.round(paceMs / probesPerLease));
  }

  await takeOver({ ...input, leaseMs });
  return 'lost';
}

/** `recordVerdict` writes the host's standing. Histories have that name, and `hasHeir` above. */
async function takeOver({ hostId, generation, leaseMs }: WatchInput): Promise<void> {
  upsertMemo({ revoked: true });
  await retried.recordVerdict(hostId, { revokedGeneration: generation });
  await sleep(Math.round(leaseMs * leaseMargin));

  await retried.recordVerdict(hostId, { lostGeneration: generation });
  await retried.announceHostLoss({ hostId, generation });
  for (const leases of announcementGaps) {
    await sleep(Math.round(leases * leaseMs));
    await retried.announceHostLoss({ hostId, generation });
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
