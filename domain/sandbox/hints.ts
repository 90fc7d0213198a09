/**
 * What the API tells a host directly while Temporal records a call, so that the host can prepare for the activity.
 * A hint gives no right to run anything. It may be lost, repeated, late or wrong, and that costs only time.
 */
import type { Machine } from '../fleet/machine.js';
import type { Egress } from './network.js';

/** A create or a resume will probably come to this host. */
export interface StartHint {
  readonly kind: 'start';
  readonly sandboxId: string;
  readonly snapshotId: string;
  readonly machine: Machine;
  readonly egress?: Egress;
}

/** A fork of a sandbox on this host has been asked for. */
export interface ForkHint {
  readonly kind: 'fork';
  readonly sandboxId: string;
  readonly childIds: readonly string[];
}

export type Hint = StartHint | ForkHint;

export const hintPath = '/hint';
