/**
 * The daemon's two ways to turn a frozen VM into a snapshot.
 *
 * - A copy (changes.ts) costs time for each dirty page, stores only those that changed, and lets the VM run on in place.
 * - A holder (memory-capture.ts) costs the same whatever is dirty. The stopped VMM keeps its pages until they are
 *   offloaded, and its disk's file becomes a layer.
 */
import { EventEmitter, once } from 'node:events';
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { ignore, SharedWork } from '../../domain/async.js';
import { CoppiceError, errnoOf, messageOf } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import { limits } from '../../domain/limits.js';
import { addon } from '../../native/addon.js';
import { syncPath } from '../files.js';
import type { HostPaths } from '../host-paths.js';
import { emptyMap, inPlace, overlay, type PageMap, pagesPerMb } from '../page-map.js';
import { pidOfVm, signalVm } from '../vm-process.js';
import type { Attachments, Vm } from './attachments.js';
import { Changes } from './changes.js';
import { type DiskGuard, diskName } from './disk-guard.js';
import type { Layers } from './layers.js';
import { findDirty, holdMemory, type NewLayer, reserveForDirty, takeRawFile } from './memory-capture.js';
import type { Pins } from './pins.js';
import type { Captured, CaptureRequest, CopyRequest, ProcessMemory } from './protocol.js';
import type { Entry, FutureMap, NewSnapshot, Snapshots } from './snapshots.js';

/** What a guest makes dirty without changing it from one snapshot to the next, however recently it was restored. */
const usualUnchangedPages = 32 * pagesPerMb;
/** Copying and comparing this many times the limit of one copy costs about as much as a move to a new VMM. */
const wasteInLimits = 8;

interface Copy {
  readonly changes: Changes;
  /** The snapshot that it builds on, unless that is the VM's parent. */
  readonly since?: Entry;
  readonly runsOn: boolean;
}

const known = (map: PageMap): FutureMap => ({ sources: map.sources, find: () => Promise.resolve(map) });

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

export class Capturer {
  /** VM ids by the layer that each holds. */
  readonly #holders = new Map<string, string>();
  /** Between `copyChanges` and `captureCopy`. */
  readonly #copies = new WeakMap<Vm, Copy>();
  /** The sum over a VM's copies of the unchanged pages, beyond the usual. */
  readonly #wastedPages = new WeakMap<Vm, number>();
  readonly #copying = new SharedWork<boolean>();
  readonly #capturing = new SharedWork<Captured | undefined>();
  readonly #events = new EventEmitter().setMaxListeners(0);

  constructor(
    private readonly paths: HostPaths,
    private readonly layers: Layers,
    private readonly snapshots: Snapshots,
    private readonly pins: Pins,
    private readonly disks: DiskGuard,
    private readonly attachments: Attachments,
  ) {
    layers.on('deleted', this.#dismissHolder.bind(this));
  }

  holderIds(): string[] {
    return [...this.#holders.values()];
  }

  async awaitHolderRoom(): Promise<void> {
    while (this.#holders.size >= limits.holdersPerHost) await once(this.#events, 'offloaded');
  }

  capture(request: CaptureRequest): Promise<Captured | undefined> {
    return this.#capturing.run(request.vmId, () => this.#hold(request));
  }

  copyChanges(request: CopyRequest): Promise<boolean> {
    return this.#copying.run(request.vmId, () => this.#copy(request));
  }

  captureCopy(request: CaptureRequest): Promise<Captured | undefined> {
    return this.#capturing.run(request.vmId, () => this.#commitCopy(request));
  }

  /** A worker that died during a capture must learn how it ended before it touches the VM. */
  async awaitCapture(vmId: string): Promise<void> {
    await this.#copying.run(vmId, () => Promise.resolve(false)).catch(ignore);
    await this.#capturing.run(vmId, () => Promise.resolve(undefined)).catch(ignore);
  }

  #checkAttached(vmId: string, vm: Vm): void {
    if (this.attachments.get(vmId) === vm) return;
    throw new CoppiceError('VmLost', `VM ${vmId} was removed during its capture`);
  }

  /** The page table of a process that has died would show nothing dirty. */
  #checkAlive(vmId: string, { pid }: ProcessMemory, type: 'VmLost' | 'SnapshotLost'): void {
    if (pidOfVm(join(this.paths.vms, vmId)) !== pid) throw new CoppiceError(type, 'The VMM died during its capture');
  }

  /** Nothing if it has been lost. The VM needs none of it, so the next snapshot then starts over from the parent. */
  #lastOf({ last }: Vm): Entry | undefined {
    return last && this.snapshots.find(last.snapshotId) === last ? last : undefined;
  }

