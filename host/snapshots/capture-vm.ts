/**
 * How a running VM becomes a snapshot. A pause, a checkpoint, a fork and each step of a build all do it this way.
 *
 * For a sandbox, `Captures` surrounds it with these steps:
 *
 * 1. Wait until the host may have another holder, unless a copy will do, and write the call in the journal.
 * 2. `captureVm`, within which a source that has little dirty runs on in place. If it fails the VM is thawed, and
 *    nothing has happened.
 * 3. Restore from the new snapshot whoever else should run, each in a new VMM: a fork's children, and a source that
 *    had too much dirty (capture-restores.ts).
 * 4. Write the outcome in the journal, and hand the snapshot's pins to the `Uploader`.
 */
import { CoppiceError, messageOf } from '../../domain/errors.js';
import type { Machine } from '../../domain/fleet/machine.js';
import type { timed } from '../../domain/process/metrics.js';
import type { StorageClient } from '../../storage/daemon/client.js';
import { namedPin, type Pin } from '../../storage/daemon/protocol.js';
import type { CrashPoint } from '../crash-points.js';
import type { Guest } from '../guest/guest.js';
import { privateMbOf } from '../memory-use.js';
import type { Frozen } from '../vmm/driver.js';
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
  /** Up to this much is copied during the freeze, which leaves no holder. */
  readonly copiesUpToMb?: number;
  /** Fails as `Busy` where it would leave a holder. */
  readonly onlyByCopy?: boolean;
  /** Lets the VM run on in place, as soon as it has been copied. Without this it never runs again. */
  readonly resume?: () => Promise<void>;
  /** Leaves out the memory, so that a restore boots. */
  readonly diskOnly?: boolean;
  /** Who owns it from its first moment, by the name of each pin. */
  readonly pinsAt: (takenAt: number) => Record<string, Pin>;
}

export interface Taken {
  readonly takenAt: number;
  /** Whether the VM has run on since, and so must not be restored from this snapshot. */
  readonly hasRunOn: boolean;
}

/** Only a sandbox's capture has these: a build's would skew the metrics, and use up a test's crash point. */
export interface Probes {
  readonly timed: typeof timed;
  readonly crashPoint: CrashPoint;
}

const noProbes: Probes = { timed: (_stage, work) => work, crashPoint: () => undefined };

/** Of a VMM's private memory, what may be its own: mostly the code that an emulator has translated. */
const vmmOwnMb = 640;

/** A daemon outlives workers, and one of an earlier release lacks the calls about held writes and about copies. */
export function ifDaemonIsOlder(error: unknown): undefined {
  if (!messageOf(error).endsWith('is not a function')) throw error;
  return undefined;
}

/** Rules out a large VM without a scan of its page table, and without stopping it. */
export const mayBeCopied = (pid: number | undefined, upToMb: number): boolean =>
  upToMb > 0 && privateMbOf(pid) <= upToMb + vmmOwnMb;

export const tooDirtyToCopy = (): CoppiceError => new CoppiceError('Busy', 'The VM has too much dirty to be copied');

async function tryToCopy(
  storage: StorageClient,
  vmId: string,
  memory: Frozen['memory'],
  { copiesUpToMb: upToMb = 0, diskOnly, resume }: NewSnapshot,
): Promise<boolean> {
  if (diskOnly || !('pid' in memory) || !mayBeCopied(memory.pid, upToMb)) return false;
  const request = { vmId, memory, upToMb, runsOn: resume !== undefined };
  return (await storage.call('copyChanges', request).catch(ifDaemonIsOlder)) ?? false;
}

/**
 * Needs: room for a holder, unless only the disk is kept or `onlyByCopy` is set.
 * Effect: the snapshot can be restored on this host, and the VM runs on in place, or its VMM is the storage daemon's.
 * On failure: there is no snapshot, and the VM may be frozen. The caller thaws or removes it.
 */
export async function captureVm(
  { vms, storage }: CaptureVmParts,
  { vmId, machine, guest }: RunningVm,
  snapshot: NewSnapshot,
  probes = noProbes,
): Promise<Taken> {
  const { snapshotId, follows = 0, diskOnly, pinsAt, resume } = snapshot;
  // The session with the agent resumes afterwards, so running commands lose no output.
  guest.detach();

  // Stops the guest and saves its device state. Its memory stays in the stopped VMM, where the driver can do that.
  const frozen = await probes.timed('freeze', vms.driver.freeze(vms.handle(vmId, machine)));
  const kept = diskOnly ? { deviceState: '' } : frozen;

  // Checkpoints are ordered by their time, so it must rise even if the clock steps back.
  const takenAt = Math.max(Date.now(), follows + 1);
  probes.crashPoint('capture-frozen');

  // If little is dirty, the daemon copies that to its own memory, and needs the VM no longer.
  const isCopied = await probes.timed('copy', tryToCopy(storage, vmId, frozen.memory, snapshot));
  if (isCopied) await resume?.();
  else if (snapshot.onlyByCopy) throw tooDirtyToCopy();
  probes.crashPoint('capture-copied');

  // The commit. Of a copy, the daemon stores the pages that differ from the VM's last snapshot. Without one, it seals
  // the disk, and keeps the stopped VMM as the holder of the dirty pages, which it offloads in the background.
  const request = { ...kept, vmId, snapshotId, takenAt, machine: vms.takenHere(machine), pins: pinsAt(takenAt) };
  const captured = await probes.timed('capture', storage.call(isCopied ? 'captureCopy' : 'capture', request));
  probes.crashPoint('capture-taken');

  // With no better list, the pages that it had mapped are read ahead for the snapshot's first VM.
  if (!diskOnly && !captured?.hasWorkingSet) void vms.workingSets.note(snapshotId, frozen.memory);
  return { takenAt, hasRunOn: isCopied && resume !== undefined };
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
