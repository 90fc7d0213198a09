import { EventEmitter, once } from 'node:events';
import { rmSync } from 'node:fs';
import { stat } from 'node:fs/promises';
import { join } from 'node:path';
import { ignore, SharedWork } from '../../domain/async.js';
import { CoppiceError, errnoOf, messageOf } from '../../domain/errors.js';
import { limits } from '../../domain/limits.js';
import { addon } from '../../native/addon.js';
import { syncPath } from '../files.js';
import type { HostPaths } from '../host-paths.js';
import { emptyMap, inPlace, overlay, pageBytes, type PageMap, pagesPerMb } from '../page-map.js';
import { signalVm } from '../vm-process.js';
import { type DiskGuard, diskName } from './disk-guard.js';
import type { Layers } from './layers.js';
import { holdMemory, takeRawFile } from './memory-capture.js';
import type { Pins } from './pins.js';
import type { Attachment, CaptureRequest } from './protocol.js';
import type { Entry, Snapshots } from './snapshots.js';

interface Vm {
  /** Absent for a VM that booted from an image. */
  readonly parent?: Entry;
  readonly baseDisk: PageMap;
  readonly ownLayerIds: readonly string[];
}

const memoryName = (snapshotId: string): string => `memory-${snapshotId}`;

/** Linux reports a failed write to one sync and then forgets it, so a second would vouch for data that is gone. */
function layerSync(path: string): () => Promise<void> {
  let syncing: Promise<void> | undefined;
  const sync = async (): Promise<void> => {
    try {
      await syncPath(path);
    } catch (error) {
      if (error instanceof Error && 'syscall' in error && error.syscall === 'fsync') {
        throw new CoppiceError('SnapshotLost', `the host's disk failed to write it (${messageOf(error)})`);
      }
      if (errnoOf(error) === 'ENOENT') throw new CoppiceError('SnapshotLost', `its file ${path} has been removed`);
      syncing = undefined;
      throw error;
    }
  };
  return () => {
    syncing ??= sync();
    return syncing;
  };
}

/** The files that VMMs have open, and the capture that turns them into a snapshot. */
export class Attachments {
  readonly #vms = new Map<string, Vm>();
  /** Siblings open the same file and so share its page cache, which lasts as long as the snapshot. */
  readonly #exposedMemory = new Set<string>();
  /** VM ids by the layer that each holds. */
  readonly #holders = new Map<string, string>();
  readonly #captures = new SharedWork<void>();
  readonly #events = new EventEmitter().setMaxListeners(0);

  constructor(
    private readonly paths: HostPaths,
    private readonly layers: Layers,
    private readonly snapshots: Snapshots,
    private readonly pins: Pins,
    private readonly disks: DiskGuard,
  ) {
    snapshots.onDelete = (snapshotId) => {
      if (this.#exposedMemory.delete(snapshotId)) addon().withdraw(memoryName(snapshotId));
      // Only a snapshot whose data is lost goes while in use. Its VMs would run on with holes in them.
      for (const [vmId, { parent }] of this.#vms) {
        if (parent?.snapshotId === snapshotId) signalVm(join(paths.vms, vmId), 'SIGKILL');
      }
    };
    layers.on('deleted', (layerId) => {
      this.#dismissHolder(layerId);
    });
  }

  vmIds(): string[] {
    return [...this.#vms.keys()];
  }

  holderIds(): string[] {
    return [...this.#holders.values()];
  }

  attach(vmId: string, snapshotId: string): Attachment {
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
    if (vm.parent) this.snapshots.release(vm.parent);
  }

  async awaitHolderRoom(): Promise<void> {
    while (this.#holders.size >= limits.holdersPerHost) await once(this.#events, 'offloaded');
  }

  capture(request: CaptureRequest): Promise<void> {
    return this.#captures.run(request.vmId, () => this.#capture(request));
  }

  /** A worker that died during a capture must learn how it ended before it touches the VM. */
  async awaitCapture(vmId: string): Promise<void> {
    await this.#captures.run(vmId, () => Promise.resolve()).catch(ignore);
  }

  async #capture({ vmId, snapshotId, takenAt, machine, deviceState, memory, pins }: CaptureRequest): Promise<void> {
    const vm = this.#vms.get(vmId);
    if (!vm) throw new CoppiceError('VmLost', `VM ${vmId} is not attached to storage`);
    const layer = { layerId: `memory-${vmId}`, path: this.layers.path(`memory-${vmId}`) };
    let memoryMap: PageMap;
    await this.disks.flush(vmId);
    try {
      if (!memory) memoryMap = emptyMap(machine.memoryMb * pagesPerMb);
      else if ('dumpFile' in memory) {
        memoryMap = await takeRawFile(memory.dumpFile, machine.memoryMb * pagesPerMb, layer);
      } else if (!vm.parent) throw new Error('A VM that booted has no memory file to compare with');
      else memoryMap = await holdMemory(this.snapshots.read(vm.parent).memory, memory.pid, memory.spans, layer);
    } catch (error) {
      rmSync(layer.path, { force: true });
      throw error;
    }

    // Nothing below waits or fails, so the snapshot, its pins and its holder appear together.
    this.snapshots.useLayer(layer.layerId);
    this.#holders.set(layer.layerId, vmId);
    if (this.#vms.get(vmId) !== vm) {
      this.snapshots.releaseLayer(layer.layerId);
      throw new CoppiceError('VmLost', `VM ${vmId} was removed during its capture`);
    }
    const disk = overlay(vm.baseDisk, inPlace(addon().sealDisk(diskName(vmId)), diskName(vmId)));
    const syncDump = layerSync(layer.path);
    const syncDisk = layerSync(this.layers.path(diskName(vmId)));
    const offloading = new SharedWork<void>();
    const offload = async (): Promise<void> => {
      await (!memory || 'dumpFile' in memory ? syncDump() : addon().offloadLayer(layer.path));
      await syncPath(this.paths.layers);
      this.#dismissHolder(layer.layerId);
    };
    const entry = this.snapshots.add(
      { snapshotId, takenAt, machine, deviceState: Buffer.from(deviceState, 'base64'), memory: memoryMap, disk },
      vm.parent,
      new Map([
        [layer.layerId, () => offloading.run('', offload)],
        [diskName(vmId), () => syncDisk().then(() => syncPath(this.paths.layers))],
      ]),
    );
    for (const [name, pin] of Object.entries(pins)) this.pins.set(name, pin);
    this.detach(vmId);
    this.snapshots.releaseLayer(layer.layerId);
    this.snapshots.release(entry);
  }

  #dismissHolder(layerId: string): void {
    const vmId = this.#holders.get(layerId);
    if (vmId === undefined) return;
    this.#holders.delete(layerId);
    signalVm(join(this.paths.vms, vmId), 'SIGKILL');
    rmSync(join(this.paths.vms, vmId), { recursive: true, force: true });
    this.#events.emit('offloaded');
  }
}
