import { availableParallelism } from 'node:os';
import { Semaphore } from 'async-mutex';
import { LRUCache } from 'lru-cache';
import { messageOf } from '../../domain/errors.js';
import type { Size } from '../../domain/fleet/machine.js';
import type { Logger } from '../../domain/process/log.js';
import { standbyLookups } from '../../domain/process/metrics.js';
import type { Egress } from '../../domain/sandbox/network.js';
import { LullWork } from '../lull.js';
import type { Networks } from '../network/networks.js';
import type { Admission } from '../sandboxes/admission.js';
import { Demand } from './demand.js';
import type { Standby, Vms } from './vms.js';

const maxSizes = 4;
/** In sizes of the VM that a standby would become. */
const minRoom = 4;
const reviewEveryMs = 2000;

interface Entry {
  readonly key: string;
  /** Gives nothing if it could not be started, or was dropped before its turn. */
  readonly starting: Promise<Standby | undefined>;
  standby?: Standby;
  isDropped?: true;
}

export interface StandbysParts {
  /** Over all sizes. */
  readonly maxStandbys: number;
  readonly timeScale: number;
  readonly vms: Vms;
  readonly networks: Networks;
  readonly admission: Admission;
  readonly log: Logger;
}

const keyOf = ({ cpuCount, memoryMb }: Size): string => `${cpuCount}/${memoryMb}`;

/**
 * VMMs that were started ahead, each jailed and in a slot of its own, for the sizes that this host has lately started.
 * One has no snapshot and no record, is handed out once, and is removed by a worker that restarts.
 */
export class Standbys {
  readonly #demands = new LRUCache<string, Demand>({ max: maxSizes });
  /** Oldest first, with those that are still starting. */
  readonly #entries = new Set<Entry>();
  readonly #starts = new Semaphore(2 * availableParallelism());
  readonly #refill = new LullWork(this.#addOne.bind(this), this.#warn.bind(this));
  #reviews: NodeJS.Timeout | undefined;

  constructor(private readonly parts: StandbysParts) {}

  /** Counts a start, and gives a standby if there is one, or one on its way. Its slot may have other rules. */
  async take(size: Size, egress: Egress | undefined): Promise<Standby | undefined> {
    const { maxStandbys, vms } = this.parts;
    if (maxStandbys === 0) return undefined;
    this.#demandFor(size, egress).countStart();
    this.#refill.postpone();
    for (let entry; (entry = this.#choose(keyOf(size), egress));) {
      this.#entries.delete(entry);
      const standby = await entry.starting;
      if (standby && vms.isAlive(standby.vmId)) {
        standbyLookups.inc({ result: 'hit' });
        return standby;
      }
      this.#drop(entry);
    }
    standbyLookups.inc({ result: 'miss' });
    return undefined;
  }

  /** Starts those that are lacking now, without waiting for a lull. */
  expect(size: Size, egress: Egress | undefined, count: number): void {
    if (this.parts.maxStandbys === 0) return;
    const demand = this.#demandFor(size, egress);
    demand.expect(count);
    this.#dropSurplus();
    const key = keyOf(size);
    const wanted = Math.min(demand.expected, this.#shares().get(key) ?? 0);
    for (let held = this.#entriesOf(key).length; held < wanted; held++) void this.#add(demand);
  }

  /** Their room is free at once, and none is made until the next start. */
  clear(): void {
    if (this.#entries.size > 0) this.parts.admission.remeasure();
    this.#demands.clear();
    this.#dropSurplus();
    clearInterval(this.#reviews);
    this.#reviews = undefined;
  }

  #demandFor(size: Size, egress: Egress | undefined): Demand {
    const demand = this.#demands.get(keyOf(size)) ?? new Demand(size, () => performance.now() / this.parts.timeScale);
    demand.egress = egress;
    this.#demands.set(keyOf(size), demand);
    this.#reviews ??= setInterval(this.#review.bind(this), reviewEveryMs).unref();
    return demand;
  }

  #entriesOf(key: string): Entry[] {
    return [...this.#entries].filter((entry) => entry.key === key);
  }

  #choose(key: string, egress: Egress | undefined): Entry | undefined {
    const entries = this.#entriesOf(key);
    const ready = entries.filter(({ standby }) => standby);
    return ready.find(({ standby }) => standby?.slot.has(egress)) ?? ready[0] ?? entries[0];
  }

  /** How many each size is to have. The size that was last asked for is served first. */
  #shares(): Map<string, number> {
    const shares = new Map<string, number>();
    let left = this.parts.maxStandbys;
    for (const [key, { size, wanted }] of this.#demands.entries()) {
      const share = this.parts.admission.report().roomMb >= minRoom * size.memoryMb ? Math.min(left, wanted) : 0;
      shares.set(key, share);
      left -= share;
    }
    return shares;
  }

  /** Demand fades, room comes and goes, and a process can be killed. */
  #review(): void {
    for (const entry of this.#entries) {
      if (entry.standby && !this.parts.vms.isAlive(entry.standby.vmId)) this.#drop(entry);
    }
    this.#dropSurplus();
    if (this.#findUnmet()) this.#refill.request();
  }

  #findUnmet(): Demand | undefined {
    const [key] = [...this.#shares()].find(([each, share]) => this.#entriesOf(each).length < share) ?? [];
    return key === undefined ? undefined : this.#demands.peek(key);
  }

  #dropSurplus(): void {
    const shares = this.#shares();
    for (const entry of this.#entries) {
      const left = shares.get(entry.key) ?? 0;
      if (left > 0) shares.set(entry.key, left - 1);
      else this.#drop(entry);
    }
  }

  #drop(entry: Entry): void {
    const discard = (standby: Standby | undefined): void => {
      standby?.slot.close();
      if (standby) this.parts.vms.remove(standby.vmId).catch(this.#warn.bind(this));
    };
    this.#entries.delete(entry);
    entry.isDropped = true;
    if (entry.standby) discard(entry.standby);
    else void entry.starting.then(discard);
  }

  async #addOne(): Promise<boolean> {
    this.#dropSurplus();
    const demand = this.#findUnmet();
    return demand !== undefined && (await this.#add(demand)) !== undefined;
  }

  #add({ size, egress }: Demand): Promise<Standby | undefined> {
    const start = async (): Promise<Standby | undefined> => {
      if (!entry.isDropped) entry.standby = await this.#start(size, egress);
      return entry.standby;
    };
    const starting = this.#starts.runExclusive(start).catch((error: unknown) => {
      this.#entries.delete(entry);
      // The next start tries again.
      this.#demands.delete(entry.key);
      this.#warn(error);
      return undefined;
    });
    const entry: Entry = { key: keyOf(size), starting };
    this.#entries.add(entry);
    return starting;
  }

  async #start(size: Size, egress: Egress | undefined): Promise<Standby> {
    const slot = await this.parts.networks.take(egress);
    return this.parts.vms.startStandby(size, slot).catch((error: unknown) => {
      slot.close();
      throw error;
    });
  }

  #warn(error: unknown): void {
    this.parts.log.warn({ cause: messageOf(error) }, 'cannot start or remove a standby VMM');
  }
}
