import { setImmediate as nextTurn } from 'node:timers/promises';
import { Mutex } from 'async-mutex';
import { deferred, type Deferred } from '../domain/async.js';
import { CoppiceError, hasType, problemOf } from '../domain/errors.js';
import type { Host } from '../domain/fleet/fleet.js';
import { groupedBy } from '../domain/grouped.js';
import { limits } from '../domain/limits.js';
import type { Machine } from '../domain/fleet/machine.js';
import { gauge } from '../domain/process/metrics.js';
import { mayTake } from '../domain/fleet/placement.js';
import type { SandboxRecord } from '../domain/sandbox/sandbox.js';
import type { Fleet } from '../storage/catalog/fleet.js';

const lookEveryMs = 100;
/** A host starts two at once for each processor. As many again hide the way through Temporal. */
const startsPerCpu = 4;
const startsAtOnce = { min: 8, max: 256 };
/** Reports lag, so one that shows no room is believed only this long after a create's own time is up. */
const reportLagMs = 3000;
/** A start that takes longer is waiting for something of its own, and no longer keeps others back. */
const stuckAfterMs = 10_000;
/** Leaves time for the start itself before E2B's clients give up. */
const turnWaitMs = 45_000;
const maxStartsRemembered = 1024;
/** Node accepts one connection in each turn of its event loop, and an idle turn takes microseconds. */
const givenWay = { turns: 16, ms: 3 };

const waitingCreates = gauge('creates_waiting', 'Creates that wait for room or for their turn');

interface Start {
  readonly since: number;
  /** The reports showed no room for it. */
  readonly isScout: boolean;
}

interface Waiter {
  readonly since: number;
  readonly turn: Deferred<Start>;
}

/** The creates of one size and platform, in the order in which they came. */
interface Lane {
  readonly machine: Machine;
  readonly waiting: Set<Waiter>;
  readonly starting: Set<Start>;
  /** Those that a host's report may not show yet. */
  readonly started: { hostId: string | undefined; at: number }[];
  /** Scouts that found room since the last refusal. Each shows that the reports are out of date. */
  luckyScouts: number;
}

const tooManyWait = (): CoppiceError =>
  new CoppiceError('Busy', `At most ${limits.queuedCreates} creates may wait at one API server`);
const laneKeyOf = ({ platform, memoryMb }: Machine): string => JSON.stringify([platform, memoryMb]);
const sum = (numbers: readonly number[]): number => numbers.reduce((total, each) => total + each, 0);

/**
 * Keeps creates out of Temporal until there is room for them, so that a burst costs it nothing and other calls do not
 * wait behind one. One create of each lane, its scout, always goes through, because only the hosts know for certain.
 */
export class CreateQueue {
  readonly #lanes = new Map<string, Lane>();
  #hosts: readonly Host[] = [];
  #waitingCount = 0;
  #isLooking = false;
  readonly #arrivals = new Mutex();
  #arrivalCount = 0;

  constructor(
    private readonly fleet: Pick<Fleet, 'recent'>,
    private readonly queueMs: number,
    private readonly timeScale: number,
  ) {}

