import {
  CancellationScope,
  ChildWorkflowCancellationType,
  ParentClosePolicy,
  patched,
  sleep,
  startChild,
  workflowInfo,
} from '@temporalio/workflow';
import { backoffMs } from '../../domain/async.js';
import { CoppiceError, hasType, problemOf } from '../../domain/errors.js';
import type { SnapshotRef } from '../../domain/fleet/machine.js';
import type { Egress } from '../../domain/sandbox/network.js';
import {
  type EpisodeCheckpoint,
  metadataKeys,
  type Phase,
  type TaskCall,
  type TaskPlan,
} from '../../domain/rl/messages.js';
import type { Image } from '../../domain/sandbox/start.js';
import { guestFaults, isGuestsDoing } from '../../domain/sandbox/faults.js';
import { firstStatus, type Placement, type SandboxInput } from '../../domain/sandbox/sandbox.js';
import { sandboxWorkflowId, workflowTaskMs } from '../../domain/temporal/names.js';
import { presentationOf } from '../../domain/sandbox/visibility.js';
import { type HostActivities, Hosts } from '../shared/host-calls.js';
import { control } from '../shared/rl-activities.js';

/** Under the deadline of a call to a host. */
const maxWaitMs = 240_000;
/** For a guest to answer after its command's own deadline, and for files to be moved. */
const graceMs = 120_000;

/** The sandbox no longer has the state that its episode knows. */
export class SandboxLost extends CoppiceError {
  constructor(
    reason: string,
    readonly isFall = isGuestsDoing(reason),
  ) {
    super('VmLost', reason);
  }
}

/** One or two can be chance. */
export const maxFalls = 3;

export const blamesAgents = (): boolean => patched('blame-agents');

/** A fall is a loss that the guest brought on itself: it went down, hung, or broke its link. */
export const isFall = (error: unknown): error is SandboxLost & { isFall: true } =>
  error instanceof SandboxLost && error.isFall && blamesAgents();

/** A guest that cannot be woken or spoken to is as lost as one that has gone. */
function throwIfFallen(error: unknown): void {
  const { type, message } = problemOf(error);
  if (type === 'VmFailed' && isGuestsDoing(message) && blamesAgents()) throw new SandboxLost(message);
}

export interface SandboxOrigin {
  readonly role: 'setup' | Phase;
  readonly image: Image;
  readonly from: Pick<EpisodeCheckpoint, 'snapshot'> & Partial<Pick<EpisodeCheckpoint, 'sandboxId' | 'rootId'>>;
  readonly isFromSnapshot?: boolean;
  readonly egress: Egress | undefined;
}

export interface Owner {
  readonly plan: TaskPlan;
  readonly metadata: Readonly<Record<string, string>>;
  /** Its sandboxes end by themselves after this, should its workflow be terminated. */
  readonly lifetimeMs: number;
}

/** One sandbox of an episode. It rides out moves and restarts, and never accepts a rollback. */
export class EpisodeSandbox {
  readonly #hosts: Hosts;
  #placement: Placement | undefined;

  constructor(
    readonly sandboxId: string,
    private readonly owner: Owner,
  ) {
    this.#hosts = new Hosts(owner.plan.pacing.timeScale);
  }

  /** A sandbox that starts from another's snapshot is a fork of it, and is placed like one. */
  async start({ role, image: { defaults, ...image }, from, isFromSnapshot, egress }: SandboxOrigin): Promise<void> {
    const { sandboxId } = this;
    const { plan, metadata, lifetimeMs: timeoutMs } = this.owner;
    const spec = {
      ...image,
      sandboxId,
      parentId: from.sandboxId,
      rootId: from.rootId ?? sandboxId,
      origin: from.snapshot,
      metadata: { ...metadata, [metadataKeys.role]: role },
      onTimeout: 'kill',
      checkpointSeconds: 0,
      createdAt: Date.now(),
      // Whoever uses it through its id need not know of idle pauses.
      ...(role === 'agent' && { autoResume: true, keeperId: workflowInfo().workflowId }),
    } as const;
    const input = {
      spec,
      defaults,
      pacing: plan.pacing,
      timeoutMs,
      retentionSeconds: Math.ceil(timeoutMs / 1000),
      egress,
      isFromSnapshot,
    };
    await CancellationScope.nonCancellable(() =>
      startChild<(input: SandboxInput) => Promise<void>>('sandbox', {
        ...presentationOf({ spec, status: firstStatus(input) }, Date.now()),
        workflowId: sandboxWorkflowId(sandboxId),
        args: [input],
        workflowTaskTimeout: workflowTaskMs(plan.pacing.timeScale),
        parentClosePolicy: ParentClosePolicy.ABANDON,
        cancellationType: ChildWorkflowCancellationType.ABANDON,
      }),
    );
    this.#placement = (await this.#ask(() => control.awaitSandbox(sandboxId))).placement;
  }

