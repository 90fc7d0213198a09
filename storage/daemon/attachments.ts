import { EventEmitter, once } from 'node:events';
import { rmSync } from 'node:fs';
import { stat } from 'node:fs/promises';
import { join } from 'node:path';
import { ignore, SharedWork } from '../../domain/async.js';
import { CoppiceError, errnoOf, messageOf } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import { limits } from '../../domain/limits.js';
import { addon } from '../../native/addon.js';
import { syncPath } from '../files.js';
import type { HostPaths } from '../host-paths.js';
import { emptyMap, inPlace, overlay, pageBytes, type PageMap, pagesPerMb } from '../page-map.js';
import { signalVm } from '../vm-process.js';
import { Changes, type Maps } from './changes.js';
import { type DiskGuard, diskName } from './disk-guard.js';
import type { Layers } from './layers.js';
import { findDirty, holdMemory, takeRawFile } from './memory-capture.js';
import type { Pins } from './pins.js';
import type { Attachment, CaptureRequest, CopyRequest } from './protocol.js';
import type { Entry, Snapshots } from './snapshots.js';

/** What a guest makes dirty without changing it from one snapshot to the next, however recently it was restored. */
const usualUnchangedPages = 32 * pagesPerMb;
/** The limit on a copy is about where it costs a quarter of a move. After that much waste, a move has paid. */
const wasteInLimits = 4;

interface Vm {
  /** Absent for a VM that booted from an image. */
  readonly parent?: Entry;
  readonly baseDisk: PageMap;
  readonly ownLayerIds: readonly string[];
  /** The last snapshot from which it ran on in place. */
  last?: Entry;
  /** Between `copyChanges` and `captureCopy`. */
  copied?: { readonly changes: Changes; readonly since?: Entry; readonly runsOn: boolean };
  /** The sum over its copies of the pages that had not changed, beyond what a new VMM would soon have of them too. */
  wastedPages?: number;
}

