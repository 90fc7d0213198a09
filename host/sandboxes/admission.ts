import { totalmem } from 'node:os';
import { CoppiceError } from '../../domain/errors.js';
import type { HostReport } from '../../domain/fleet/fleet.js';
import { megabytesIn, privateMbOf } from '../memory-use.js';

const reservedShare = 0.05;
const remeasureMs = 250;

/**
 * Decides whether another VM fits. Guests' sizes may add up to `overcommit` times the host's memory, and only for as
 * long as what they really use, holders included, leaves each newcomer its share.
 */
export class Admission {
  readonly #promised = new Map<string, number>();
  readonly #capacityMb: number;
  #isClosed = false;
  /** Gives up whatever is held only in case. */
  makeRoom: () => void = () => undefined;
  #measured = { at: -Infinity, usedMb: 0, freeMb: 0 };

  constructor(
    capacityMb: number | undefined,
    private readonly overcommit: number,
    private readonly vmmPids: () => number[],
  ) {
    const limit = Math.min(totalmem(), process.constrainedMemory() || Infinity);
    this.#capacityMb = capacityMb ?? Math.floor((limit / 2 ** 20) * (1 - reservedShare));
  }

  report(): HostReport['memory'] {
    if (performance.now() - this.#measured.at > remeasureMs) {
      // Only a VMM's private pages are its own: the rest is page cache that its siblings share.
      const usedMb = this.vmmPids().reduce((sum, pid) => sum + privateMbOf(pid), 0);
      const availableMb = megabytesIn('/proc/meminfo', 'MemAvailable') - (totalmem() / 2 ** 20) * reservedShare;
      this.#measured = { at: performance.now(), usedMb, freeMb: Math.min(this.#capacityMb - usedMb, availableMb) };
    }
    const { usedMb, freeMb } = this.#measured;
    const promisedMb = [...this.#promised.values()].reduce((sum, memoryMb) => sum + memoryMb, 0);
    const roomMb = Math.min(this.#capacityMb * this.overcommit - promisedMb, freeMb * this.overcommit);
    return {
      capacityMb: this.#capacityMb,
      usedMb: Math.round(usedMb),
      promisedMb,
      roomMb: Math.max(0, Math.floor(roomMb)),
    };
  }

  admit(owner: string, memoryMb: number): void {
    if (this.#promised.has(owner)) return;
    if (this.#isClosed) throw new CoppiceError('HostFull', 'it is stopping');
    if (memoryMb > this.report().roomMb) this.makeRoom();
    const { roomMb, usedMb, promisedMb, capacityMb } = this.report();
    if (memoryMb > roomMb) {
      const state = `${usedMb} MiB in use and ${promisedMb} promised, of ${capacityMb} with overcommit ${this.overcommit}`;
      throw new CoppiceError('HostFull', `no room for ${memoryMb} MiB (${state})`);
    }
    this.keep(owner, memoryMb);
  }

  /** Or episodes would wake their sandboxes here as fast as a stopping host paused them. */
  close(): void {
    this.#isClosed = true;
    this.makeRoom();
  }

  /** For a VM that is already running. */
  keep(owner: string, memoryMb: number): void {
    this.#promised.set(owner, memoryMb);
  }

  release(owner: string): void {
    if (this.#promised.delete(owner)) this.remeasure();
  }

  /** Call when memory has been freed. */
  remeasure(): void {
    this.#measured.at = -Infinity;
  }
}
