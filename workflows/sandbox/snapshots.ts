/** Checkpoints, named snapshots, and going back to one. The sandbox runs on after each. */
import { patched } from '@temporalio/workflow';
import { CoppiceError, hasType, problemOf } from '../../domain/errors.js';
import type { SnapshotRef } from '../../domain/fleet/machine.js';
import type { CheckpointRequest, SnapshotRequest, SnapshotResult } from '../../domain/sandbox/sandbox.js';
import { localWrite, retriedFor } from '../shared/activity-options.js';
import { awaitSaved, capture } from './capture.js';
import type { Sandbox } from './sandbox.js';

const catalogWaitMs = 15_000;

export async function checkpoint(sandbox: Sandbox, request: CheckpointRequest): Promise<SnapshotRef> {
  const { operationId, keep, wait } = request;
  const taken = await sandbox.operate(() => checkpointInTurn(sandbox, operationId, keep));
  await awaitSaved(sandbox, taken, wait);
  return taken;
}

export async function checkpointInTurn(sandbox: Sandbox, operationId: string, keep?: boolean): Promise<SnapshotRef> {
  const outcome = await capture(sandbox, { operationId, summary: 'Checkpoint', named: keep });
  return outcome.snapshot;
}

/** A checkpoint that becomes a template's build, so that sandboxes can be created from it by name. */
export async function snapshot(sandbox: Sandbox, request: SnapshotRequest): Promise<SnapshotResult> {
  const result = await sandbox.operate(() => sandbox.ledger.once(request, () => snapshotInTurn(sandbox, request)));
  await awaitSaved(sandbox, result.snapshot, request.wait);
  return result;
}

async function snapshotInTurn(sandbox: Sandbox, request: SnapshotRequest): Promise<SnapshotResult> {
  const { operationId, target, buildId, replaces } = request;
  const { spec, input } = sandbox.ledger;
  const event = { kind: 'checkpointed' } as const;
  const { snapshot } = await capture(sandbox, { operationId, summary: 'Snapshot', event, named: true });
  if (replaces) await sandbox.placer.awaitDurable(snapshot);

  const defaults = spec.mounts ? { ...input.defaults, hadMounts: true } : input.defaults;
  const build = { buildId, snapshot, machine: spec.machine, defaults, sandboxId: spec.sandboxId };
  const addWithRetries = () => retriedFor(Math.round(catalogWaitMs * input.pacing.timeScale)).addBuild(target, build);
  try {
    if (patched('add-build-locally')) await localWrite.addBuild(target, build).catch(addWithRetries);
    else await addWithRetries();
  } catch (error) {
    if (hasType(error, 'BadRequest')) throw error;
    throw new CoppiceError('Unavailable', `The snapshot could not be named. ${problemOf(error).message}`);
  }
  return { snapshot, target };
}

/** The VM is replaced on its own host, which ends the old one only once it has the snapshot. */
export async function rollback(sandbox: Sandbox, to: SnapshotRef): Promise<undefined> {
  await sandbox.operate(async () => {
    sandbox.requireRunning();
    const placement = await sandbox.placer.replace(to);
    sandbox.ledger.change({ placement, checkpoint: { ...to, hostId: placement.hostId } });
  });
}