  async #ask<Answer extends { loss?: string }>(call: () => Promise<Answer>, waitsForRoom = false): Promise<Answer> {
    for (let attempt = 0; ; attempt++) {
      let answer: Answer;
      try {
        answer = await call();
      } catch (error) {
        if (hasType(error, 'SandboxNotFound', 'SnapshotLost')) throw new SandboxLost(problemOf(error).message);
        throwIfFallen(error);
        // The sandbox's own workflow finds out what these meant, and the next answer says.
        const isUnclear = hasType(error, 'OutcomeUnknown') || (hasType(error, 'VmLost', 'HostLost') && attempt < 10);
        if (!isUnclear && !(waitsForRoom && hasType(error, 'NoCapacity'))) throw error;
        await sleep(backoffMs(attempt, 100, 5000));
        continue;
      }
      if (answer.loss !== undefined) throw new SandboxLost(answer.loss);
      return answer;
    }
  }

  async wake(): Promise<Placement> {
    const { metadata, lifetimeMs } = this.owner;
    // Nobody is waiting for a rollout's episode, and its work would be lost with it.
    const waitsForRoom = metadataKeys.rollout in metadata;
    this.#placement ??= (
      await this.#ask(() => control.wakeSandbox(this.sandboxId, lifetimeMs), waitsForRoom)
    ).placement;
    if (!this.#placement) throw new SandboxLost('The sandbox never started');
    return this.#placement;
  }

  /** Repeats `work` on whichever host has the sandbox, until it gives a value. `limitMs` is the work's own deadline. */
  async call<Value>(
    summary: string,
    phase: Phase,
    limitMs: number,
    work: (host: HostActivities, call: TaskCall) => Promise<Value | undefined>,
  ): Promise<Value> {
    const { plan } = this.owner;
    let leftMs = limitMs + graceMs * plan.pacing.timeScale;
    for (let failures = 0; leftMs > 0;) {
      const placement = await this.wake();
      const call = {
        sandboxId: this.sandboxId,
        placement,
        taskId: plan.taskId,
        phase,
        waitMs: Math.min(leftMs, maxWaitMs),
      };
      try {
        // Temporal hands "nothing" back as null.
        const value = (await this.#hosts.call(placement, summary, (host) => work(host, call))) ?? undefined;
        if (value !== undefined) return value;
        leftMs -= call.waitMs;
      } catch (error) {
        throwIfFallen(error);
        if (!hasType(error, 'VmLost', 'HostLost', 'SandboxNotFound', 'Unavailable')) throw error;
        this.#placement = undefined;
        await sleep(backoffMs(failures++, 100, 10_000));
      }
    }
    throw new SandboxLost(guestFaults.silent);
  }

  async setNetwork(egress: Egress | undefined): Promise<void> {
    await this.#ask(() => control.changeSandboxNetwork(this.sandboxId, { egress }));
  }

  /** With `requireIdleMs`, fails with WrongState if it has been used through its id within that time. */
  async keep(how: 'pause' | 'checkpoint', requireIdleMs?: number): Promise<SnapshotRef> {
    if (how === 'pause') this.#placement = undefined;
    return (await this.#ask(() => control.keepSandbox(this.sandboxId, how, requireIdleMs))).snapshot;
  }

  kill(): Promise<void> {
    return CancellationScope.nonCancellable(() =>
      // An older worker's answer for one that has been told, and ends when it can.
      control.killSandbox(this.sandboxId).catch((error: unknown) => {
        if (!hasType(error, 'OutcomeUnknown')) throw error;
      }),
    );
  }
}
