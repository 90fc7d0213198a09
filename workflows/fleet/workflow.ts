/**
 * The life of one generation of a host, and what happens when it is lost. Its states are in domain/fleet/states.ts.
 *
 * 1. A host may run VMs only while it has a lease: for one lease's length after Temporal or the store last said that it
 *    is not revoked (host/cluster/lease.ts). When that lapses, its storage daemon freezes them.
 * 2. This workflow, which the host starts as it joins, sleeps while the host reports. The survey of the fleet
 *    (activities/survey.ts) wakes it when the reports stop. It then pings the host through Temporal.
 * 3. With no answer either way, and another host that could take its sandboxes, it revokes the lease in both places,
 *    and waits until that has lapsed. The VMs have then stopped, even if the host is only cut off. So no sandbox ever
 *    runs twice.
 * 4. It marks the generation as lost, and signals each sandbox that was awake there. That sandbox's own workflow
 *    (sandbox/recovery.ts) restores it on another host from its newest checkpoint in the store, and what it did since
 *    is gone. A fork's birth counts as one. With none it fails, and periodic checkpoints are off by default.
 *    A paused sandbox is not told. It meets the loss when it resumes, and then fares the same way.
 *    An episode discards its sandbox, and goes back to a checkpoint of its own (episode/recovery.ts).
 * 5. A host that comes back learns that it was revoked, ends its VMs, and joins as a new generation with a new watch.
 */
import { condition, continueAsNew, defineSignal, patched, setHandler, workflowInfo } from '@temporalio/workflow';
import type { Silence, WatchSignals } from '../../domain/fleet/fleet.js';
import { maxEventsPerRun } from '../shared/runs.js';
import { Lapse } from './lapse.js';
import { pollHost } from './polling-watch.js';
import { answersPing, probe, probesPerLease, silencesBeforePing, takeOver, type WatchInput } from './takeover.js';
import { WatchedLease } from './watched-lease.js';

/** Silence is counted in probes that reached the store, so an outage of it or of Temporal is never held against a host. */
export async function watchHost(input: WatchInput): Promise<'superseded' | 'lost'> {
  if (!patched('woken-by-survey')) return pollHost(input);
  const lease = new WatchedLease(input);
  let lastBeat: number | undefined;
  let silences = 0;

  const lapse = new Lapse(input);
  const news: { isNew: boolean; silence?: Silence } = { isNew: false };
  setHandler(defineSignal<[WatchSignals['look']]>('look'), (silence) => {
    news.isNew = true;
    if (!silence) return;
    news.silence = silence;
    lapse.noteSilence(silence, lease.leaseMs);
  });

  for (;;) {
    if (workflowInfo().historyLength > maxEventsPerRun.watchHost) {
      await continueAsNew<typeof watchHost>({ ...input, leaseMs: lease.leaseMs });
    }
    const { silence } = news;
    Object.assign(news, { isNew: false, silence: undefined });
    if (silence) {
      lastBeat = silence.beat;
      silences = silencesBeforePing;
    }
    const seen = await probe(input, silences + 1 >= silencesBeforePing);
    if (seen && seen.generation !== input.generation) {
      await lease.handOver(seen);
      return 'superseded';
    }
    lease.note(seen);
    // `removeHost` has revoked it.
    if (seen?.isRevoked) break;

    lapse.noteProbe(seen);
    // Only a report that can be read has a lease.
    const hasReported = seen?.leaseMs !== undefined && lastBeat !== undefined && seen.beat !== lastBeat;
    silences = seen && seen.beat === lastBeat ? silences + 1 : 0;
    lastBeat = seen?.beat ?? lastBeat;
    // With no other host to go to, revoking would only destroy VMs that may yet come back.
    if (silences >= silencesBeforePing && (silence ?? seen?.hasHeir)) {
      if (await answersPing({ ...input, leaseMs: lease.paceMs })) silences = 0;
      else {
        const last = await probe(input, true);
        if (last?.hasHeir && last.beat === lastBeat) break;
      }
    }
    if (hasReported) await condition(() => news.isNew);
    else await condition(() => news.isNew, Math.round(lease.paceMs / probesPerLease));
  }

  await takeOver({ ...input, leaseMs: lease.leaseMs }, () => lapse.await(lease.leaseMs));
  return 'lost';
}
