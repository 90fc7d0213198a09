import { setTimeout as sleep } from 'node:timers/promises';
import { within } from '../../domain/async.js';
import { buildLimits } from '../../domain/templates/build.js';
import { CoppiceError, hasType, messageOf } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import type { Machine, SnapshotRef } from '../../domain/fleet/machine.js';
import type { Fetcher } from '../../storage/remote/fetcher.js';
import type { Admission } from '../sandboxes/admission.js';
import type { BootParts } from './base-template.js';
import { Guest } from '../guest/guest.js';
import type { Slot } from '../network/slot.js';
import { captureTemplateVm } from '../snapshots/capture-vm.js';
import type { StepLog } from './log.js';
import { type FirstCommand, rehearse } from './rehearsal.js';
import { Shell } from './shell.js';

export interface BuildVmParts extends BootParts {
  readonly fetcher: Fetcher;
  readonly admission: Admission;
}

export type Origin =
  | { readonly restore: SnapshotRef }
  /** Its memory is left behind, so the new VM may have another size. */
  | { readonly bootDiskOf: SnapshotRef }
  | { readonly bootImage: string };

function snapshotIn(origin: Origin): SnapshotRef | undefined {
  if ('bootImage' in origin) return undefined;
  return 'restore' in origin ? origin.restore : origin.bootDiskOf;
}

/** One step's surroundings. */
export interface Job {
  readonly log: StepLog;
  readonly signal: AbortSignal;
}

/** Says whether it changed the guest. If not, the snapshot that was restored still stands for it. */
export type GuestWork = (shell: Shell) => Promise<'changed' | 'unchanged'>;

/** Each step has a VM of its own, which ends as a snapshot or not at all. So a step that is cut short leaves no trace. */
export class BuildVms {
  constructor(private readonly parts: BuildVmParts) {}

  /**
   * A new snapshot has a named pin, which the caller hands to the `Uploader` once something refers to it. With `first` it
   * is rehearsed, and otherwise it inherits its working set.
   */
  async run(origin: Origin, machine: Machine, job: Job, work: GuestWork, first?: FirstCommand): Promise<SnapshotRef> {
    const { admission, fetcher, vms } = this.parts;
    const owner = `build-${randomId()}`;
    await this.#awaitRoom(owner, machine, job);
    try {
      const start = () => vms.create((vmId) => this.#workAndCapture(vmId, origin, machine, job, work));
      const from = snapshotIn(origin);
      const snapshot = await (from ? fetcher.withSnapshot(from.snapshotId, start) : start());
      if (first) {
        await rehearse(this.parts, snapshot.snapshotId, first).catch((error: unknown) => {
          job.log.say(`First starts on a host will be slower, since a trial start failed: ${messageOf(error)}`, 'warn');
        });
      }
      return { ...snapshot, layerIds: from?.layerIds };
    } finally {
      admission.release(owner);
    }
  }

  async #awaitRoom(owner: string, { memoryMb }: Machine, { log, signal }: Job): Promise<void> {
    const deadline = performance.now() + buildLimits.roomWaitMs;
    for (let isFirst = true; ; isFirst = false) {
      try {
        return this.parts.admission.admit(owner, memoryMb);
      } catch (error) {
        if (!hasType(error, 'HostFull') || performance.now() > deadline) throw error;
        if (isFirst) log.say(`Waiting: the host has ${messageOf(error)}`, 'warn');
        await sleep(500, undefined, { signal });
      }
    }
  }

  async #start(vmId: string, origin: Origin, machine: Machine, slot: Slot): Promise<void> {
    const { vms, storage } = this.parts;
    if ('restore' in origin) {
      return vms.start(vmId, slot, await storage.call('attach', vmId, origin.restore.snapshotId));
    }
    const diskFile =
      'bootImage' in origin
        ? await storage.call('attachImage', vmId, origin.bootImage)
        : (await storage.call('attach', vmId, origin.bootDiskOf.snapshotId)).diskFile;
    await vms.boot(vmId, machine, slot, diskFile);
  }

  async #workAndCapture(
    vmId: string,
    origin: Origin,
    machine: Machine,
    { log, signal }: Job,
    work: GuestWork,
  ): Promise<SnapshotRef> {
    const { hostId, vms, networks, site, guestWaitMs } = this.parts;
    const guest = new Guest('template', (files) => site.equipBuild(files));
    const abort = (): void => guest.close(signal.reason as Error);
    signal.throwIfAborted();
    const slot = await networks.take();
    signal.addEventListener('abort', abort);
    try {
      await this.#start(vmId, origin, machine, slot);
      signal.throwIfAborted();
      const stopped = new CoppiceError('VmFailed', 'The guest stopped: it was shut down, or its kernel failed');
      guest.attach(vms.linkTarget(vmId, machine, () => guest.close(stopped)));
      await within(4 * guestWaitMs, "The guest's start", guest.ready).catch((error: unknown) => {
        throw new CoppiceError('VmFailed', messageOf(error));
      });
      if ((await work(new Shell(guest, log, site.variables))) === 'unchanged' && 'restore' in origin) {
        guest.detach();
        await vms.remove(vmId);
        return origin.restore;
      }
      // So that the disk is whole without the memory, for a build that boots from it.
      await guest.agent('sync');
      const snapshotId = randomId();
      const takenAt = await captureTemplateVm(this.parts, { vmId, machine, guest }, snapshotId);
      return { snapshotId, takenAt, hostId };
    } finally {
      signal.removeEventListener('abort', abort);
      guest.close(new Error('The step is over'));
      slot.close();
    }
  }
}
