import { CancellationScope, condition, log, patched, workflowInfo } from '@temporalio/workflow';
import { Mutex } from 'async-mutex';
import { CoppiceError, hasType, type Problem, problemOf, sandboxNotFound } from '../../domain/errors.js';
import type { Durability, SnapshotRef } from '../../domain/fleet/machine.js';
import { expiryOf, hasEnded, type SandboxInput } from '../../domain/sandbox/sandbox.js';
import { events } from '../shared/events.js';
import { Hosts } from '../shared/host-calls.js';
import { SandboxLedger } from './ledger.js';
import { newOperationId, Operations } from './operations.js';
import { Placer } from './placer.js';
import { Recovery, Unrecoverable } from './recovery.js';

/** A chore that fails waits a quarter of the time that it has been failing, within these. */
const choreRetryMs = { min: 3000, max: 300_000 };
/** Temporal allows 2,000 updates and 51,200 events in a run; far fewer keep replays quick. */
const maxEventsPerRun = 2500;

/** One sandbox. Operations take turns; a kill cuts short the one in progress; chores run between them. */
export class SandboxEntity {
  readonly ledger: SandboxLedger;
  readonly hosts: Hosts;
  readonly operations: Operations;
  readonly #placer: Placer;
  readonly #recovery: Recovery;
  readonly #mutex = new Mutex();
  #current: CancellationScope | undefined;
  #ending: Promise<void> | undefined;
  #isSuspect = false;
  #suspicions = 0;
  #choresWaitUntil = 0;
  /** A longer rest, which lasts only while the sandbox stays as it was when its chores began to fail. */
  #backOff: { situation: string; since: number; until: number } | undefined;
  startProblem: Problem | undefined;
  /** Set only by `live`. A refused update wakes no condition, so refusing any sooner could wedge the workflow. */
  isWindingDown = false;

  constructor(input: SandboxInput) {
    this.ledger = new SandboxLedger(input);
    this.hosts = new Hosts(input.pacing.timeScale);
    this.#placer = new Placer(this.ledger, this.hosts);
    this.#recovery = new Recovery(this.ledger, this.hosts, this.#placer);
    this.operations = new Operations(this.ledger, this.hosts, this.#placer, this.#recovery);
  }

  get hasEnded(): boolean {
    return hasEnded(this.ledger.status.state);
  }

  get #isRunTooLong(): boolean {
    return workflowInfo().continueAsNewSuggested || workflowInfo().historyLength > maxEventsPerRun;
  }

  get hasUnfinishedBusiness(): boolean {
    return this.#isSuspect || this.#ending !== undefined;
  }

