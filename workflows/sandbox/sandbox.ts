import { CancellationScope, patched, workflowInfo } from '@temporalio/workflow';
import { CoppiceError, hasType, problemOf, sandboxNotFound } from '../../domain/errors.js';
import type { SandboxInput } from '../../domain/sandbox/sandbox.js';
import { hasEnded } from '../../domain/sandbox/states.js';
import { Entity } from '../shared/entity.js';
import { Hosts } from '../shared/host-calls.js';
import { SandboxLedger } from './ledger.js';
import { Placer } from './placer.js';
import { Quota } from './quota.js';
import { Recovery, Unrecoverable } from './recovery.js';
import { Reporter } from './reporter.js';

/** One sandbox, as its operations see it. It starts it, gives each operation its turn, and ends it. */
export class Sandbox {
  readonly entity: Entity;
  readonly ledger: SandboxLedger;
  readonly hosts: Hosts;
  readonly placer: Placer;
  readonly recovery: Recovery;
  readonly quota: Quota;
  readonly reporter = new Reporter();
  /** A fork's children that may have a VM and have no workflow yet. They are removed if the sandbox ends just then. */
  unbornIds: readonly string[] = [];
  /** A fork has been answered, and still has its turn. Temporal starts no child of a run that has closed. */
  isStartingChildren = false;
  /** Set only once its chores have stopped. A refused update wakes no condition, so refusing sooner could wedge it. */
  isWindingDown = false;
  #startFailure: CoppiceError | undefined;
  #isLossSuspected = false;
  #suspicionCount = 0;

  constructor(input: SandboxInput) {
    this.ledger = new SandboxLedger(input, (event) => this.reporter.report(this.ledger.record, event));
    this.quota = new Quota(this.ledger);
    this.hosts = new Hosts(input.pacing.timeScale);
    this.placer = new Placer(this.ledger, this.hosts);
    this.recovery = new Recovery(this.ledger, this.hosts, this.placer);
    this.entity = new Entity({
      refusal: () => sandboxNotFound(input.spec.sandboxId, this.ledger.status.reason ?? 'it was killed'),
      onFailure: (error) => this.#noteFailure(error),
    });
  }

  get hasEnded(): boolean {
    return hasEnded(this.ledger.status.state);
  }

  get startFailure(): CoppiceError | undefined {
    return this.#startFailure;
  }

  get isLossSuspected(): boolean {
    return this.#isLossSuspected;
  }

  get suspicionCount(): number {
    return this.#suspicionCount;
  }

  /** What a new run would not know of. */
  get hasUnfinishedBusiness(): boolean {
    return this.#isLossSuspected || this.entity.isEnding;
  }

  /** `work` finds the sandbox running or paused: one that is new is started first, and one that was lost, recovered. */
  operate<Value>(work: () => Promise<Value> | Value): Promise<Value> {
    return this.entity.takeTurn(async () => {
      await this.checkSuspectedLoss();
      if (this.ledger.status.state === 'starting') await this.#startUnlessAbandoned();
      if (this.ledger.status.state === 'recovering') await this.recovery.restore();
      return work();
    });
  }

  requireRunning(): void {
    const { spec, status } = this.ledger;
    if (status.state !== 'running') {
      throw new CoppiceError('WrongState', `Sandbox ${spec.sandboxId} is ${status.state}`);
    }
  }

  #noteFailure(error: unknown): void {
    if (error instanceof Unrecoverable) void this.end('fail', error.message);
    // A call that a kill cut short says so, in place of the cancellation.
    else if (!this.#startFailure) this.entity.requireOpen();
    if (hasType(error, 'VmLost', 'HostLost', 'VmFailed') && this.ledger.status.state === 'running') this.suspectLoss();
  }

  suspectLoss(): void {
    this.#isLossSuspected = true;
    this.#suspicionCount++;
  }

  /** Needs a turn. */
  async checkSuspectedLoss(): Promise<void> {
    if (!this.#isLossSuspected) return;
    this.#isLossSuspected = false;
    try {
      await this.recovery.checkVm();
    } catch (error) {
      this.#isLossSuspected = true;
      throw error;
    }
  }

  async #startUnlessAbandoned(): Promise<void> {
    const { startWithinMs = Infinity } = this.ledger.input;
    const isAbandoned = (): boolean =>
      Date.now() - workflowInfo().startTime.getTime() > startWithinMs && patched('abandoned-start');
    try {
      if (isAbandoned()) throw new CoppiceError('Unavailable', 'The sandbox could not be started in time');
      await this.#start();
      if (isAbandoned()) void this.end('kill', 'its caller had given up');
    } catch (error) {
      if (!CancellationScope.current().consideredCancelled) {
        const { type, message } = problemOf(error);
        this.#startFailure = new CoppiceError(type, message);
        void this.end('fail', message);
      }
      throw error;
    }
  }

  async #start(): Promise<void> {
    const { spec, input } = this.ledger;
    const queueMs = input.firstQueueMs !== undefined && patched('first-queue') ? input.firstQueueMs : undefined;
    const isFork = spec.parentId !== undefined;
    const { hinted } = input;
    const only = input.onlyOn && patched('named-host') ? input.onlyOn : undefined;
    if (this.quota.applies) await this.quota.takeForStart();
    const placement = await this.placer.place({ snapshot: spec.origin, isCheckpoint: isFork, queueMs, hinted, only });
    this.ledger.apply('start', { placement, startedAt: Date.now(), endAt: Date.now() + input.timeoutMs });
  }

  /** Cuts short the operation in progress, and removes the sandbox from every host that may have a VM of it. */
  end(event: 'kill' | 'fail', reason: string): Promise<void> {
    return this.entity.end(async () => {
      const { spec, status } = this.ledger;
      const attemptedHostId = this.#startFailure ? undefined : this.placer.attemptedHostId;
      const hostIds = new Set([status.placement?.hostId, attemptedHostId]);
      const sandboxIds = [spec.sandboxId, ...this.unbornIds];
      await Promise.all([...hostIds].map(async (hostId) => hostId && this.hosts.remove(hostId, sandboxIds)));
      if (this.quota.applies) await this.quota.giveBack(sandboxIds);
      this.ledger.apply(event, { reason, endAt: Date.now() });
    });
  }
}