export const memoryName = (snapshotId: string): string => `memory-${snapshotId}`;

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
  readonly #copies = new SharedWork<boolean>();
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
    for (const entry of [vm.parent, vm.last]) if (entry) this.snapshots.release(entry);
  }

  /** Those that are not durable, but for any that is only kept because a VM that has a newer one still maps it. */
  awaitingUpload(): Entry[] {
    const outdatedUses = new Map<Entry | undefined, number>();
    for (const { parent, last } of this.#vms.values()) {
      if (last) outdatedUses.set(parent, (outdatedUses.get(parent) ?? 0) + 1);
    }
    return this.snapshots.all().filter((entry) => entry.level !== 'durable' && entry.users !== outdatedUses.get(entry));
  }

  async awaitHolderRoom(): Promise<void> {
    while (this.#holders.size >= limits.holdersPerHost) await once(this.#events, 'offloaded');
  }

  capture(request: CaptureRequest): Promise<void> {
    return this.#captures.run(request.vmId, () => this.#hold(request));
  }

  copyChanges(request: CopyRequest): Promise<boolean> {
    return this.#copies.run(request.vmId, () => this.#copy(request));
  }

  captureCopy(request: CaptureRequest): Promise<void> {
    return this.#captures.run(request.vmId, () => this.#commitCopy(request));
  }

  /** A worker that died during a capture must learn how it ended before it touches the VM. */
  async awaitCapture(vmId: string): Promise<void> {
    await this.#copies.run(vmId, () => Promise.resolve(false)).catch(ignore);
    await this.#captures.run(vmId, () => Promise.resolve()).catch(ignore);
  }

  #attached(vmId: string): Vm {
    const vm = this.#vms.get(vmId);
    if (!vm) throw new CoppiceError('VmLost', `VM ${vmId} is not attached to storage`);
    return vm;
  }

  #checkAttached(vmId: string, vm: Vm): void {
    if (this.#vms.get(vmId) !== vm) throw new CoppiceError('VmLost', `VM ${vmId} was removed during its capture`);
  }

  /** Nothing if it has been lost. The VM needs none of it, so the next snapshot then starts over from the parent. */
  #lastOf({ last }: Vm): Entry | undefined {
    return last && this.snapshots.find(last.snapshotId) === last ? last : undefined;
  }

  async #copy({ vmId, memory, upToMb, runsOn }: CopyRequest): Promise<boolean> {
    const vm = this.#attached(vmId);
    const maxPages = upToMb * pagesPerMb;
    vm.copied = undefined;
    // For a VM that stops, a copy pays only if an earlier snapshot has most of its dirty pages.
    const pays = runsOn ? (vm.wastedPages ?? 0) < wasteInLimits * maxPages : vm.last !== undefined;
    if (!vm.parent || !pays) return false;
    const [dirty] = await Promise.all([findDirty(memory), this.disks.flush(vmId)]);
    this.#checkAttached(vmId, vm);
    const since = this.#lastOf(vm);
    const changed = {
      pid: memory.pid,
      dirty,
      diskName: diskName(vmId),
      base: this.snapshots.read(vm.parent),
      last: this.snapshots.read(since ?? vm.parent),
      written: addon().writtenPages(diskName(vmId), since !== undefined),
    };
    addon().markDisk(diskName(vmId));
    const changes = await Changes.copy(changed, maxPages, `changes-${randomId()}`);
    if (!changes) return false;
    vm.copied = { changes, since, runsOn };
    if (runsOn) this.disks.expectFreeze(vmId, 0);
    return true;
  }

  async #commitCopy(request: CaptureRequest): Promise<void> {
    const { vmId } = request;
    const vm = this.#attached(vmId);
    if (!vm.copied) throw new Error(`There is no copy of VM ${vmId}`);
    const { changes, since, runsOn } = vm.copied;
    const previous = vm.last;
    vm.copied = undefined;
    this.snapshots.useLayer(changes.layerId);
    try {
      const maps = await changes.write(this.layers);
      this.#checkAttached(vmId, vm);
      if (since !== this.#lastOf(vm))
        throw new CoppiceError('Unavailable', 'The snapshot before it was lost meanwhile');
      const sync = layerSync(this.layers.path(changes.layerId));
      const save = (): Promise<void> => sync().then(() => syncPath(this.paths.layers));
      vm.last = this.#commit(request, maps, since ?? vm.parent, new Map([[changes.layerId, save]]));
    } finally {
      this.snapshots.releaseLayer(changes.layerId);
    }
    if (previous) this.snapshots.release(previous);
    addon().confirmMark(diskName(vmId));
    vm.wastedPages = (vm.wastedPages ?? 0) + Math.max(0, changes.unchangedPages - usualUnchangedPages);
    if (runsOn) return;
    this.detach(vmId);
    this.#endVmm(vmId);
  }

  async #hold(request: CaptureRequest): Promise<void> {
    const { vmId, machine, memory } = request;
    const vm = this.#attached(vmId);
    const layer = { layerId: `memory-${vmId}`, path: this.layers.path(`memory-${vmId}`) };
    let memoryMap: PageMap;
    await this.disks.flush(vmId);
    try {
      if (!memory) memoryMap = emptyMap(machine.memoryMb * pagesPerMb);
      else if ('dumpFile' in memory) {
        memoryMap = await takeRawFile(memory.dumpFile, machine.memoryMb * pagesPerMb, layer);
      } else if (!vm.parent) throw new Error('A VM that booted has no memory file to compare with');
      else memoryMap = await holdMemory(this.snapshots.read(vm.parent).memory, memory, layer);
    } catch (error) {
      rmSync(layer.path, { force: true });
      throw error;
    }

    // Nothing below waits or fails, so the snapshot, its pins and its holder appear together.
    this.snapshots.useLayer(layer.layerId);
    this.#holders.set(layer.layerId, vmId);
    try {
      this.#checkAttached(vmId, vm);
      addon().sealDisk(diskName(vmId));
      const last = this.#lastOf(vm);
      const written = addon().writtenPages(diskName(vmId), last !== undefined);
      const disk = overlay(last ? this.snapshots.read(last).disk : vm.baseDisk, inPlace(written, diskName(vmId)));
      const diskFile = this.layers.path(diskName(vmId));
      const syncDump = layerSync(layer.path);
      const syncDisk = layerSync(diskFile);
      const offloading = new SharedWork<void>();
      const offload = async (): Promise<void> => {
        await (!memory || 'dumpFile' in memory ? syncDump() : addon().offloadLayer(layer.path));
        await syncPath(this.paths.layers);
        this.#dismissHolder(layer.layerId);
      };
      const saveDisk = async (): Promise<void> => {
        await syncDisk();
        // Earlier snapshots have the rest, and an upload takes the whole of a layer.
        if (last) await addon().keepOnly(diskFile, written);
        await syncPath(this.paths.layers);
      };
      const newLayers = new Map([
        [layer.layerId, () => offloading.run('', offload)],
        [diskName(vmId), saveDisk],
      ]);
      const entry = this.#commit(request, { memory: memoryMap, disk }, last ?? vm.parent, newLayers);
      this.detach(vmId);
      this.snapshots.release(entry);
    } finally {
      this.snapshots.releaseLayer(layer.layerId);
    }
  }

  /** The caller is the snapshot's first user. */
  #commit(
    { snapshotId, takenAt, machine, deviceState, pins }: CaptureRequest,
    maps: Maps,
    parent: Entry | undefined,
    newLayers: ReadonlyMap<string, () => Promise<void>>,
  ): Entry {
    const snapshot = { snapshotId, takenAt, machine, deviceState: Buffer.from(deviceState, 'base64'), ...maps };
    const entry = this.snapshots.add(snapshot, parent, newLayers);
    for (const [name, pin] of Object.entries(pins)) this.pins.set(name, pin);
    return entry;
  }

  #endVmm(vmId: string): void {
    signalVm(join(this.paths.vms, vmId), 'SIGKILL');
    rmSync(join(this.paths.vms, vmId), { recursive: true, force: true });
  }

  #dismissHolder(layerId: string): void {
    const vmId = this.#holders.get(layerId);
    if (vmId === undefined) return;
    this.#holders.delete(layerId);
    this.#endVmm(vmId);
    this.#events.emit('offloaded');
  }
}