  /** Before any work on a create, so that a call which arrives behind a burst is read and served ahead of it. */
  async giveWay(): Promise<void> {
    if (this.#arrivalCount >= limits.queuedCreates) throw tooManyWait();
    this.#arrivalCount++;
    await this.#arrivals.runExclusive(async () => {
      const until = performance.now() + givenWay.ms;
      for (let turn = 0; turn < givenWay.turns && performance.now() < until; turn++) await nextTurn();
    });
    this.#arrivalCount--;
  }

  isBusy(machine: Machine): boolean {
    return this.#lanes.has(laneKeyOf(machine));
  }

  /** `create` is told how long its caller has already waited. It is not called once `callerLeft` has aborted. */
  async run(
    machine: Machine,
    callerLeft: AbortSignal,
    create: (waitedMs: number) => Promise<SandboxRecord>,
  ): Promise<SandboxRecord> {
    callerLeft.throwIfAborted();
    if (this.#waitingCount >= limits.queuedCreates) throw tooManyWait();
    const key = laneKeyOf(machine);
    const lane = this.#lanes.get(key) ?? {
      machine,
      waiting: new Set(),
      starting: new Set(),
      started: [],
      luckyScouts: 0,
    };
    const waiter = { since: Date.now(), turn: deferred<Start>() };
    this.#lanes.set(key, lane);
    lane.waiting.add(waiter);
    this.#waitingCount++;
    waitingCreates.set(this.#waitingCount);
    callerLeft.addEventListener('abort', () => this.#refuse(lane, waiter, callerLeft.reason as Error));
    this.#admit(lane);
    if (lane.waiting.size > 0) void this.#keepLooking();

    const start = await waiter.turn.promise;
    try {
      const record = await create(start.since - waiter.since);
      lane.started.push({ hostId: record.status.placement?.hostId, at: Date.now() });
      if (lane.started.length > maxStartsRemembered) lane.started.shift();
      if (start.isScout) lane.luckyScouts++;
      return record;
    } catch (error) {
      if (hasType(error, 'NoCapacity')) {
        lane.luckyScouts = 0;
        this.#refuseOlderThan(lane, this.queueMs, new CoppiceError('NoCapacity', problemOf(error).message));
      }
      throw error;
    } finally {
      lane.starting.delete(start);
      this.#admit(lane);
    }
  }

  #leave(lane: Lane, waiter: Waiter): void {
    if (!lane.waiting.delete(waiter)) return;
    this.#waitingCount--;
    waitingCreates.set(this.#waitingCount);
  }

  #refuse(lane: Lane, waiter: Waiter, error: Error): void {
    this.#leave(lane, waiter);
    waiter.turn.reject(error);
  }

  #refuseOlderThan(lane: Lane, ms: number, error: CoppiceError): void {
    for (const waiter of lane.waiting) if (Date.now() - waiter.since >= ms) this.#refuse(lane, waiter, error);
  }

  #hostsFor({ machine }: Lane): Host[] {
    return this.#hosts.filter((host) => mayTake(host, machine, Date.now()));
  }

  #admit(lane: Lane): void {
    const hosts = this.#hostsFor(lane);
    const started = groupedBy(lane.started, ({ hostId }) => hostId);
    const slots = sum(
      hosts.map(({ hostId, memory, reportedAt }) => {
        const unreported = started.get(hostId)?.filter(({ at }) => at > reportedAt) ?? [];
        return Math.max(0, Math.floor(memory.roomMb / lane.machine.memoryMb) - unreported.length);
      }),
    );
    const byCpus = Math.max(startsAtOnce.min, startsPerCpu * sum(hosts.map(({ cpus }) => cpus ?? 1)));
    const underWay = [...lane.starting].filter(({ since }) => Date.now() - since < stuckAfterMs * this.timeScale);
    let free = Math.min(Math.max(slots, 1 + lane.luckyScouts), byCpus, startsAtOnce.max) - underWay.length;
    for (const waiter of lane.waiting) {
      if (free <= 0) break;
      free--;
      const start = { since: Date.now(), isScout: hosts.length > 0 && slots === 0 };
      this.#leave(lane, waiter);
      lane.starting.add(start);
      waiter.turn.resolve(start);
    }
    if (lane.starting.size === 0) this.#lanes.delete(laneKeyOf(lane.machine));
  }

  #refuseOverdue(lane: Lane): void {
    const { memoryMb } = lane.machine;
    const roomWaitMs = this.queueMs + reportLagMs * this.timeScale;
    const hosts = this.#hostsFor(lane);
    if (lane.luckyScouts === 0 && hosts.length > 0 && hosts.every(({ memory }) => memory.roomMb < memoryMb)) {
      const message = `No host can take the sandbox. None reports room for ${memoryMb} MiB`;
      // Room may have been freed between an earlier report and a create.
      const oldestReportMs = Date.now() - Math.min(...hosts.map(({ reportedAt }) => reportedAt));
      this.#refuseOlderThan(lane, Math.max(roomWaitMs, oldestReportMs), new CoppiceError('NoCapacity', message));
    }
    const busy = new CoppiceError('Busy', 'The creates that came before this one took too long');
    this.#refuseOlderThan(lane, Math.max(roomWaitMs, turnWaitMs * this.timeScale), busy);
  }

  async #keepLooking(): Promise<void> {
    if (this.#isLooking) return;
    this.#isLooking = true;
    while (this.#waitingCount > 0) {
      const next = new Promise((resolve) => setTimeout(resolve, lookEveryMs));
      this.#hosts = await this.fleet.recent().catch(() => this.#hosts);
      for (const lane of this.#lanes.values()) {
        this.#admit(lane);
        this.#refuseOverdue(lane);
      }
      await next;
    }
    this.#isLooking = false;
  }
}
