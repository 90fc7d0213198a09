/** What a workflow asks of a host. */
import type { Durability, Machine, Size, SnapshotRef } from '../fleet/machine.js';
import type { Team } from '../teams/names.js';
import type { Mount } from '../volumes/mount.js';
import type { Egress } from './network.js';
import type { ForkedChild, Ingress, Placement } from './sandbox.js';
import type { CommandDefaults } from '../templates/template.js';

export interface Placed {
  readonly sandboxId: string;
  readonly placement: Placement;
}

export interface StartCall extends Placed {
  readonly snapshot: SnapshotRef;
  /** False for a template, to which a sandbox is never rolled back. */
  readonly isCheckpoint: boolean;
  readonly isFromSnapshot?: boolean;
  readonly machine: Machine;
  readonly templateId: string;
  readonly defaults: CommandDefaults;
  readonly team?: Team;
  readonly mounts?: readonly Mount[];
  readonly ingress?: Ingress;
  readonly egress?: Egress;
}

export interface NetworkCall extends Placed {
  readonly egress?: Egress;
  /** Rises with each call, so that a late retry of an earlier one changes nothing. */
  readonly sequence: number;
}

export interface CaptureCall extends Placed {
  /** Also the snapshot's id, unless a fork adopts that of its hint. */
  readonly operationId: string;
  /** Rises with each of a sandbox's captures, so that a late retry of an earlier one is refused. */
  readonly sequence: number;
  readonly source: 'runs on' | 'pauses';
  readonly childIds: readonly string[];
  /** Of the children. */
  readonly egress?: Egress;
  /** Keeps the snapshot until it is durable, even if the sandbox ends. */
  readonly named: boolean;
  /** For a pause: syncs the guest's files and leaves out its memory. */
  readonly diskOnly?: boolean;
  readonly requireHealthyGuest?: boolean;
  /**
   * Set for a checkpoint after an episode's step, which the sandbox's workflow knows nothing of. It gets only this pin,
   * and such captures have a sequence of their own.
   */
  readonly stepPin?: string;
  /** Set by a host for its own capture on a fork's hint. That too has a pin and a journal entry of its own. */
  readonly isHinted?: true;
}

export interface CaptureOutcome {
  readonly snapshot: SnapshotRef;
  /** False after a pause, or if the source could not be restored. */
  readonly sourceRuns: boolean;
  readonly children: readonly ForkedChild[];
}

export interface AwaitCall {
  readonly snapshotId: string;
  readonly level: Durability;
  /** With this, `durable` also means that the snapshot is recorded as that sandbox's checkpoint. */
  readonly sandboxId?: string;
  /** With this too, a host that no longer has the snapshot checks that it, or a later one, was recorded. */
  readonly takenAt?: number;
}

export interface Inspection {
  readonly running: boolean;
  readonly reason: string;
  /** The sandbox's newest checkpoint on this host. */
  readonly checkpoint?: SnapshotRef;
}

export interface BootCall {
  readonly snapshotId: string;
  readonly size: Size;
}
