import { WorkflowExecutionAlreadyStartedError } from '@temporalio/common';
import {
  CancellationScope,
  ChildWorkflowCancellationType,
  getExternalWorkflowHandle,
  ParentClosePolicy,
  patched,
  startChild,
  uuid4,
} from '@temporalio/workflow';
import { ignore } from '../../domain/async.js';
import { CoppiceError, hasType, problemOf, sandboxNotFound } from '../../domain/errors.js';
import type { CaptureCall, CaptureOutcome } from '../../domain/sandbox/host-calls.js';
import { limits } from '../../domain/limits.js';
import type { SnapshotRef } from '../../domain/fleet/machine.js';
import type { Egress } from '../../domain/sandbox/network.js';
import { resumedSignal } from '../../domain/sandbox/messages.js';
import {
  alreadyRunning,
  childId,
  type ConnectRequest,
  type PauseRequest,
  type ForkRequest,
  type ForkResult,
  recordOfChild,
  type SandboxInput,
  type SnapshotRequest,
  type SnapshotResult,
} from '../../domain/sandbox/sandbox.js';
import { sandboxWorkflowId, workflowTaskMs } from '../../domain/temporal/names.js';
import { presentationOf } from '../../domain/sandbox/visibility.js';
import { briefly, withinMs } from '../shared/activity-options.js';
import type { Hosts } from '../shared/host-calls.js';
import type { SandboxLedger } from './ledger.js';
import type { Placer } from './placer.js';
import { type Recovery, Unrecoverable } from './recovery.js';

/** Each child's input can be 100 KiB, and one workflow task may carry 4 MiB. */
const childrenPerTask = 20;
const maxChildErrorLength = 400;
const catalogWaitMs = 15_000;

type CaptureWish = Partial<Pick<CaptureCall, 'source' | 'childIds' | 'named' | 'diskOnly'>> &
  Pick<PauseRequest, 'requireHealthyGuest' | 'requireIdleMs'>;

export const newOperationId = (): string => uuid4().replaceAll('-', '').slice(-18);

/** What can be done to a sandbox. The caller runs one at a time. */
export class Operations {
  /** Children that may have a VM and have no workflow yet. */
  unbornIds: readonly string[] = [];

  constructor(
    private readonly ledger: SandboxLedger,
    private readonly hosts: Hosts,
    private readonly placer: Placer,
    private readonly recovery: Recovery,
  ) {}

  async start(): Promise<void> {
    const { spec, input } = this.ledger;
    const queueMs = input.firstQueueMs !== undefined && patched('first-queue') ? input.firstQueueMs : undefined;
    const placement = await this.placer.place({
      snapshot: spec.origin,
      isCheckpoint: spec.parentId !== undefined,
      queueMs,
    });
    this.ledger.change({ state: 'running', placement, startedAt: Date.now(), endAt: Date.now() + input.timeoutMs });
  }