  #layer(layerId: string): NewLayer {
    return { layerId, path: this.layers.path(layerId) };
  }

  async #copy({ vmId, memory, upToMb, runsOn }: CopyRequest): Promise<boolean> {
    const vm = this.attachments.get(vmId);
    const maxPages = upToMb * pagesPerMb;
    this.#copies.delete(vm);
    // For a VM that stops, a copy pays only if an earlier snapshot has most of its dirty pages.
    const pays = runsOn ? (this.#wastedPages.get(vm) ?? 0) < wasteInLimits * maxPages : vm.last !== undefined;
    if (!vm.parent || !pays) return false;
    const checkAlive = (): void => this.#checkAlive(vmId, memory, 'VmLost');
    const [dirty] = await Promise.all([findDirty(memory), this.disks.flush(vmId)]).finally(checkAlive);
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
    const changes = await Changes.copy(changed, maxPages, `changes-${randomId()}`).finally(checkAlive);
    if (!changes) return false;
    this.#copies.set(vm, { changes, since, runsOn });
    if (runsOn) this.disks.expectFreeze(vmId, 0);
    return true;
  }

  async #commitCopy(request: CaptureRequest): Promise<Captured> {
    const { vmId } = request;
    const vm = this.attachments.get(vmId);
    const copy = this.#copies.get(vm);
    if (!copy) throw new Error(`There is no copy of VM ${vmId}`);
    this.#copies.delete(vm);
    const { changes, since, runsOn } = copy;
    this.snapshots.useLayer(changes.layerId);
    try {
      const { memory, disk } = await changes.write(this.layers);
      this.#checkAttached(vmId, vm);
      if (since !== this.#lastOf(vm)) throw new CoppiceError('Unavailable', 'The last snapshot was lost meanwhile');
      const sync = layerSync(this.layers.path(changes.layerId));
      const newLayers = new Map([[changes.layerId, () => sync().then(() => syncPath(this.paths.layers))]]);
      const captured = this.#commit(vm, request, { memory: known(memory), disk, newLayers });
      addon().confirmMark(diskName(vmId));
      const wasted = Math.max(0, changes.unchangedPages - usualUnchangedPages);
      this.#wastedPages.set(vm, (this.#wastedPages.get(vm) ?? 0) + wasted);
      if (!runsOn) {
        this.attachments.detach(vmId);
        this.#endVmm(vmId);
      }
      return captured;
    } finally {
      this.snapshots.releaseLayer(changes.layerId);
    }
  }

  /** Whatever may fail for lack of room happens now. A VMM's page table is read after the commit. */
  async #takeMemory(vm: Vm, { vmId, machine, memory }: CaptureRequest, layer: NewLayer): Promise<FutureMap> {
    const pages = machine.memoryMb * pagesPerMb;
    if (!memory) return known(emptyMap(pages));
    if ('dumpFile' in memory) return known(await takeRawFile(memory.dumpFile, pages, layer));
    if (!vm.parent) throw new Error('A VM that booted has no memory file to compare with');
    const base = this.snapshots.read(vm.parent).memory;
    await reserveForDirty(memory, layer).finally(() => this.#checkAlive(vmId, memory, 'VmLost'));
    const find = async (): Promise<PageMap> => {
      // The snapshot may be deleted meanwhile, and its layer must not come back afterwards.
      this.snapshots.useLayer(layer.layerId);
      try {
        return await holdMemory(base, memory, layer).finally(() => this.#checkAlive(vmId, memory, 'SnapshotLost'));
      } finally {
        this.snapshots.releaseLayer(layer.layerId);
      }
    };
    return { sources: [...base.sources, layer.layerId], find };
  }

  /** Turns the disk's file into a layer. Gives the snapshot's map, and the way to sync that layer. */
  #sealDisk(vmId: string, vm: Vm): { disk: PageMap; saveDisk: () => Promise<void> } {
    const { layerId, path } = this.#layer(diskName(vmId));
    addon().sealDisk(layerId);
    const last = this.#lastOf(vm);
    const written = addon().writtenPages(layerId, last !== undefined);
    const sync = layerSync(path);
    const saveDisk = async (): Promise<void> => {
      await sync();
      // Earlier snapshots have the rest, and an upload takes the whole of a layer.
      if (last) await addon().keepOnly(path, written);
      await syncPath(this.paths.layers);
    };
    return { disk: overlay(last ? this.snapshots.read(last).disk : vm.baseDisk, inPlace(written, layerId)), saveDisk };
  }

  async #hold(request: CaptureRequest): Promise<Captured> {
    const { vmId } = request;
    const vm = this.attachments.get(vmId);
    const layer = this.#layer(`memory-${vmId}`);
    await this.disks.flush(vmId);
    const memory = await this.#takeMemory(vm, request, layer).catch((error: unknown) => {
      rmSync(layer.path, { force: true });
      throw error;
    });

    // Nothing below waits, so the snapshot, its pins and its holder appear together.
    this.snapshots.useLayer(layer.layerId);
    this.#holders.set(layer.layerId, vmId);
    try {
      this.#checkAttached(vmId, vm);
      const { disk, saveDisk } = this.#sealDisk(vmId, vm);
      const syncDump = layerSync(layer.path);
      const offloading = new SharedWork<void>();
      const offload = async (): Promise<void> => {
        await (request.memory && 'pid' in request.memory ? addon().offloadLayer(layer.path) : syncDump());
        await syncPath(this.paths.layers);
        this.#dismissHolder(layer.layerId);
      };
      const newLayers = new Map([
        [layer.layerId, () => offloading.run('', offload)],
        [diskName(vmId), saveDisk],
      ]);
      const captured = this.#commit(vm, request, { memory, disk, newLayers });
      this.attachments.detach(vmId);
      return captured;
    } finally {
      this.snapshots.releaseLayer(layer.layerId);
    }
  }

  /** Adds the snapshot as the VM's last, and sets its pins. */
  #commit(
    vm: Vm,
    { snapshotId, takenAt, machine, deviceState, pins }: CaptureRequest,
    parts: Pick<NewSnapshot, 'memory' | 'disk' | 'newLayers'>,
  ): Captured {
    const previous = vm.last;
    const parent = this.#lastOf(vm) ?? vm.parent;
    const hasWorkingSet = parent !== undefined && this.snapshots.read(parent).workingSet !== undefined;
    const header = { snapshotId, takenAt, machine, deviceState: Buffer.from(deviceState, 'base64') };
    vm.last = this.snapshots.add({ ...header, ...parts }, parent);
    for (const [name, pin] of Object.entries(pins)) this.pins.set(name, pin);
    if (previous) this.snapshots.release(previous);
    return { hasWorkingSet };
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
