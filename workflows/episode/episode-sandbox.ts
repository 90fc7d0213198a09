import { CancellationScope, patched, sleep, startChild, workflowInfo } from '@temporalio/workflow';
import { backoffMs } from '../../domain/async.js';
import { CoppiceError, hasType, lacksRoom, problemOf } from '../../domain/errors.js';
import type { SnapshotRef } from '../../domain/fleet/machine.js';
import {
  type EpisodeCheckpoint,
  metadataKeys,
  type Phase,
  type TaskCall,
  type TaskPlan,
} from '../../domain/rl/messages.js';
import { planAt } from '../../domain/rl/subtasks.js';
import { guestFaults, isGuestsDoing } from '../../domain/sandbox/faults.js';
import type { Egress } from '../../domain/sandbox/network.js';
import type { Placement } from '../../domain/sandbox/sandbox.js';
import { sandboxInputOf, type SandboxOrigin, startOptionsOf } from '../../domain/sandbox/start.js';
import { type HostActivities, rlControl } from '../shared/activity-options.js';
import { outlivesParent } from '../shared/children.js';
import { Hosts } from '../shared/host-calls.js';

/** Under the deadline of a call to a host. */
export const maxWaitMs = 240_000;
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

export interface SandboxStart {
  readonly role: 'setup' | 'inspection' | Phase;
  readonly origin: SandboxOrigin;
  readonly egress: Egress | undefined;
}

/** A sandbox that starts from a checkpoint is a fork of the sandbox that it was taken from. */
export function originAt(plan: TaskPlan, { snapshot, sandboxId, rootId }: EpisodeCheckpoint): SandboxOrigin {
  return { image: plan.environment.image, snapshot, parent: { sandboxId, rootId } };
}

/** Both give a snapshot. After a `checkpoint` the sandbox runs on. */
export type CaptureKind = 'pause' | 'checkpoint';

/** The episode, or the group's set-up, that a sandbox belongs to. */
export interface SandboxOwner {
  readonly plan: TaskPlan;
  readonly metadata: Readonly<Record<string, string>>;
  /** Its sandboxes end by themselves after this, should its workflow be terminated. */
  readonly lifetimeMs: number;
}

/** For the sandboxes of that subtask. */
export const ownerAt = (owner: SandboxOwner, subtask: number | undefined): SandboxOwner => ({
  ...owner,
  plan: planAt(owner.plan, subtask),
});

/** One sandbox of an episode. It rides out moves and restarts, and never accepts a rollback. */
export class EpisodeSandbox {
  readonly hosts: Hosts;
  #placement: Placement | undefined;

  constructor(
    readonly sandboxId: string,
    private readonly owner: SandboxOwner,
  ) {
    this.hosts = new Hosts(owner.plan.pacing.timeScale);
    this.hosts.listenFor(sandboxId);
  }

  #withHeaderRules(egress: Egress | undefined): Egress | undefined {
    const { headerRules } = this.owner.plan;
    return headerRules ? { allowOut: [], denyOut: [], ...egress, headerRules } : egress;
  }

  async start({ role, origin, egress }: SandboxStart): Promise<void> {
    const { sandboxId } = this;
    const { plan, metadata, lifetimeMs } = this.owner;
    const input = sandboxInputOf(origin, {
      spec: {
        sandboxId,
        team: plan.team,
        metadata: { ...metadata, [metadataKeys.role]: role },
        onTimeout: 'kill',
        ingress: plan.hasPrivatePorts ? { allowPublicTraffic: false } : undefined,
        checkpointSeconds: 0,
        callerId: workflowInfo().workflowId,
        // Whoever uses it through its id need not know of idle pauses.
        ...(role === 'agent' && { autoResume: true, keeperId: workflowInfo().workflowId }),
      },
      pacing: plan.pacing,
      timeoutMs: lifetimeMs,
      retentionSeconds: Math.ceil(lifetimeMs / 1000),
      egress: this.#withHeaderRules(egress),
      enrolment: plan.enrolment,
      waitsForQuota: plan.enrolment?.isCounted,
    });
    await CancellationScope.nonCancellable(() =>
      startChild('sandbox', { ...startOptionsOf(input), ...outlivesParent }),
    );
    const { placement } = await this.#ask(() => rlControl.awaitSandbox(sandboxId));
    this.#placement = placement;
  }

  /** Asks the sandbox's workflow, through an activity, until the answer is clear. Any loss becomes `SandboxLost`. */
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
        if (!isUnclear && !(waitsForRoom && lacksRoom(error))) throw error;
        await sleep(backoffMs(attempt, 100, 5000));
        continue;
      }
      if (answer.loss !== undefined) throw new SandboxLost(answer.loss);
      return answer;
    }
  }

  /** Resumes it if it is paused, and says where it runs. */
  async wake(): Promise<Placement> {
    const { metadata, lifetimeMs } = this.owner;
    // Nobody is waiting for a rollout's episode, and its work would be lost with it.
    const waitsForRoom = metadataKeys.rollout in metadata;
    if (!this.#placement) {
      const { placement } = await this.#ask(() => rlControl.wakeSandbox(this.sandboxId, lifetimeMs), waitsForRoom);
      this.#placement = placement;
    }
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
    let failures = 0;
    while (leftMs > 0) {
      const placement = await this.wake();
      const call = {
        sandboxId: this.sandboxId,
        placement,
        taskId: plan.taskId,
        phase,
        subtask: plan.subtask,
        waitMs: Math.min(leftMs, maxWaitMs),
      };
      try {
        // Temporal hands "nothing" back as null.
        const value = (await this.hosts.call(placement, summary, (host) => work(host, call))) ?? undefined;
        if (value !== undefined) return value;
        leftMs -= call.waitMs;
      } catch (error) {
        throwIfFallen(error);
        if (!hasType(error, 'VmLost', 'HostLost', 'SandboxNotFound', 'Unavailable')) throw error;
        this.#placement = undefined;
        await sleep(backoffMs(failures, 100, 10_000));
        failures++;
      }
    }
    throw new SandboxLost(guestFaults.silent);
  }

  async setNetwork(egress: Egress | undefined): Promise<void> {
    await this.#ask(() => rlControl.changeSandboxNetwork(this.sandboxId, { egress: this.#withHeaderRules(egress) }));
  }

  /** With `requireIdleMs`, fails with WrongState if it has been used through its id within that time. */
  async capture(kind: CaptureKind, requireIdleMs?: number): Promise<SnapshotRef> {
    if (kind === 'pause') this.#placement = undefined;
    const { snapshot } = await this.#ask(() => rlControl.keepSandbox(this.sandboxId, kind, requireIdleMs));
    return snapshot;
  }

  kill(): Promise<void> {
    return CancellationScope.nonCancellable(() =>
      // An older worker's answer for one that has been told, and ends when it can.
      rlControl.killSandbox(this.sandboxId).catch((error: unknown) => {
        if (!hasType(error, 'OutcomeUnknown')) throw error;
      }),
    );
  }
}