  #requireRunning(): void {
    const { state } = this.ledger.status;
    if (state !== 'running') throw new CoppiceError('WrongState', `Sandbox ${this.ledger.spec.sandboxId} is ${state}`);
  }

  async #capture(
    operationId: string,
    summary: string,
    { source = 'runs on', childIds = [], named = false, diskOnly, ...conditions }: CaptureWish,
    stateIfStopped: 'paused' | 'moving' | 'recovering' = 'recovering',
  ): Promise<CaptureOutcome> {
    this.#requireRunning();
    if (!/^[a-z0-9]{8,40}$/.test(operationId)) {
      throw new CoppiceError('BadRequest', 'operationId must be 8 to 40 lowercase letters and digits');
    }
    const { spec, placement } = this.ledger;
    const sequence = this.ledger.nextSequence();
    const call = { sandboxId: spec.sandboxId, operationId: `${operationId}s${sequence}`, placement, sequence };
    const egress = childIds.length > 0 ? this.ledger.status.egress : undefined;
    const outcome = await this.hosts.call(placement, summary, (host) =>
      host.captureSandbox({ ...call, source, childIds, egress, named, diskOnly, ...conditions }),
    );
    const pause = stateIfStopped === 'paused' ? { pause: { at: Date.now(), diskOnly: diskOnly ?? false } } : {};
    this.ledger.change({
      checkpoint: outcome.snapshot,
      state: outcome.sourceRuns ? 'running' : stateIfStopped,
      ...pause,
    });
    return outcome;
  }

  async pause(request: Omit<PauseRequest, 'wait'>): Promise<SnapshotRef> {
    const { operationId, diskOnly, requireHealthyGuest, requireIdleMs, keep } = request;
    const call = { source: 'pauses', diskOnly, requireHealthyGuest, requireIdleMs, named: keep } as const;
    return (await this.#capture(operationId, 'Pause', call, 'paused')).snapshot;
  }

  async checkpoint(operationId: string, keep?: boolean): Promise<SnapshotRef> {
    return (await this.#capture(operationId, 'Checkpoint', { named: keep })).snapshot;
  }

  async connect({ timeoutMs: wishMs, reboot, isFromKeeper, onlyIf }: ConnectRequest): Promise<{ resumed: boolean }> {
    const { state, endAt, pause } = this.ledger.status;
    const { keeperId, sandboxId } = this.ledger.spec;
    if (onlyIf && (onlyIf === 'paused') !== (state === 'paused') && patched('connect-only-if')) {
      throw onlyIf === 'paused' ? alreadyRunning(sandboxId) : sandboxNotFound(sandboxId, 'it is paused');
    }
    const isVisit = keeperId !== undefined && state === 'paused' && !isFromKeeper;
    const timeoutMs = isVisit ? Math.max(wishMs, this.ledger.input.timeoutMs) : wishMs;
    if (state === 'paused' && reboot && !pause?.diskOnly) {
      // Files may exist only in the guest's memory, so it runs once more to write them out.
      await this.recovery.resume({}, timeoutMs);
      await this.pause({ operationId: newOperationId(), diskOnly: true });
    }
    if (state === 'paused') await this.recovery.resume({}, timeoutMs);
    else if (Date.now() + timeoutMs > endAt) this.ledger.change({ endAt: Date.now() + timeoutMs });
    if (isVisit) await getExternalWorkflowHandle(keeperId).signal(resumedSignal).catch(ignore);
    return { resumed: state === 'paused' };
  }

  setTimeout(timeoutMs: number): void {
    if (this.ledger.status.state === 'paused') {
      throw new CoppiceError(
        'SandboxNotFound',
        `Sandbox ${this.ledger.spec.sandboxId} is paused; connect to resume it`,
      );
    }
    this.ledger.change({ endAt: Date.now() + timeoutMs });
  }

  setRetention(seconds: number | null): void {
    const { state, pause } = this.ledger.status;
    const restarted = state === 'paused' ? { at: Date.now(), diskOnly: pause?.diskOnly ?? false } : pause;
    this.ledger.change({ retentionSeconds: seconds ?? undefined, pause: restarted });
  }

  async setNetwork(egress: Egress | undefined): Promise<void> {
    if (this.ledger.status.state === 'running') {
      const { spec, placement } = this.ledger;
      const call = { sandboxId: spec.sandboxId, placement, egress, sequence: this.ledger.nextSequence() };
      await this.hosts.call(placement, 'Change the network', (host) => host.setSandboxNetwork(call));
    }
    this.ledger.change({ egress });
  }

  snapshot({ operationId, target, buildId, replaces, idempotency }: SnapshotRequest): Promise<SnapshotResult> {
    return this.ledger.once(idempotency ?? { key: operationId, fingerprint: '' }, async () => {
      const { snapshot } = await this.#capture(operationId, 'Snapshot', { named: true });
      if (replaces) await this.placer.awaitDurable(snapshot);
      const { spec, input } = this.ledger;
      const build = { buildId, snapshot, machine: spec.machine, defaults: input.defaults, sandboxId: spec.sandboxId };
      try {
        const patiently = withinMs(Math.round(catalogWaitMs * input.pacing.timeScale));
        const addPatiently = () => patiently.addBuild(target, build);
        await (patched('add-build-locally') ? briefly.addBuild(target, build).catch(addPatiently) : addPatiently());
      } catch (error) {
        if (hasType(error, 'BadRequest')) throw error;
        throw new CoppiceError('Unavailable', `The snapshot could not be named. ${problemOf(error).message}`);
      }
      return { snapshot, target };
    });
  }

  fork({ operationId, count, timeoutMs, idempotency }: ForkRequest): Promise<ForkResult> {
    if (!Number.isInteger(count) || count < 1 || count > limits.forkCount) {
      throw new CoppiceError('BadRequest', `count must be from 1 to ${limits.forkCount}`);
    }
    return this.ledger.once(idempotency ?? { key: operationId, fingerprint: '' }, async () => {
      this.#requireRunning();
      const childIds = Array.from({ length: count }, (_, index) => childId(operationId, index));
      const { placement } = this.ledger;
      this.unbornIds = childIds;
      let outcome: CaptureOutcome;
      try {
        outcome = await this.#capture(operationId, `Fork ${count}`, { childIds });
      } catch (error) {
        if (hasType(error, 'VmLost')) await this.hosts.remove(placement.hostId, childIds);
        if (!CancellationScope.current().consideredCancelled) this.unbornIds = [];
        throw error;
      }
      this.unbornIds = [];
      const children = outcome.children.map((child) =>
        child.outcome === 'failed'
          ? { ...child, problem: { ...child.problem, message: child.problem.message.slice(0, maxChildErrorLength) } }
          : child,
      );
      const result = { snapshot: outcome.snapshot, placement, bornAt: Date.now(), children };
      await CancellationScope.nonCancellable(() => this.#startChildren(result, timeoutMs));
      return result;
    });
  }

  async #startChildren(fork: ForkResult, timeoutMs: number): Promise<void> {
    const { defaults, pacing } = this.ledger.input;
    const records = fork.children.flatMap((c) =>
      c.outcome === 'failed' ? [] : recordOfChild(this.ledger.record, fork, c, timeoutMs),
    );
    while (records.length > 0) {
      const starts = records.splice(0, childrenPerTask).map((record) =>
        startChild<(input: SandboxInput) => Promise<void>>('sandbox', {
          ...presentationOf(record, Date.now()),
          workflowId: sandboxWorkflowId(record.spec.sandboxId),
          args: [{ ...record, defaults, pacing, timeoutMs }],
          workflowTaskTimeout: workflowTaskMs(pacing.timeScale),
          parentClosePolicy: ParentClosePolicy.ABANDON,
          cancellationType: ChildWorkflowCancellationType.ABANDON,
        }).catch((error: unknown) => {
          if (!(error instanceof WorkflowExecutionAlreadyStartedError)) throw error;
        }),
      );
      await Promise.all(starts);
    }
  }

  /** The VM is replaced on its own host, which ends the old one only once it has the snapshot. */
  async rollback(snapshot: SnapshotRef): Promise<void> {
    this.#requireRunning();
    const placement = await this.placer.replace(snapshot);
    this.ledger.change({ placement, checkpoint: { ...snapshot, hostId: placement.hostId } });
  }

  async move(operationId: string, hostId: string): Promise<void> {
    const { placement, status } = this.ledger;
    if (placement.hostId !== hostId) return;
    if (status.state === 'paused' && status.checkpoint) return this.placer.awaitDurable(status.checkpoint);
    // Most of the data is uploaded while the sandbox still runs, so it stands still only for the rest.
    await this.placer.awaitDurable(await this.checkpoint(operationId));
    await this.#capture(operationId, 'Pause to move', { source: 'pauses' }, 'moving');
    try {
      await this.recovery.resume({ avoid: hostId });
    } catch (error) {
      if (error instanceof Unrecoverable || CancellationScope.current().consideredCancelled) throw error;
      this.ledger.change({ state: 'recovering' });
      await this.recovery.resume({ only: placement });
      throw error;
    }
  }
}
