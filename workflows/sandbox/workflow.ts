/**
 * The life of one sandbox. Its states are in domain/sandbox/states.ts, and its messages in domain/sandbox/messages.ts.
 *
 * Callers send updates, which take turns (updates.ts names the file for each). Between turns the sandbox does its own
 * chores (chores.ts): its first start, its recovery, periodic checkpoints and its timeout.
 */
import {
  allHandlersFinished,
  CancellationScope,
  condition,
  isCancellation,
  makeContinueAsNewFunc,
  patched,
  setHandler,
} from '@temporalio/workflow';
import type { SandboxInput, SandboxRecord } from '../../domain/sandbox/sandbox.js';
import { presentationOf } from '../../domain/sandbox/visibility.js';
import { retried } from '../shared/activity-options.js';
import { toFailure } from '../shared/failures.js';
import { isRunTooLong } from '../shared/runs.js';
import { enrolSignal, hostLostSignal, indexSignal, vmMissingSignal } from '../shared/signals.js';
import { SandboxChores } from './chores.js';
import { Sandbox } from './sandbox.js';
import { handleUpdates } from './updates.js';

export async function sandbox(input: SandboxInput): Promise<SandboxRecord> {
  const self = new Sandbox(input);
  const chores = new SandboxChores(self);
  const shouldStop = (): boolean => self.hasEnded || (isRunTooLong('sandbox') && !self.hasUnfinishedBusiness);

  handleUpdates(self);
  // A signal only raises a doubt. The next turn asks the host, and recovers the sandbox if its VM is gone.
  setHandler(vmMissingSignal, () => self.suspectLoss());
  setHandler(hostLostSignal, ({ hostId }) => {
    self.suspectLoss();
    self.hosts.interrupt(hostId);
  });
  setHandler(indexSignal, () => {
    // A worker of an earlier release may have had the signal, and done nothing.
    if (patched('index-on-signal')) self.ledger.index();
  });
  setHandler(enrolSignal, (enrolment) => {
    if (patched('enrol-on-signal')) self.ledger.change({ enrolment });
  });
  // A fork's child is born with its first event.
  for (const event of input.carried ? [] : (input.status?.events ?? [])) {
    self.reporter.report(self.ledger.record, event);
  }

  // It lives until it ends. When its history has grown long, it hands all that it knows to a new run.
  try {
    while (!self.hasEnded) {
      await self.entity.doChores(chores, shouldStop);
      self.isWindingDown = true;
      await condition(() => allHandlersFinished() && !self.isStartingChildren && self.reporter.isIdle);
      if (self.hasUnfinishedBusiness) continue;
      const { memo, typedSearchAttributes } = presentationOf(self.ledger.record, Date.now());
      await makeContinueAsNewFunc<typeof sandbox>({ memo, typedSearchAttributes })(self.ledger.nextRun());
    }
  } catch (error) {
    if (!isCancellation(error) && !CancellationScope.current().consideredCancelled) throw error;
    await self.end('kill', 'its workflow was cancelled');
  }

  // It has ended. Its record joins the fork tree's lineage, unless it never started: then the workflow fails.
  return CancellationScope.nonCancellable(async () => {
    if (!self.startFailure) await retried.recordEnd(self.ledger.record);
    await condition(() => allHandlersFinished() && self.reporter.isIdle);
    if (self.startFailure) throw toFailure(self.startFailure);
    return self.ledger.record;
  });
}