  requireAlive(): void {
    if (this.#ending) throw sandboxNotFound(this.ledger.spec.sandboxId, this.ledger.status.reason ?? 'it was killed');
  }

  suspect(): void {
    this.#isSuspect = true;
    this.#suspicions++;
  }

  /** `work` finds the sandbox running or paused: one that was lost is recovered first. */
  operate<Value>(work: () => Promise<Value> | Value): Promise<Value> {
    return this.#inTurn(async () => {
      await this.#verify();
      if (this.ledger.status.state === 'starting') await this.#start();
      if (this.ledger.status.state === 'recovering') await this.#recovery.resume();
      return work();
    });
  }

  #inTurn<Value>(work: () => Promise<Value>): Promise<Value> {
    return this.#mutex.runExclusive(async () => {
      this.requireAlive();
      this.#current = new CancellationScope();
      try {
        return await this.#current.run(work);
      } catch (error) {
        if (error instanceof Unrecoverable) void this.end('failed', error.message);
        else if (!this.startProblem) this.requireAlive();
        if (hasType(error, 'VmLost', 'HostLost', 'VmFailed') && this.ledger.status.state === 'running') this.suspect();
        throw error;
      } finally {
        this.#current = undefined;
      }
    });
  }

  async #verify(): Promise<void> {
    if (!this.#isSuspect) return;
    this.#isSuspect = false;
    try {
      await this.#recovery.verify();
    } catch (error) {
      this.#isSuspect = true;
      throw error;
    }
  }

  async #start(): Promise<void> {
    const { startWithinMs = Infinity } = this.ledger.input;
    const isAbandoned = (): boolean =>
      Date.now() - workflowInfo().startTime.getTime() > startWithinMs && patched('abandoned-start');
    try {
      if (isAbandoned()) throw new CoppiceError('Unavailable', 'The sandbox could not be started in time');
      await this.operations.start();
      if (isAbandoned()) void this.end('killed', 'its caller had given up');
    } catch (error) {
      if (!CancellationScope.current().consideredCancelled) {
        this.startProblem = problemOf(error);
        void this.end('failed', this.startProblem.message);
      }
      throw error;
    }
  }

  /** Takes no turn, so that a slow store holds up only this caller. */
  async awaitLevel({ snapshotId, hostId }: SnapshotRef, level: Durability): Promise<void> {
    if (level === 'held') return;
    const { sandboxId } = this.ledger.spec;
    // A repeated call can be about a snapshot that has long ceased to be the checkpoint.
    const { checkpoint } = this.ledger.status;
    const takenAt = checkpoint?.snapshotId === snapshotId ? checkpoint.takenAt : undefined;
    try {
      await this.hosts.call({ hostId }, `Wait until ${level}`, (h) =>
        h.awaitSnapshot({ snapshotId, level, sandboxId, takenAt }),
      );
    } catch (error) {
      // Not retryable as it stands: the snapshot was taken, and a repeat would take another.
      throw hasType(error, 'Unavailable') ? new CoppiceError('OutcomeUnknown', problemOf(error).message) : error;
    }
  }

  end(state: 'killed' | 'failed', reason: string): Promise<void> {
    if (this.#ending) return this.#ending;
    this.#current?.cancel();
    this.#ending = CancellationScope.nonCancellable(() =>
      this.#mutex.runExclusive(async () => {
        const { spec, status } = this.ledger;
        const hostIds = new Set([
          status.placement?.hostId,
          this.startProblem ? undefined : this.#placer.attemptedHostId,
        ]);
        const sandboxIds = [spec.sandboxId, ...this.operations.unbornIds];
        await Promise.all([...hostIds].map(async (hostId) => hostId && this.hosts.remove(hostId, sandboxIds)));
        this.ledger.change({ state, reason, endAt: Date.now() });
      }),
    );
    return this.#ending;
  }

  #nextCheckpointAt(): number {
    const { spec, status } = this.ledger;
    if (spec.checkpointSeconds === 0 || status.state !== 'running') return Infinity;
    return Math.max(status.startedAt, status.checkpoint?.takenAt ?? 0) + 1000 * spec.checkpointSeconds;
  }

  get #situation(): string {
    const { state, endAt, placement, checkpoint } = this.ledger.status;
    return [state, endAt, placement?.epoch, checkpoint?.snapshotId, this.#suspicions].join();
  }

  #nextChoreAt(): number {
    const { state, endAt } = this.ledger.status;
    if (this.#ending) return Infinity;
    if (state === 'paused' && !this.#isSuspect) return expiryOf(this.ledger.status) ?? Infinity;
    const isUrgent = this.#isSuspect || state === 'starting' || state === 'recovering';
    const restUntil = this.#backOff?.situation === this.#situation ? this.#backOff.until : 0;
    return Math.max(this.#choresWaitUntil, restUntil, isUrgent ? 0 : Math.min(endAt, this.#nextCheckpointAt()));
  }

  async #doChores(): Promise<void> {
    const { spec } = this.ledger;
    const isExpired = (): boolean =>
      !['starting', 'paused'].includes(this.ledger.status.state) && Date.now() >= this.ledger.status.endAt;
    await this.#inTurn(async () => {
      if (isExpired() && spec.onTimeout === 'kill') void this.end('killed', 'it timed out');
      else if (Date.now() >= (expiryOf(this.ledger.status) ?? Infinity)) {
        void this.end('killed', 'it was paused for too long');
      } else await this.#verify();
      if (isExpired() && this.ledger.status.state === 'recovering') {
        this.ledger.change({ state: 'paused', pause: { at: Date.now(), diskOnly: false } });
      }
    });
    await this.operate(async () => {
      if (isExpired() && spec.onTimeout === 'pause') {
        await this.operations.pause({ operationId: newOperationId(), diskOnly: spec.pausesDiskOnly });
      } else if (Date.now() >= this.#nextCheckpointAt()) await this.operations.checkpoint(newOperationId());
    });
    this.#backOff = undefined;
  }

  /** Returns when the sandbox has ended, or this run has grown too long. */
  async live(): Promise<void> {
    const shouldStop = (): boolean => this.hasEnded || (this.#isRunTooLong && !this.hasUnfinishedBusiness);
    while (!shouldStop()) {
      const dueAt = this.#nextChoreAt();
      const hasChanged = (): boolean => shouldStop() || this.#nextChoreAt() !== dueAt;
      if (dueAt === Infinity) await condition(hasChanged);
      else if (dueAt > Date.now()) await condition(hasChanged, Math.ceil(dueAt - Date.now()));
      else await this.#doChores().catch(this.#retryChoresLater.bind(this));
    }
    this.isWindingDown = true;
  }

  #retryChoresLater(error: unknown): void {
    if (CancellationScope.current().consideredCancelled) throw error;
    if (!this.#ending) {
      log.warn('a chore failed and will be tried again', { ...problemOf(error) });
      events.retry('sandboxChore', problemOf(error).type);
    }
    const { endAt } = this.ledger.status;
    const now = Date.now();
    const situation = this.#situation;
    const since = this.#backOff?.situation === situation ? this.#backOff.since : now;
    // The sandbox's timeout is a chore too, and must not be late.
    const restMs = Math.min((now - since) / 4, choreRetryMs.max, endAt > now ? endAt - now : Infinity);
    this.#choresWaitUntil = now + choreRetryMs.min;
    const isLong = restMs > choreRetryMs.min && patched('chores-back-off');
    this.#backOff = { situation, since, until: isLong ? now + restMs : 0 };
  }
}
