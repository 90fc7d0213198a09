import { stat } from 'node:fs/promises';
import { join } from 'node:path';
import { CoppiceError } from '../../domain/errors.js';
import { addon } from '../../native/addon.js';
import { syncPath } from '../files.js';
import type { HostPaths } from '../host-paths.js';
import { pageBytes, type PageMap } from '../page-map.js';
import { signalVm } from '../vm-process.js';
import { type DiskGuard, diskName } from './disk-guard.js';
import type { Layers } from './layers.js';
import { takeRawFile } from './memory-capture.js';
import type { Attachment } from './protocol.js';
import type { Entry, Snapshots } from './snapshots.js';

export interface Vm {
  /** Absent for a VM that booted from an image. */
  readonly parent?: Entry;
  readonly baseDisk: PageMap;
  readonly ownLayerIds: readonly string[];
  /** The last snapshot from which it ran on in place. It is one of that snapshot's users. */
  last?: Entry;
}

export const memoryName = (snapshotId: string): string => `memory-${snapshotId}`;

/** The files that VMMs have open. */
export class Attachments {
  readonly #vms = new Map<string, Vm>();
  /** Siblings open the same file and so share its page cache, which lasts as long as the snapshot. */
  readonly #exposedMemory = new Set<string>();

  constructor(
    private readonly paths: HostPaths,
    private readonly layers: Layers,
    private readonly snapshots: Snapshots,
    private readonly disks: DiskGuard,
  ) {
    snapshots.onDelete = (snapshotId) => {
      if (this.#exposedMemory.delete(snapshotId)) addon().withdraw(memoryName(snapshotId));
      // Only a snapshot whose data is lost goes while in use. Its VMs would run on with holes in them.
      for (const [vmId, { parent }] of this.#vms) {
        if (parent?.snapshotId === snapshotId) signalVm(join(paths.vms, vmId), 'SIGKILL');
      }
    };
  }

  vmIds(): string[] {
    return [...this.#vms.keys()];
  }

  get(vmId: string): Vm {
    const vm = this.#vms.get(vmId);
    if (!vm) throw new CoppiceError('VmLost', `VM ${vmId} is not attached to storage`);
    return vm;
  }

  async attach(vmId: string, snapshotId: string): Promise<Attachment> {
    await this.snapshots.get(snapshotId).mapped.promise;
    const parent = this.snapshots.get(snapshotId);
    const snapshot = this.snapshots.read(parent);
    if (!this.#exposedMemory.has(snapshotId)) {
      addon().exposeMemory(memoryName(snapshotId), this.layers.image(snapshot.memory));
      this.#exposedMemory.add(snapshotId);
    }
    const diskFile = this.#exposeDisk(vmId, { parent, baseDisk: snapshot.disk, ownLayerIds: [diskName(vmId)] });
    return {
      diskFile,
      memoryFile: join(this.paths.mount, memoryName(snapshotId)),
      deviceState: snapshot.deviceState.toString('base64'),
      machine: snapshot.machine,
    };
  }

  async attachImage(vmId: string, imageFile: string): Promise<string> {
    const layerId = `image-${vmId}`;
    this.snapshots.useLayer(layerId);
    try {
      const pages = (await stat(imageFile)).size / pageBytes;
      const baseDisk = await takeRawFile(imageFile, pages, { layerId, path: this.layers.path(layerId) });
      await syncPath(this.layers.path(layerId));
      return this.#exposeDisk(vmId, { baseDisk, ownLayerIds: [layerId, diskName(vmId)] });
    } finally {
      this.snapshots.releaseLayer(layerId);
    }
  }

  #exposeDisk(vmId: string, vm: Vm): string {
    this.#vms.set(vmId, vm);
    if (vm.parent) this.snapshots.use(vm.parent);
    for (const layerId of vm.ownLayerIds) this.snapshots.useLayer(layerId);
    try {
      addon().exposeDisk(diskName(vmId), this.layers.image(vm.baseDisk), this.layers.path(diskName(vmId)));
      this.disks.add(vmId);
    } catch (error) {
      this.detach(vmId);
      throw error;
    }
    return join(this.paths.mount, diskName(vmId));
  }

  detach(vmId: string): void {
    const vm = this.#vms.get(vmId);
    if (!vm) return;
    this.#vms.delete(vmId);
    this.disks.delete(vmId);
    addon().withdraw(diskName(vmId));
    for (const layerId of vm.ownLayerIds) this.snapshots.releaseLayer(layerId);
    for (const entry of [vm.parent, vm.last]) if (entry) this.snapshots.release(entry);
  }

  /** Those that are not durable, but for any that is only kept because VMs map it or compare with it. */
  awaitingUpload(): Entry[] {
    const usesByVms = new Map<Entry | undefined, number>();
    for (const entry of [...this.#vms.values()].flatMap(({ parent, last }) => [parent, last])) {
      usesByVms.set(entry, (usesByVms.get(entry) ?? 0) + 1);
    }
    return this.snapshots.all().filter((entry) => entry.level !== 'durable' && entry.users !== usesByVms.get(entry));
  }
}
