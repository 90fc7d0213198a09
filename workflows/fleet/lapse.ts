import { defineSignal, setHandler, sleep } from '@temporalio/workflow';
import type { Probe } from '../../activities/fleet.js';
import { ignore } from '../../domain/async.js';
import type { Silence, WatchSignals } from '../../domain/fleet/fleet.js';
import type { HostLease } from '../../domain/sandbox/sandbox.js';
import { probe, waitOutLease } from './takeover.js';

/** The host leaves as much again unused (host/cluster/lease.ts). */
const marginAfterReport = 1.05;

/**
 * Knows when a revoked lease has lapsed. That is a lease after the revocation, unless the host's last renewal is known.
 *
 * A host that renews by report writes its report, then reads its standing, and counts its lease from before the write. The
 * watch writes the revocation, then reads the report. So if that is still the one that fell silent, the host has had no
 * later renewal through the store and will get none. In the same way it tells this workflow before it takes a renewal
 * from the memo. Only lengths of time are compared, never two clocks.
 */
export class Lapse {
  /** What the host told an earlier run is not known, so only a report from after this one's first probe counts. */
  #firstBeat: number | undefined;
  #sinceReport: { readonly beat: number; readonly leaseMs: number; readonly timer: Promise<void> } | undefined;
  readonly #renewalsThroughTemporal = new Set<string>();

  constructor(private readonly lease: HostLease) {
    setHandler(defineSignal<[WatchSignals['renewsThroughTemporal']]>('renewsThroughTemporal'), ({ token, isOver }) => {
      if (isOver) this.#renewalsThroughTemporal.delete(token);
      else this.#renewalsThroughTemporal.add(token);
    });
  }

  noteProbe(seen: Probe | undefined): void {
    this.#firstBeat ??= seen?.beat;
  }

  noteSilence({ beat, quietMs }: Silence, leaseMs: number): void {
    if (this.#firstBeat === undefined || beat === this.#firstBeat || beat === this.#sinceReport?.beat) return;
    const timer = sleep(Math.max(1, Math.ceil(leaseMs * marginAfterReport - quietMs)));
    timer.catch(ignore);
    this.#sinceReport = { beat, leaseMs, timer };
  }

  /** Call once the revocation is in the memo and in the store. */
  async await(leaseMs: number): Promise<void> {
    const since = this.#sinceReport;
    const last = since?.leaseMs === leaseMs ? await probe(this.lease, false) : undefined;
    const isLastRenewal =
      last?.renewsByReport && last.generation === this.lease.generation && last.beat === since?.beat;
    await (isLastRenewal && this.#renewalsThroughTemporal.size === 0 ? since?.timer : waitOutLease(leaseMs));
  }
}
