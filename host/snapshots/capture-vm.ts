/**
 * How a running VM becomes a snapshot. A pause, a checkpoint, a fork and each step of a build all do it this way.
 *
 * For a sandbox, `Captures` surrounds it with these steps:
 *
 * 1. Wait until the host may have another holder, and write the call in the journal.
 * 2. `captureVm`. If it fails the VM is thawed, and nothing has happened.
 * 3. Unless this is a pause, let the source run on: in place if its changes were copied, and otherwise in a new VMM
 *    that is restored from the snapshot, as each child of a fork is meanwhile.
 * 4. Write the outcome in the journal, and hand the snapshot's pins to the `Uploader`.
 */
import type { Machine } from '../../domain/fleet/machine.js';
import type { timed } from '../../domain/process/metrics.js';
import type { StorageClient } from '../../storage/daemon/client.js';
import { type Captured, type CaptureRequest, namedPin, type Pin } from '../../storage/daemon/protocol.js';
import type { CrashPoint } from '../crash-points.js';
import type { Guest } from '../guest/guest.js';
import type { Vms } from '../vmm/vms.js';

export interface CaptureVmParts {
  readonly vms: Vms;
  readonly storage: StorageClient;
}

export interface RunningVm {
  readonly vmId: string;
  readonly machine: Machine;
  readonly guest: Guest;
}

export interface NewSnapshot {
  readonly snapshotId: string;
  /** The time of an earlier snapshot, than which this one must seem newer. */
  readonly follows?: number;
  readonly copying?: Pick<CaptureRequest, 'copiesUpToMb' | 'runsOn'>;
  /** Leaves out the memory, so that a restore boots. */
  readonly diskOnly?: boolean;
  /** Who owns it from its first moment, by the name of each pin. */
  readonly pinsAt: (takenAt: number) => Record<string, Pin>;
}

export interface Taken extends Captured {
  readonly takenAt: number;
}

/** Only a sandbox's capture has these: a build's would skew the metrics, and use up a test's crash point. */
export interface Probes {
  readonly timed: typeof timed;
  readonly crashPoint: CrashPoint;
}

const noProbes: Probes = { timed: (_stage, work) => work, crashPoint: () => undefined };

/**
 * Needs: room for a holder, unless only the disk is kept.
 * Effect: the snapshot can be restored on this host, and the VMM belongs to the storage daemon, or is frozen in place.
 * On failure: there is no snapshot, and the VM may be frozen. The caller thaws or removes it.
 */
export async function captureVm(
  { vms, storage }: CaptureVmParts,
  { vmId, machine, guest }: RunningVm,
  { snapshotId, follows = 0, copying, diskOnly, pinsAt }: NewSnapshot,
  probes = noProbes,
): Promise<Taken> {
  // The session with the agent resumes after a restore, so running commands lose no output.
  guest.detach();

  // Stops the guest and saves its device state. Its memory stays in the stopped VMM, where the driver can do that.
  const frozen = await probes.timed('freeze', vms.driver.freeze(vms.handle(vmId, machine)));
  const kept = diskOnly ? { deviceState: '' } : frozen;

  // Checkpoints are ordered by their time, so it must rise even if the clock steps back.
  const takenAt = Math.max(Date.now(), follows + 1);
  probes.crashPoint('capture-frozen');

  // The pages that it had mapped are read ahead for the snapshot's first VM.
  if (!diskOnly) void vms.workingSets.note(snapshotId, frozen.memory);

  // The commit. If little is dirty, the daemon copies what has changed. Otherwise it seals the disk, and keeps the
  // stopped VMM as the holder of the dirty pages, which it offloads to a file in the background.
  const request = {
    ...kept,
    ...copying,
    vmId,
    snapshotId,
    takenAt,
    machine: vms.takenHere(machine),
    pins: pinsAt(takenAt),
  };
  const captured = await probes.timed('capture', storage.call('capture', request));
  probes.crashPoint('capture-taken');
  return { takenAt, inPlace: captured?.inPlace ?? false };
}

/** For a template's VM, which has no journal and is not restored. The snapshot gets a named pin. */
export async function captureTemplateVm(parts: CaptureVmParts, vm: RunningVm, snapshotId: string): Promise<number> {
  await parts.storage.call('awaitHolderRoom');
  const { takenAt } = await captureVm(parts, vm, {
    snapshotId,
    pinsAt: (time) => ({ [namedPin(snapshotId)]: { snapshotId, takenAt: time, publish: true } }),
  });
  parts.vms.dropDump(vm.vmId);
  return takenAt;
}
