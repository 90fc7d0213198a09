import type { SnapshotRef } from '../fleet/machine.js';
import type { Egress } from './network.js';
import type {
  Answer,
  CheckpointRequest,
  ConnectRequest,
  Enrolment,
  ForkRequest,
  ForkResult,
  HostLease,
  MoveRequest,
  PauseRequest,
  RollbackRequest,
  SnapshotRequest,
  SnapshotResult,
} from './sandbox.js';

/** The updates of a `sandbox` workflow, by name. */
export interface SandboxUpdates {
  /** Waits until the sandbox first runs. */
  started: { request: undefined; result: undefined };
  /** Resumes the sandbox if it is paused, and never shortens its life. */
  connect: { request: ConnectRequest; result: { resumed: boolean } };
  setTimeout: { request: ConnectRequest; result: undefined };
  pause: { request: PauseRequest; result: SnapshotRef };
  /** Null keeps a paused sandbox for ever. While it is paused, this also restarts the clock. */
  setRetention: { request: { seconds: number | null }; result: undefined };
  /** Replaces the outbound rules. A paused sandbox has them when it resumes. */
  setNetwork: { request: { egress?: Egress }; result: undefined };
  checkpoint: { request: CheckpointRequest; result: SnapshotRef };
  snapshot: { request: SnapshotRequest; result: SnapshotResult };
  fork: { request: ForkRequest; result: ForkResult };
  rollback: { request: RollbackRequest; result: undefined };
  /** Takes the sandbox off that host, with its processes. */
  move: { request: MoveRequest; result: undefined };
  kill: { request: undefined; result: undefined };
}

export type UpdateName = keyof SandboxUpdates;
export type RequestOf<Name extends UpdateName> = SandboxUpdates[Name]['request'];
export type ResultOf<Name extends UpdateName> = SandboxUpdates[Name]['result'];
export type AnswerOf<Name extends UpdateName> = Answer<ResultOf<Name>>;

export interface SandboxSignals {
  /** A host thinks that the VM is gone. The workflow asks it again before acting. */
  vmMissing: undefined;
  /** The lease was revoked and has been waited out. */
  hostLost: HostLease;
  /** It was started by a release with fewer search attributes, and should set the rest. */
  index: undefined;
  /** Its team has been given a quota or a webhook since it started. */
  enrol: Enrolment;
}

/** For a sandbox's caller, with the id of a host: any call about the sandbox that waits there should be made again. */
export const interruptSignalOf = (sandboxId: string): string => `interrupt-${sandboxId}`;
