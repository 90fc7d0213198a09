import { CoppiceError, type Problem } from '../errors.js';
import type { Durability, Machine, SnapshotRef } from '../fleet/machine.js';
import type { Team } from '../teams/names.js';
import type { Mount } from '../volumes/mount.js';
import type { LifecycleEvent } from './events.js';
import type { Egress } from './network.js';
import type { SandboxState } from './states.js';
import type { CommandDefaults, TemplateTarget } from '../templates/template.js';

export const alreadyRunning = (sandboxId: string): CoppiceError =>
  new CoppiceError('WrongState', `Sandbox ${sandboxId} is already running`);

export interface HostLease {
  readonly hostId: string;
  readonly generation: number;
}

/** One stay of a sandbox on a host. Anything that carries an older epoch is refused. */
export interface Placement extends HostLease {
  readonly epoch: number;
}

/** The host that the API would choose for a start, and has sent a hint to. */
export interface HintedHost extends HostLease {
  /** When the API read the list of hosts that it chose from. */
  readonly readAt: number;
}

/** How traffic from outside reaches the guest's ports. */
export interface Ingress {
  /** False means that ports need the traffic token. */
  readonly allowPublicTraffic?: boolean;
  /** Replaces the Host header. `${PORT}` stands for the port. */
  readonly maskRequestHost?: string;
  /** Where the guest speaks TLS. */
  readonly httpsPorts?: readonly number[];
  /** Where a code interpreter listens. It always needs the traffic token, and is told the sandbox's variables. */
  readonly interpreterPort?: number;
}

/** What a sandbox does for its team. */
export interface Enrolment {
  /** Against the team's quota. */
  readonly isCounted: boolean;
  /** To the team's webhooks. */
  readonly reportsEvents: boolean;
}

/** What never changes. */
export interface SandboxSpec {
  readonly sandboxId: string;
  readonly team?: Team;
  readonly rootId: string;
  readonly parentId?: string;
  /** The snapshot it started from. */
  readonly origin: SnapshotRef;
  readonly templateId: string;
  readonly templateName?: string;
  readonly machine: Machine;
  readonly mounts?: readonly Mount[];
  readonly metadata: Readonly<Record<string, string>>;
  readonly onTimeout: 'kill' | 'pause';
  /** Whether a pause at the timeout keeps only the disk. */
  readonly pausesDiskOnly?: boolean;
  /** Whether traffic wakes it from a pause. */
  readonly autoResume?: boolean;
  readonly ingress?: Ingress;
  /** What it was created with, and so what a wake by traffic grants. */
  readonly timeoutMs?: number;
  readonly allowInternetAccess?: boolean;
  /** 0 means never. */
  readonly checkpointSeconds: number;
  readonly createdAt: number;
  /** Of the request that made it, where that had an idempotency key. */
  readonly fingerprint?: string;
  /** The workflow that pauses it when idle. If another caller resumes it, it keeps its life, and that workflow is told. */
  readonly keeperId?: string;
  /** The workflow that works in it through its host, and is told when that host or its worker dies. */
  readonly callerId?: string;
}

export interface Recovery {
  readonly at: number;
  readonly reason: string;
  readonly fromHostId: string;
  readonly snapshotId: string;
  readonly rolledBackTo: number;
}

export interface SandboxStatus {
  /** Rises with every change, so that of two copies the newer can be told. */
  readonly revision: number;
  readonly state: SandboxState;
  /** The newest one, also while the sandbox is paused. */
  readonly placement?: Placement;
  readonly checkpoint?: SnapshotRef;
  readonly startedAt: number;
  readonly endAt: number;
  /** Of the newest pause. */
  readonly pause?: { readonly at: number; readonly diskOnly: boolean };
  /** How long it may stay paused before it is deleted. Absent means for ever. */
  readonly retentionSeconds?: number;
  /** Absent means all of the public internet. */
  readonly egress?: Egress;
  /** Why it ended. */
  readonly reason?: string;
  readonly recoveryCount: number;
  readonly recoveries: readonly Recovery[];
  readonly enrolment?: Enrolment;
  /** The latest, oldest first. */
  readonly events?: readonly LifecycleEvent[];
}

export interface SandboxRecord {
  readonly spec: SandboxSpec;
  readonly status: SandboxStatus;
}

/** Settings that a workflow takes from whoever starts it. */
export interface Pacing {
  /** Stretches every deadline, for slow machines. */
  readonly timeScale: number;
  /** How long a sandbox may wait for a host with room. */
  readonly queueMs: number;
}

export interface Idempotency {
  readonly key: string;
  readonly fingerprint: string;
}

export interface Remembered extends Idempotency {
  readonly result: ForkResult | SnapshotResult;
}

export interface SandboxInput {
  readonly spec: SandboxSpec;
  readonly defaults: CommandDefaults;
  readonly pacing: Pacing;
  readonly timeoutMs: number;
  readonly retentionSeconds?: number;
  readonly egress?: Egress;
  readonly enrolment?: Enrolment;
  /** At its first start it waits for room in its team's quota, as it would for room on a host. */
  readonly waitsForQuota?: boolean;
  /** Its origin is a snapshot of a sandbox, whose processes must not run before it does. */
  readonly isFromSnapshot?: boolean;
  /** In place of `pacing.queueMs` for its first start, since its caller has already waited. */
  readonly firstQueueMs?: number;
  /** Its caller waits no longer, and nobody else knows of it. If it is not running by then, it ends. */
  readonly startWithinMs?: number;
  /** For its first VM. */
  readonly hinted?: HintedHost;
  /** Its first VM starts there, or nowhere. */
  readonly onlyOn?: HostLease;
  /** Given by a parent to its fork, and by a run to the one that continues it. */
  readonly status?: SandboxStatus;
  readonly carried?: { readonly epoch: number; readonly sequence: number; readonly remembered: readonly Remembered[] };
}

