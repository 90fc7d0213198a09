/** The one call to a host behind a pause, a checkpoint, a snapshot, a fork and a move. */
import { CoppiceError, hasType, problemOf } from '../../domain/errors.js';
import type { Durability, SnapshotRef } from '../../domain/fleet/machine.js';
import type { EventNote } from '../../domain/sandbox/events.js';
import type { CaptureCall, CaptureOutcome } from '../../domain/sandbox/host-calls.js';
import type { PauseRequest } from '../../domain/sandbox/sandbox.js';
import { requireId } from '../shared/requests.js';
import type { Sandbox } from './sandbox.js';

interface CaptureRequest
  extends
    Partial<Pick<CaptureCall, 'childIds' | 'named' | 'diskOnly'>>,
    Pick<PauseRequest, 'operationId' | 'requireHealthyGuest' | 'requireIdleMs'> {
  /** For Temporal's UI. */
  readonly summary: string;
  readonly event?: EventNote;
  /** Why the sandbox stays stopped afterwards. Without it, the sandbox runs on. */
  readonly stopsTo?: 'pause' | 'move';
}

/** Needs a turn. The snapshot becomes the sandbox's checkpoint. It is `held`: in its host's memory, not yet on a disk. */
export async function capture(sandbox: Sandbox, request: CaptureRequest): Promise<CaptureOutcome> {
  const { ledger, hosts } = sandbox;
  const { operationId, summary, event, stopsTo, childIds = [], named = false, diskOnly, ...conditions } = request;
  sandbox.requireRunning();
  requireId('operationId', operationId);
  const sequence = ledger.nextSequence();
  const call: CaptureCall = {
    sandboxId: ledger.spec.sandboxId,
    operationId: `${operationId}s${sequence}`,
    placement: ledger.placement,
    sequence,
    source: stopsTo ? 'pauses' : 'runs on',
    childIds,
    egress: childIds.length > 0 ? ledger.status.egress : undefined,
    named,
    diskOnly,
  };
  const outcome = await hosts.call(call.placement, summary, (host) => host.captureSandbox({ ...call, ...conditions }));

  const pause = stopsTo === 'pause' ? { pause: { at: Date.now(), diskOnly: diskOnly ?? false } } : {};
  const change = { checkpoint: outcome.snapshot, ...pause };
  if (outcome.sourceRuns) ledger.change(change, event);
  // One that should have run on, and could not be restored, is recovered from this very snapshot.
  else ledger.apply(stopsTo ?? 'lose', change);
  return outcome;
}

/** Takes no turn, so that a slow store holds up only this caller. */
export async function awaitSaved(sandbox: Sandbox, snapshot: SnapshotRef, level: Durability): Promise<void> {
  if (level === 'held') return;
  const { snapshotId, hostId } = snapshot;
  const { spec, status } = sandbox.ledger;
  // A repeated call can be about a snapshot that has long ceased to be the checkpoint.
  const takenAt = status.checkpoint?.snapshotId === snapshotId ? status.checkpoint.takenAt : undefined;
  const call = { snapshotId, level, sandboxId: spec.sandboxId, takenAt };
  try {
    await sandbox.hosts.call({ hostId }, `Wait until ${level}`, (host) => host.awaitSnapshot(call));
  } catch (error) {
    // Not retryable as it stands: the snapshot was taken, and a repeat would take another.
    throw hasType(error, 'Unavailable') ? new CoppiceError('OutcomeUnknown', problemOf(error).message) : error;
  }
}
