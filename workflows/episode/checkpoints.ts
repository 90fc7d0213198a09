/** An episode's own checkpoints, each between two steps. Recoveries, branches and verifiers start from them. */
import { patched, workflowInfo } from '@temporalio/workflow';
import { hasType } from '../../domain/errors.js';
import type { Durability } from '../../domain/fleet/machine.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { EpisodeCheckpoint } from '../../domain/rl/messages.js';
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
  const { checkpoints, storedBytes, ending, view } = ledger.state;
  const last = checkpoints.at(-1);
  if (view.state === 'paused' && last) return last;

  const sandbox = episode.requireSandbox();
  const taken = {
    step: view.nextIndex,
    snapshot: await sandbox.capture(kind, requireIdleMs),
    sandboxId: sandbox.sandboxId,
    rootId: last?.rootId ?? sandbox.sandboxId,
    agentMs: view.timings.agentMs,
    storedBytes,
    ending,
  };
  // The first stays, so that the set-up never has to run again.
  const first = checkpoints.slice(0, 1);
  const newest = checkpoints.slice(1).slice(2 - rlLimits.checkpoints);
  const change = { checkpoints: [...first, ...newest, taken] };
  if (kind === 'pause') ledger.apply('pause', change);
  else ledger.change(change);
  await retainSnapshots(episode);
  return taken;
}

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
  return rlControl.holdSnapshots(ledger.view.episodeId, workflowInfo().workflowId, snapshotIds);
}

/** Takes no turn. Unlike a sandbox's own wait, one that fails is safe to repeat: it only adds a checkpoint at the same step. */
export async function awaitSaved(episode: Episode, checkpoint: EpisodeCheckpoint, level: Durability): Promise<void> {
  if (level === 'held') return;
  const { snapshotId, hostId } = checkpoint.snapshot;
  const hosts = new Hosts(episode.owner.plan.pacing.timeScale);
  await hosts.call({ hostId }, `Wait until ${level}`, (host) => host.awaitSnapshot({ snapshotId, level }));
}
