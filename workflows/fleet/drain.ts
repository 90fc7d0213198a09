import { sleep } from '@temporalio/workflow';
import type { DrainProgress } from '../../activities/control.js';
import { retried, retriedFor } from '../shared/activity-options.js';

const uploadWaitMs = 600_000;
const maxRounds = 10;

/** Stops placing sandboxes on a host, and has each that is there move itself (sandbox/move.ts). */
export async function drainHost(hostId: string): Promise<DrainProgress> {
  await retried.recordVerdict(hostId, { draining: true });
  // Until every copy of the fleet says so, and every choice of a host that an API made from an older one has lapsed.
  await sleep('2500 ms');
  let moved = 0;
  for (let round = 1; ; round++) {
    const progress = await retried.moveSandboxesOff(hostId);
    moved += progress.moved;
    // Sandboxes that forked meanwhile have left children behind.
    const mayHaveForked = progress.mayHaveForked ?? progress.moved > 0;
    if (mayHaveForked && round < maxRounds) continue;
    // Named snapshots belong to no sandbox, and must not be left behind either.
    if (progress.stuck.length === 0) await retriedFor(uploadWaitMs).requireAllDurable(hostId);
    return { moved, stuck: progress.stuck };
  }
}
