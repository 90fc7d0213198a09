import { hasType, problemOf } from '../../domain/errors.js';
import type { Logger } from '../../domain/process/log.js';
import type { CaptureOutcome } from '../../domain/sandbox/host-calls.js';
import type { ForkedChild } from '../../domain/sandbox/sandbox.js';
import type { StorageClient } from '../../storage/daemon/client.js';
import { sandboxPin } from '../../storage/daemon/protocol.js';
import type { CrashPoint } from '../crash-points.js';
import type { Fences } from '../sandboxes/fences.js';
import type { Sandboxes } from '../sandboxes/sandboxes.js';
import type { Starter } from '../sandboxes/starter.js';
import type { Vms } from '../vmm/vms.js';
import { type JournalEntry, snapshotIdOf } from './capture-journal.js';
import type { Taken } from './capture-vm.js';

export interface RestoreParts {
  readonly hostId: string;
  readonly sandboxes: Sandboxes;
  readonly starter: Starter;
  readonly vms: Vms;
  readonly storage: StorageClient;
  readonly fences: Fences;
  readonly crashPoint: CrashPoint;
  readonly log: Logger;
}

/** After a capture's commit: starts its children, and its source unless that runs already. May be repeated. */
export async function restoreAll(parts: RestoreParts, entry: JournalEntry, taken: Taken): Promise<CaptureOutcome> {
  parts.vms.dropDump(entry.source.vmId);
  const [sourceRuns, children] = await Promise.all([
    taken.hasRunOn || restoreSource(parts, entry),
    Promise.all(entry.call.childIds.map((childId) => startChild(parts, entry, childId))),
  ]);
  const snapshot = { snapshotId: snapshotIdOf(entry), hostId: parts.hostId, takenAt: taken.takenAt };
  return { snapshot, sourceRuns, children };
}

/** A source that was not copied gets a new VMM like any child. That costs the same whatever is dirty, and empties its dirty set. */
async function restoreSource(parts: RestoreParts, { call, source }: JournalEntry): Promise<boolean> {
  const { sandboxes, starter, vms, fences, log } = parts;
  const sandbox = sandboxes.all().find(({ sandboxId }) => sandboxId === call.sandboxId);
  if (call.source === 'runs on') {
    try {
      sandboxes.checkPlacement(call);
      if (sandbox) {
        // In the same network, so that its connections last.
        sandbox.vm = await vms.restore(source.tenant, call.operationId, sandbox.slot);
        sandbox.onRunning();
        sandboxes.connect(sandbox);
      } else {
        await starter.launch(source.tenant, call.operationId);
      }
      return true;
    } catch (err) {
      log.warn({ err, sandboxId: call.sandboxId }, 'cannot restore the source of a capture');
    }
  }
  fences.raise(call.sandboxId, call.placement.epoch);
  if (sandbox) sandboxes.forget(sandbox);
  return false;
}

function startChild(parts: RestoreParts, entry: JournalEntry, sandboxId: string): Promise<ForkedChild> {
  const { call, source } = entry;
  const { sandboxes, starter, storage, crashPoint } = parts;
  return sandboxes.mutex.run(sandboxId, async () => {
    try {
      const own = { sandboxId, placement: { ...call.placement, epoch: 1 }, egress: call.egress, egressSequence: 0 };
      await starter.run({ ...source.tenant, ...own }, snapshotIdOf(entry), {
        learned: sandboxes.find(call.sandboxId)?.slot.learned,
      });
      crashPoint('capture-child-started');
      return { sandboxId, outcome: 'running' };
    } catch (error) {
      if (hasType(error, 'HostFull')) return { sandboxId, outcome: 'spilled' };
      await storage.call('unpin', sandboxPin(sandboxId));
      return { sandboxId, outcome: 'failed', problem: problemOf(error) };
    }
  });
}