export interface Operation {
  /** Random, and new with each call. The snapshot's id and the children's ids are made from it. */
  readonly operationId: string;
}

export interface CheckpointRequest extends Operation {
  /** Uploads the snapshot even if the sandbox ends or takes another. The caller must then give it a root. */
  readonly keep?: boolean;
  readonly wait: Durability;
}

export interface PauseRequest extends CheckpointRequest {
  /** The next resume then boots from the disk. */
  readonly diskOnly?: boolean;
  /** Fails, and leaves the sandbox running, if its agent is silent. */
  readonly requireHealthyGuest?: boolean;
  /** Fails with WrongState, and leaves the sandbox running, unless no client has used it for this long. */
  readonly requireIdleMs?: number;
}

export interface ConnectRequest {
  readonly timeoutMs: number;
  /** A paused sandbox boots from its disk, whatever its pause kept. */
  readonly reboot?: boolean;
  readonly isFromKeeper?: boolean;
  readonly hinted?: HintedHost;
  /** Refuses the call, and changes nothing, if the sandbox is in the other state. */
  readonly onlyIf?: 'paused' | 'running';
}

export interface ForkRequest extends Operation {
  readonly count: number;
  readonly timeoutMs: number;
  readonly idempotency?: Idempotency;
  /** If the source is on this host, the answer does not wait for the workflows of children that run. */
  readonly answersEarlyOn?: string;
}

export type ForkedChild =
  | { readonly sandboxId: string; readonly outcome: 'running' }
  /** The source's host had no room, and the child's own workflow is finding one that has. */
  | { readonly sandboxId: string; readonly outcome: 'spilled' }
  | { readonly sandboxId: string; readonly outcome: 'failed'; readonly problem: Problem };

export interface ForkResult {
  readonly snapshot: SnapshotRef;
  readonly placement: Placement;
  readonly bornAt: number;
  readonly children: readonly ForkedChild[];
}

export interface SnapshotRequest extends Operation {
  readonly target: TemplateTarget;
  readonly buildId: string;
  /** The name is in use. It then moves only once the new snapshot is durable, so that it never names a lost one. */
  readonly replaces?: boolean;
  readonly wait: Durability;
  readonly idempotency?: Idempotency;
}

export interface SnapshotResult {
  readonly snapshot: SnapshotRef;
  readonly target: TemplateTarget;
}

export interface MoveRequest extends Operation {
  /** The host to leave. */
  readonly hostId: string;
  /** By default, any other that has room. */
  readonly to?: HostLease;
}

export interface RollbackRequest {
  readonly snapshot: SnapshotRef;
}

/** Every update answers with the record as it left it. */
export interface Answer<Result = undefined> {
  readonly record: SandboxRecord;
  readonly result: Result;
}

export const childIdsOf = (operationId: string, count: number): string[] =>
  Array.from({ length: count }, (_, index) => operationId + String(index).padStart(2, '0'));

/** The record of a fork at its birth. Both its parent's workflow and the API work it out. */
export function recordOfChild(
  { spec: parent, status: { retentionSeconds, egress, enrolment } }: SandboxRecord,
  fork: ForkResult,
  child: ForkedChild,
  timeoutMs: number,
): SandboxRecord {
  const birth = { number: 1, kind: 'created', at: fork.bornAt, startedAt: fork.bornAt } as const;
  return {
    spec: {
      ...parent,
      sandboxId: child.sandboxId,
      parentId: parent.sandboxId,
      origin: fork.snapshot,
      createdAt: fork.bornAt,
      fingerprint: undefined,
      keeperId: undefined,
      callerId: undefined,
    },
    status: {
      revision: 0,
      state: child.outcome === 'running' ? 'running' : 'starting',
      placement: { ...fork.placement, epoch: 1 },
      checkpoint: fork.snapshot,
      startedAt: fork.bornAt,
      endAt: fork.bornAt + timeoutMs,
      retentionSeconds,
      egress,
      enrolment,
      events: child.outcome === 'running' ? [birth] : undefined,
      recoveryCount: 0,
      recoveries: [],
    },
  };
}

export const firstStatus = ({ spec, timeoutMs, retentionSeconds, egress, enrolment }: SandboxInput): SandboxStatus => ({
  retentionSeconds,
  egress,
  enrolment,
  revision: 0,
  state: 'starting',
  startedAt: spec.createdAt,
  endAt: spec.createdAt + timeoutMs,
  recoveryCount: 0,
  recoveries: [],
});

/** When a paused sandbox will be deleted, if ever. */
export function expiryOf({ state, pause, retentionSeconds }: SandboxStatus): number | undefined {
  return state === 'paused' && pause && retentionSeconds !== undefined ? pause.at + 1000 * retentionSeconds : undefined;
}
