import { CancellationScope, patched, sleep } from '@temporalio/workflow';
import { backoffMs, ignore } from '../../domain/async.js';
import { hasType } from '../../domain/errors.js';
import { localRead, localWrite } from '../shared/activity-options.js';
import type { SandboxLedger } from './ledger.js';

/** Keeps the history of a sandbox that waits within bounds. */
const longestWaitMs = 6 * 3600_000;

/** A sandbox counts against its team's quota from just before it gets a VM until it is paused or has ended. */
export class Quota {
  constructor(private readonly ledger: SandboxLedger) {}

  get applies(): boolean {
    return this.ledger.status.enrolment?.isCounted === true && patched('quota');
  }

  /** For sandboxes of this one's size: itself, or its children. */
  take(sandboxIds: readonly string[]): Promise<void> {
    const { team, machine } = this.ledger.spec;
    return localRead.takeQuota({ team, sandboxIds, cpuCount: machine.cpuCount, memoryMb: machine.memoryMb });
  }

  async takeForStart(): Promise<void> {
    const { spec, input } = this.ledger;
    const deadline = Date.now() + (input.waitsForQuota ? Math.min(input.pacing.queueMs, longestWaitMs) : 0);
    for (let round = 0; ; round++) {
      try {
        return await this.take([spec.sandboxId]);
      } catch (error) {
        if (!hasType(error, 'QuotaExceeded', 'Unavailable', 'Busy') || Date.now() >= deadline) throw error;
      }
      await sleep(Math.ceil(backoffMs(round, 250, 20_000) * (0.5 + Math.random())));
    }
  }

  /** What a failure here leaves counted is dropped when a later start is refused (activities/teams.ts). */
  async giveBack(sandboxIds: readonly string[]): Promise<void> {
    const { team } = this.ledger.spec;
    await CancellationScope.nonCancellable(() => localWrite.giveQuotaBack({ team, sandboxIds })).catch(ignore);
  }
}
