import { patched, upsertMemo } from '@temporalio/workflow';
import type { SnapshotRef } from '../../domain/fleet/machine.js';
import type { Outcome } from '../../domain/rl/episode.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { ActionSource, StepDone, StepWishes } from '../../domain/rl/messages.js';
import { rlControl } from '../shared/activity-options.js';
import { warnRollout } from '../shared/signals.js';
import { checkpointOf, isDueAfterStep, withCheckpoint } from './checkpoints.js';
import { isFall, maxFalls } from './episode-sandbox.js';
import type { Episode } from './episode.js';

/**
 * Needs a turn. The host runs the action's commands, stores the step, and takes a checkpoint if one is due. A retry joins
 * them, and runs none twice.
 */
export async function takeStep(
  episode: Episode,
  source: ActionSource,
  { timeoutSeconds, byReference }: StepWishes & { timeoutSeconds?: number },
): Promise<StepDone> {
  const { ledger } = episode;
  const { path, budgetMs } = ledger;
  const { stepTimeoutSeconds, outputBytes } = ledger.state.options;
  const timeoutMs = Math.min(budgetMs, 1000 * (timeoutSeconds ?? stepTimeoutSeconds));
  const maxCommands = 'decision' in source ? 1 : rlLimits.commandsPerStep;
  const limitMs = Math.min(budgetMs, timeoutMs * maxCommands);
  // The API tells by its activities that a step is under way. Older histories have two events that say so.
  const isMarked = !patched('unmarked-steps');
  if (isMarked) upsertMemo({ stepping: true });
  try {
    const sandbox = episode.requireSandbox();
    await sandbox.wake();
    const checkpointFor = isDueAfterStep(ledger.state) ? ledger.view.episodeId : undefined;
    const step = { path, source, timeoutMs, budgetMs, outputBytes, checkpointFor, byReference, startedAt: Date.now() };
    if (ledger.view.state === 'paused') ledger.apply('wake');
    const done = await sandbox
      .call(`Step ${path.length}`, 'agent', limitMs, (host, call) => host.runStep({ ...call, ...step }))
      .catch((error: unknown) => keepStepIfFatal(episode, source, error));
    noteStep(episode, sandbox.sandboxId, done);
    return done;
  } finally {
    if (isMarked) upsertMemo({ stepping: null });
  }
}

/** Counts steps that its host has stored, with the checkpoint after the last if there is one. */
export function noteStep(
  { ledger }: Episode,
  sandboxId: string,
  done: Pick<StepDone, 'storedBytes' | 'durationMs' | 'snapshot'>,
  steps = 1,
): void {
  const storedBytes = ledger.state.storedBytes + done.storedBytes;
  const view = {
    ...ledger.view,
    nextIndex: ledger.view.nextIndex + steps,
    ...ledger.spent('agentMs', done.durationMs),
  };
  const taken = done.snapshot && checkpointOf({ ...ledger.state, storedBytes, view }, sandboxId, done.snapshot);
  ledger.change({ storedBytes, ...(taken && { checkpoints: withCheckpoint(ledger.state.checkpoints, taken) }) }, view);
}

/** Going back to the last step's own checkpoint must not give the policy another turn. */
export function noteEnding({ ledger }: Episode, ending: Outcome, lastSnapshot: SnapshotRef | undefined): void {
  const checkpoints = ledger.state.checkpoints.map((checkpoint) =>
    checkpoint.snapshot === lastSnapshot ? { ...checkpoint, ending } : checkpoint,
  );
  ledger.change({ ending, checkpoints });
}

/** Only an episode's first is shown. */
export async function noteWarning({ ledger }: Episode, warning: string): Promise<void> {
  const { rolloutId, warning: earlier } = ledger.view;
  if (earlier !== undefined) return;
  ledger.change({}, { warning });
  if (rolloutId !== null) await warnRollout(rolloutId, warning);
}

/** The step that brings the guest down for the last time ends the episode, and belongs in its trajectory. */
async function keepStepIfFatal({ ledger }: Episode, source: ActionSource, error: unknown): Promise<never> {
  const { path, view } = ledger;
  if (isFall(error) && ledger.falls + 1 >= maxFalls) {
    await rlControl.recordFatalStep(view.taskId, path, source);
    ledger.change({}, { nextIndex: path.length + 1 });
  }
  throw error;
}
