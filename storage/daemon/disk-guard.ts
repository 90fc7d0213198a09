import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { CoppiceError, hasType } from '../../domain/errors.js';
import type { Logger } from '../../domain/process/log.js';
import { addon } from '../../native/addon.js';
import { signalVm } from '../vm-process.js';
import { monotonicMs } from './protocol.js';

const retryMs = 100;
/** What one VM leaves behind may be all the room that the others need. */
const giveUpEveryMs = 2000;
const diskPrefix = 'disk-';

export const diskName = (vmId: string): string => diskPrefix + vmId;

/**
 * Keeps I/O errors from guests, whose file systems would not survive one. A write that finds no room is held until there
 * is some. Past the limit, or at any other error, the VMM is killed, so that its sandbox is recovered as a lost one.
 */
export class DiskGuard {
  readonly #vmIds = new Set<string>();
  readonly #waiting = new Set<string>();
  readonly #faults = new Map<string, string>();
  #isRetrying = false;
  #gaveUpAt = -Infinity;
  faultCount = 0;

  constructor(
    private readonly vmsFolder: string,
    private readonly waitMs: number,
    private readonly log: Logger,
  ) {}

  add(vmId: string): void {
    this.#vmIds.add(vmId);
  }

  delete(vmId: string): void {
    for (const table of [this.#vmIds, this.#waiting, this.#faults]) table.delete(vmId);
  }

  get waitingCount(): number {
    return this.#waiting.size;
  }

  isWaiting(vmId: string): boolean {
    return this.#waiting.has(vmId);
  }

  faultOf(vmId: string): string | undefined {
    return this.#faults.get(vmId);
  }

  expectFreeze(vmId: string, withinMs: number): void {
    if (this.#vmIds.has(vmId)) addon().expectFreeze(diskName(vmId), withinMs);
  }

  /** Fails unless the disk's file has all that the VM wrote. */
  async flush(vmId: string): Promise<void> {
    const fault = this.faultOf(vmId);
    if (fault) throw new CoppiceError('VmLost', fault);
    try {
      if (this.#vmIds.has(vmId)) await addon().flushDisk(diskName(vmId));
    } catch (error) {
      if (!hasType(error, 'NoDiskSpace')) throw error;
      throw new CoppiceError('NoDiskSpace', "The disk is full: cannot reserve disk space for the guest's last writes");
    }
  }

  noteHold(name: string): void {
    const vmId = name.slice(diskPrefix.length);
    if (!this.#vmIds.has(vmId)) return;
    const { fault } = addon().diskState(name);
    if (fault) return this.#giveUp(vmId, `The host failed to serve its disk: ${fault}`);
    if (!this.#waiting.has(vmId)) {
      this.log.warn({ vmId, limitSeconds: this.waitMs / 1000 }, 'the disk lacks room; holding the writes of a VM');
    }
    this.#waiting.add(vmId);
    if (!this.#isRetrying) void this.#retry();
  }

  async #retry(): Promise<void> {
    for (this.#isRetrying = true; this.#waiting.size > 0;) {
      await sleep(retryMs);
      await addon().retryWrites();
      this.#review();
    }
    this.#isRetrying = false;
  }

  #review(): void {
    const states = [...this.#waiting].map((vmId) => ({ vmId, ...addon().diskState(diskName(vmId)) }));
    for (const { vmId } of states.filter(({ heldForMs }) => heldForMs === undefined)) {
      this.#waiting.delete(vmId);
      this.log.info({ vmId }, 'the writes of a VM go on');
    }
    const overdue = states.filter(({ heldForMs = -1 }) => heldForMs >= this.waitMs);
    const [largest] = overdue.sort((a, b) => b.writtenBytes - a.writtenBytes);
    if (!largest || monotonicMs() - this.#gaveUpAt < giveUpEveryMs) return;
    this.#gaveUpAt = monotonicMs();
    this.#giveUp(largest.vmId, `The host's disk stayed full for ${this.waitMs / 1000} s`);
  }

  #giveUp(vmId: string, reason: string): void {
    this.#waiting.delete(vmId);
    if (!this.#faults.has(vmId)) {
      this.#faults.set(vmId, reason);
      this.faultCount++;
      this.log.error({ vmId, reason }, 'ending a VM over its disk');
    }
    // In this order, so that the guest never runs with the error.
    signalVm(join(this.vmsFolder, vmId), 'SIGKILL');
    addon().failDisk(diskName(vmId));
  }
}
