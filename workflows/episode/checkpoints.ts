/**
 * An episode's own checkpoints, each between two steps. Recoveries, branches and verifiers start from them.
 *
 * Those of `checkpointEvery` come back with their step (host/rl/step-checkpoints.ts), and their host holds and uploads
 * them. Any other is asked of the sandbox's workflow, and held from here.
 */
import { patched, workflowInfo } from '@temporalio/workflow';
import { hasType } from '../../domain/errors.js';
import type { Durability, SnapshotRef } from '../../domain/fleet/machine.js';
import { rlLimits } from '../../domain/rl/limits.js';
import { type EpisodeCheckpoint, type EpisodeState, leafHoldId } from '../../domain/rl/messages.js';
import { subtaskIndexOf } from '../../domain/rl/subtasks.js';
import { rolloutWorkflowId } from '../../domain/temporal/names.js';
import { rlControl } from '../shared/activity-options.js';
import { Hosts } from '../shared/host-calls.js';
import type { CaptureKind } from './episode-sandbox.js';
import type { Episode } from './episode.js';

/** Needs a turn. A sandbox that has stayed paused has not changed since its last checkpoint, and gives that. */
export async function takeCheckpoint(
  episode: Episode,
  kind: CaptureKind,
  requireIdleMs?: number,
): Promise<EpisodeCheckpoint> {
  const { ledger } = episode;
  if (ledger.view.state === 'paused') await catchUpWithSandbox(episode);
  const last = ledger.state.checkpoints.at(-1);
  if (ledger.view.state === 'paused' && last) return last;

  const sandbox = episode.requireSandbox();
  const taken = checkpointOf(ledger.state, sandbox.sandboxId, await sandbox.capture(kind, requireIdleMs));
  const change = { checkpoints: withCheckpoint(ledger.state.checkpoints, taken) };
  if (kind === 'pause') ledger.apply('pause', change);
  else ledger.change(change);
  await retainSnapshots(episode);
  return taken;
}

/** Of an episode that is in this state. */
export function checkpointOf(state: EpisodeState, sandboxId: string, snapshot: SnapshotRef): EpisodeCheckpoint {
  const { checkpoints, storedBytes, ending, view } = state;
  const rootId = checkpoints.at(-1)?.rootId ?? sandboxId;
  const { nextIndex: step, timings } = view;
  return {
    step,
    snapshot,
    sandboxId,
    rootId,
    agentMs: timings.agentMs,
    storedBytes,
    ending,
    subtask: subtaskIndexOf(view),
  };
}

/** A full list loses one that a later one of the same step stands in for, or else its oldest. */
export function withCheckpoint(kept: readonly EpisodeCheckpoint[], taken: EpisodeCheckpoint): EpisodeCheckpoint[] {
  const all = [...kept, taken];
  if (all.length <= rlLimits.checkpoints) return all;
  // The first stays, so that the set-up never has to run again.
  const twin = all.findIndex(({ step }, at) => at > 0 && all[at + 1]?.step === step);
  const dropped = twin > 0 && patched('drop-twin-checkpoints') ? twin : 1;
  return all.filter((_, at) => at !== dropped);
}

/** Whether the step that is about to be taken should bring a checkpoint back. */
export function isDueAfterStep({ options: { checkpointEvery = 0 }, view }: EpisodeState): boolean {
  // The patch keeps a worker of an earlier release, which would overlook the checkpoint, from going on with this run.
  return checkpointEvery > 0 && (view.nextIndex + 1) % checkpointEvery === 0 && patched('step-checkpoints');
}

/** An episode that its caller closes between two steps is kept as it is then, and not as at its last checkpoint. */
export const wantsLastCheckpoint = ({ entity, sandbox, state }: Episode): boolean =>
  (state.options.keep ?? 'none') !== 'none' && sandbox !== undefined && !entity.isBusy && patched('keep-checkpoints');

/** Takes the periodic checkpoint if it is due. For a caller that has its turn, and would leave no gap for it. */
export async function checkpointIfDue(episode: Episode): Promise<void> {
  const { options, checkpoints, view } = episode.ledger.state;
  const last = checkpoints.at(-1);
  const ageMs = Date.now() - (last?.snapshot.takenAt ?? 0);
  const isDue = options.checkpointSeconds > 0 && ageMs >= 1000 * options.checkpointSeconds;
  if (!isDue || last?.step === view.nextIndex) return;
  await takeCheckpoint(episode, 'checkpoint').catch((error: unknown) => {
    if (!hasType(error, 'NoDiskSpace')) throw error;
  });
}

/** A sandbox that the episode paused can be resumed, changed, and even paused again, through its id. */
export async function catchUpWithSandbox(episode: Episode): Promise<void> {
  const { view, checkpoints } = episode.ledger.state;
  const last = checkpoints.at(-1);
  if (view.state !== 'paused' || !last || !patched('catch-up')) return;
  const sandbox = episode.requireSandbox();
  if (await rlControl.isPausedAt(sandbox.sandboxId, last.snapshot.snapshotId)) return;
  await sandbox.wake();
  episode.ledger.apply('wake');
}

/** Keeps the collector from the checkpoints' snapshots, for as long as this workflow is open. */
export function retainSnapshots({ ledger }: Episode): Promise<void> {
  const snapshotIds = ledger.state.checkpoints.map(({ snapshot }) => snapshot.snapshotId);
  const { episodeId, rolloutId, parent } = ledger.view;
  const parentId = rolloutId === null ? parent?.episodeId : undefined;
  return rlControl.holdSnapshots(episodeId, workflowInfo().workflowId, snapshotIds, null, parentId);
}

/** Hands its checkpoints to its rollout, so that later leaves of its tree can start from them. */
export async function keepForTree({ ledger }: Episode): Promise<void> {
  const { plan, checkpoints, view } = ledger.state;
  const [checkpoint] = checkpoints;
  if (view.rolloutId === null || !checkpoint) return;
  const snapshotIds = checkpoints.map(({ snapshot }) => snapshot.snapshotId);
  const kept = { plan, checkpoint, checkpoints, setupMs: view.timings.setupMs };
  await rlControl.holdSnapshots(leafHoldId(view.episodeId), rolloutWorkflowId(view.rolloutId), snapshotIds, kept);
}

/** Takes no turn. Unlike a sandbox's own wait, one that fails is safe to repeat: it only adds a checkpoint at the same step. */
export async function awaitSaved(episode: Episode, checkpoint: EpisodeCheckpoint, level: Durability): Promise<void> {
  if (level === 'held') return;
  const { snapshotId, hostId } = checkpoint.snapshot;
  const hosts = new Hosts(episode.owner.plan.pacing.timeScale);
  await hosts.call({ hostId }, `Wait until ${level}`, (host) => host.awaitSnapshot({ snapshotId, level }));
}
