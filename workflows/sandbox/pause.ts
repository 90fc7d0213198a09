/**
 * A pause, and the resume that undoes it.
 *
 * 1. The API sends the update `pause`, which waits for its turn.
 * 2. The host stops the VM and makes a snapshot of it (host/snapshots/capture-vm.ts). No memory is copied: the stopped
 *    VMM, now the "holder", keeps what had changed. But after a checkpoint in place, a small dirty set is copied as it
 *    was then. A VMM that cannot be a holder dumps its memory first: one that booted and was not restored, or an untried
 *    release of Firecracker. And a `diskOnly` pause syncs the guest's files and drops its memory, so that a resume boots.
 * 3. If that fails, the VM runs on, or is recovered as a lost one if it cannot be thawed. Otherwise the sandbox is
 *    `paused`, with the snapshot as its checkpoint, and the turn is over.
 * 4. In the background the host writes the holder's memory to its disk, ends the holder, and uploads the snapshot.
 * 5. The caller is answered once the snapshot is as safe as `wait` asks: `held` after step 3, `local` once it is on
 *    the host's disk, `durable` once it is in the store. The default is `held`, so a pause that has been answered may
 *    still be only in its host's memory.
 */
import { getExternalWorkflowHandle, patched } from '@temporalio/workflow';
import { ignore } from '../../domain/async.js';
import { sandboxNotFound } from '../../domain/errors.js';
import type { SnapshotRef } from '../../domain/fleet/machine.js';
import { alreadyRunning, type ConnectRequest, type PauseRequest } from '../../domain/sandbox/sandbox.js';
import { newId } from '../shared/ids.js';
import { timeoutOfRequest } from '../shared/requests.js';
import { sandboxResumedSignal } from '../shared/signals.js';
import { awaitSaved, capture } from './capture.js';
import type { RestoreOptions } from './recovery.js';
import type { Sandbox } from './sandbox.js';

export async function pause(sandbox: Sandbox, request: PauseRequest): Promise<SnapshotRef> {
  const snapshot = await sandbox.operate(() => pauseInTurn(sandbox, request));
  await awaitSaved(sandbox, snapshot, request.wait);
  return snapshot;
}

export async function pauseInTurn(sandbox: Sandbox, request: Omit<PauseRequest, 'wait'>): Promise<SnapshotRef> {
  const { snapshot } = await capture(sandbox, {
    operationId: request.operationId,
    summary: 'Pause',
    stopsTo: 'pause',
    named: request.keep,
    diskOnly: request.diskOnly,
    requireHealthyGuest: request.requireHealthyGuest,
    requireIdleMs: request.requireIdleMs,
  });
  if (sandbox.quota.applies) await sandbox.quota.giveBack([sandbox.ledger.spec.sandboxId]);
  return snapshot;
}

/** Restores a paused sandbox from its checkpoint, by preference on the host that has it. A running one only lives longer. */
export function connect(sandbox: Sandbox, request: ConnectRequest): Promise<{ resumed: boolean }> {
  return sandbox.operate(() => connectInTurn(sandbox, { ...request, timeoutMs: timeoutOfRequest(request) }));
}

async function restoreWithinQuota({ ledger, quota, recovery }: Sandbox, options: RestoreOptions): Promise<void> {
  const own = [ledger.spec.sandboxId];
  await quota.take(own);
  await recovery.restore(options).catch(async (error: unknown) => {
    await quota.giveBack(own);
    throw error;
  });
}

const resume = (sandbox: Sandbox, options: RestoreOptions): Promise<void> =>
  sandbox.quota.applies ? restoreWithinQuota(sandbox, options) : sandbox.recovery.restore(options);

async function connectInTurn(sandbox: Sandbox, request: ConnectRequest): Promise<{ resumed: boolean }> {
  const { ledger } = sandbox;
  const { sandboxId, keeperId } = ledger.spec;
  const { onlyIf } = request;
  const isPaused = ledger.status.state === 'paused';
  if (onlyIf && (onlyIf === 'paused') !== isPaused && patched('connect-only-if')) {
    throw onlyIf === 'paused' ? alreadyRunning(sandboxId) : sandboxNotFound(sandboxId, 'it is paused');
  }

  if (!isPaused) {
    const endAt = Date.now() + request.timeoutMs;
    if (endAt > ledger.status.endAt) ledger.change({ endAt });
    return { resumed: false };
  }

  // An episode's sandbox that somebody else resumes must not time out under the episode, which is told.
  const isVisit = keeperId !== undefined && !request.isFromKeeper;
  const timeoutMs = isVisit ? Math.max(request.timeoutMs, ledger.input.timeoutMs) : request.timeoutMs;
  if (request.reboot && !ledger.status.pause?.diskOnly) {
    // Files may exist only in the guest's memory, so it runs once more to write them out.
    await resume(sandbox, { timeoutMs });
    await pauseInTurn(sandbox, { operationId: newId(), diskOnly: true });
  }
  // The API may have known an earlier pause, on another host.
  const hinted = request.hinted?.hostId === ledger.status.checkpoint?.hostId ? request.hinted : undefined;
  await resume(sandbox, { timeoutMs, hinted });
  if (isVisit) await getExternalWorkflowHandle(keeperId).signal(sandboxResumedSignal).catch(ignore);
  return { resumed: true };
}
