import { upsertMemo, workflowInfo } from '@temporalio/workflow';
import type { Probe } from '../../activities/fleet.js';
import { startWatch, type WatchInput } from './takeover.js';

/** What a watch learns from its probes about the length of a host's lease. */
export class WatchedLease {
  /** Follows the host's setting. */
  paceMs: number;
  /** Only rises, since what the host has granted itself may still last. */
  leaseMs: number;

  constructor(private readonly input: WatchInput) {
    this.paceMs = input.leaseMs;
    this.leaseMs = input.leaseMs;
  }

  note(seen: Probe | undefined): void {
    if (seen?.leaseMs === undefined) return;
    this.paceMs = seen.leaseMs;
    this.leaseMs = Math.max(this.leaseMs, seen.leaseMs);
    if (workflowInfo().memo?.leaseMs !== this.leaseMs) upsertMemo({ leaseMs: this.leaseMs });
  }

  /** The host starts its next generation's watch itself, but may die before it can. */
  handOver({ generation, leaseMs }: Probe): Promise<void> {
    if (generation === undefined) return Promise.resolve();
    return startWatch({ hostId: this.input.hostId, generation, leaseMs: leaseMs ?? this.leaseMs }, 'REJECT_DUPLICATE');
  }
}
