import { mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { CoppiceError, hasType, messageOf } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import { timed } from '../../domain/process/metrics.js';
import { describePlatform, type Machine, processorAndKernelFit, type Size } from '../../domain/fleet/machine.js';
import type { StartCall } from '../../domain/sandbox/host-calls.js';
import type { StorageClient } from '../../storage/daemon/client.js';
import type { Attachment } from '../../storage/daemon/protocol.js';
import { writeAtomically } from '../../storage/files.js';
import type { HostPaths } from '../../storage/host-paths.js';
import { awaitVmExit, pidOfVm, signalVm } from '../../storage/vm-process.js';
import type { CrashPoint } from '../crash-points.js';
import type { LinkTarget } from '../guest/link.js';
import type { Slot } from '../network/slot.js';
import { Cgroups } from './cgroups.js';
import type { BootFiles, Confinement, VmHandle, VmmDriver } from './driver.js';
import { lastWordsOf } from './process.js';
import { WorkingSets } from '../snapshots/working-sets.js';

export const recordName = 'vm.json';
/** Marks a standby's folder for whoever looks from outside. */
export const standbyMark = 'standby';
const lastThreadsMs = 5000;

/** What a host knows of a sandbox that runs on it. */
export interface HostedSandbox extends Omit<StartCall, 'snapshot' | 'isCheckpoint' | 'isFromSnapshot'> {
  /** Of the call that last changed `egress`. */
  readonly egressSequence?: number;
}

export interface VmRecord {
  readonly format: 1;
  readonly vmId: string;
  readonly snapshotId: string;
  /** The sandbox that runs in it. Stored under this name, in `vm.json` and the capture journal. */
  readonly tenant: HostedSandbox;
  /** From its disk, which takes longer than a restore. */
  readonly wasBooted?: true;
}

/** A VMM that waits for a snapshot. */
export interface Standby {
  readonly vmId: string;
  readonly size: Size;
  readonly slot: Slot;
}

/** A VM whose guest has not run yet. */
export interface LoadedVm {
  readonly vmId: string;
  readonly snapshotId: string;
  readonly slot: Slot;
  readonly attachment: Attachment;
}

const hasMemory = ({ deviceState }: Attachment): boolean => deviceState !== '';

const suits = ({ size }: Standby, attachment: Attachment): boolean =>
  hasMemory(attachment) &&
  size.cpuCount === attachment.machine.cpuCount &&
  size.memoryMb === attachment.machine.memoryMb;

/** The VMM processes of one host, each in a folder of its own. */
export class Vms {
  readonly cgroups = new Cgroups();
  readonly #leaving = new Set<string>();
  readonly workingSets: WorkingSets;

  constructor(
    readonly driver: VmmDriver,
    private readonly storage: StorageClient,
    private readonly paths: HostPaths,
    private readonly crashPoint: CrashPoint,
    private readonly bootFiles: BootFiles,
  ) {
    this.workingSets = new WorkingSets(storage);
  }

  #folder(vmId: string): string {
    return join(this.paths.vms, vmId);
  }

  #dumpFile(vmId: string): string {
    return join(this.paths.scratch, `${vmId}.memory`);
  }

  handle(vmId: string, size: Size): VmHandle {
    return { folder: this.#folder(vmId), size, dumpFile: this.#dumpFile(vmId) };
  }

  pidOf(vmId: string): number | undefined {
    return pidOfVm(this.#folder(vmId));
  }

  isAlive(vmId: string): boolean {
    return this.pidOf(vmId) !== undefined;
  }

  async lastWords(vmId: string): Promise<string> {
    const words = await lastWordsOf(this.#folder(vmId));
    return (await this.storage.call('diskFault', vmId).catch(() => undefined)) ?? words;
  }

  pids(): number[] {
    return readdirSync(this.paths.vms).flatMap((vmId) => pidOfVm(this.#folder(vmId)) ?? []);
  }

  /** Without those that have been killed, whose memory is as good as free. */
  stayingPids(): number[] {
    return readdirSync(this.paths.vms).flatMap((vmId) => (this.#leaving.has(vmId) ? [] : (this.pidOf(vmId) ?? [])));
  }

  linkTarget(vmId: string, size: Size, onExit: () => void): LinkTarget {
    return {
      connect: (signal) => this.driver.connectToAgent(this.handle(vmId, size), signal),
      shouldRetry: () => {
        if (this.isAlive(vmId)) return true;
        onExit();
        return false;
      },
    };
  }

  /** Gives `start` a new folder. If it fails, nothing is left, and the error has the VMM's last words. */
  async create<Value>(start: (vmId: string) => Promise<Value>): Promise<Value> {
    const vmId = randomId();
    mkdirSync(this.#folder(vmId), { mode: 0o700 });
    return this.#orRemove(vmId, () => start(vmId));
  }

  async #orRemove<Value>(vmId: string, work: () => Promise<Value>): Promise<Value> {
    try {
      return await work();
    } catch (error) {
      const lastWords = hasType(error, 'VmFailed', 'Internal', 'Unavailable') && (await this.lastWords(vmId));
      await this.remove(vmId);
      throw lastWords ? new CoppiceError('VmFailed', `${messageOf(error)}\n${lastWords}`) : error;
    }
  }

  async #confine(vmId: string, size: Size, slot: Slot): Promise<Confinement> {
    return { cgroups: await this.cgroups.create(vmId, size, this.driver.platform), network: slot.path };
  }

  async boot(vmId: string, size: Size, slot: Slot, diskFile: string): Promise<void> {
    await this.driver.boot(this.handle(vmId, size), await this.#confine(vmId, size, slot), this.bootFiles, diskFile);
  }

  async #prepare(vmId: string, size: Size, slot: Slot): Promise<void> {
    await this.driver.prepare(this.handle(vmId, size), await this.#confine(vmId, size, slot));
  }

  startStandby(size: Size, slot: Slot): Promise<Standby> {
    return this.create(async (vmId) => {
      writeFileSync(join(this.#folder(vmId), standbyMark), '');
      await this.#prepare(vmId, size, slot);
      return { vmId, size, slot };
    });
  }

  /** What to record of a snapshot that is taken here. Its template may have come from an older kernel. */
  takenHere(machine: Machine): Machine {
    const { stepping, hostKernel } = this.driver.platform;
    return hostKernel === undefined ? machine : { ...machine, platform: { ...machine.platform, stepping, hostKernel } };
  }

  async #loadMemory(vmId: string, slot: Slot, attachment: Attachment, isPrepared = false): Promise<void> {
    const { machine } = attachment;
    if (!hasMemory(attachment)) return;
    // Placement knows only the platform of a sandbox's template. On this type of error it tries another host.
    if (!processorAndKernelFit(this.driver.platform, machine.platform)) {
      const [here, there] = [this.driver.platform, machine.platform].map(describePlatform);
      throw new CoppiceError('HostFull', `A host with ${here} cannot restore a snapshot taken on ${there}`);
    }
    if (!isPrepared) await this.#prepare(vmId, machine, slot);
    await this.driver.restore(this.handle(vmId, machine), attachment);
  }

  /** Runs the guest of a VM that is loaded. Boots the disk if the snapshot has no memory. */
  resume({ vmId, slot, attachment }: Omit<LoadedVm, 'snapshotId'>): Promise<void> {
    const { machine, diskFile } = attachment;
    if (!hasMemory(attachment)) return this.boot(vmId, machine, slot, diskFile);
    return this.driver.resume(this.handle(vmId, machine));
  }

  /** Loads and resumes, for a VM that is no sandbox. */
  async start(vmId: string, slot: Slot, attachment: Attachment): Promise<void> {
    await this.#loadMemory(vmId, slot, attachment);
    await this.resume({ vmId, slot, attachment });
  }

  async #attach(vmId: string, snapshotId: string): Promise<Attachment> {
    const attachment = await this.storage.call('attach', vmId, snapshotId);
    this.crashPoint('vm-attached');
    void this.workingSets.prefetch(snapshotId, attachment.memoryFile);
    return attachment;
  }

  async attachAndLoad(vmId: string, snapshotId: string, slot: Slot): Promise<LoadedVm> {
    const attachment = await this.#attach(vmId, snapshotId);
    await timed('restore', this.#loadMemory(vmId, slot, attachment));
    return { vmId, snapshotId, slot, attachment };
  }

  signal(vmId: string, signal: 'SIGSTOP' | 'SIGCONT'): void {
    signalVm(this.#folder(vmId), signal);
  }

  writeRecord(record: VmRecord): void {
    writeAtomically(join(this.#folder(record.vmId), recordName), JSON.stringify(record));
  }

  load(snapshotId: string, slot: Slot): Promise<LoadedVm> {
    return this.create((vmId) => this.attachAndLoad(vmId, snapshotId, slot));
  }

  /** Uses up the standby, whatever comes of it. A snapshot that must boot gets another VMM in the same slot. */
  async loadInto(standby: Standby, snapshotId: string): Promise<LoadedVm> {
    const { vmId, slot } = standby;
    const loaded = await this.#orRemove(vmId, async () => {
      rmSync(join(this.#folder(vmId), standbyMark));
      const attachment = await this.#attach(vmId, snapshotId);
      if (!suits(standby, attachment)) return undefined;
      await timed('restore', this.#loadMemory(vmId, slot, attachment, true));
      return { vmId, snapshotId, slot, attachment };
    });
    if (loaded) return loaded;
    await this.remove(vmId);
    return this.load(snapshotId, slot);
  }

  /** The record is written last, so a folder without one is a start that never finished. */
  run(loaded: LoadedVm, hosted: HostedSandbox): Promise<VmRecord> {
    const { vmId, snapshotId, attachment } = loaded;
    return this.#orRemove(vmId, async () => {
      await this.resume(loaded);
      this.crashPoint('vm-loaded');
      const booted = hasMemory(attachment) ? {} : { wasBooted: true as const };
      const record: VmRecord = { format: 1, vmId, snapshotId, tenant: hosted, ...booted };
      this.writeRecord(record);
      this.crashPoint('vm-recorded');
      return record;
    });
  }

  /** Gives a sandbox a new VM in the slot that it has. */
  async restore(hosted: HostedSandbox, snapshotId: string, slot: Slot): Promise<VmRecord> {
    return this.run(await this.load(snapshotId, slot), hosted);
  }

  /** A dump that a capture did not take. */
  dropDump(vmId: string): void {
    rmSync(this.#dumpFile(vmId), { force: true });
  }

  async remove(vmId: string): Promise<void> {
    signalVm(this.#folder(vmId), 'SIGKILL');
    this.#leaving.add(vmId);
    try {
      // Before the wait: detaching fails the reads that could keep the process from exiting.
      await this.storage.call('detach', vmId);
      await awaitVmExit(this.#folder(vmId));
    } finally {
      this.#leaving.delete(vmId);
    }
    rmSync(this.#folder(vmId), { recursive: true, force: true, maxRetries: 3 });
    this.dropDump(vmId);
    // Its last threads may still be leaving. What outlasts this is swept later.
    const deadline = performance.now() + lastThreadsMs;
    while (!this.cgroups.remove(vmId) && performance.now() < deadline) await sleep(10);
  }

  /** After a worker's start: returns the VMs that are whole, leaves holders to the daemon, and removes the rest. */
  async survey(): Promise<{ whole: VmRecord[]; dead: VmRecord[] }> {
    for (const vmId of readdirSync(this.paths.vms)) await this.storage.call('awaitCapture', vmId);
    const { vmIds, holderIds } = await this.storage.call('status');
    const found = { whole: [] as VmRecord[], dead: [] as VmRecord[] };
    for (const vmId of new Set([...readdirSync(this.paths.vms), ...vmIds])) {
      if (holderIds.includes(vmId)) continue;
      const record = this.#readRecord(vmId);
      const isWhole = record !== undefined && vmIds.includes(vmId) && this.isAlive(vmId);
      if (record) found[isWhole ? 'whole' : 'dead'].push(record);
      if (!isWhole) await this.remove(vmId);
    }
    return found;
  }

  #readRecord(vmId: string): VmRecord | undefined {
    try {
      return JSON.parse(readFileSync(join(this.#folder(vmId), recordName), 'utf8')) as VmRecord;
    } catch {
      return undefined;
    }
  }
}
