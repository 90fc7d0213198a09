/**
 * The policy `agent`: a program in the guest calls the model through its host's gateway (activities/rl/gateway/).
 *
 * Each answered call is a step. Between two steps the agent is waiting for an answer, so that is what checkpoints,
 * pauses and branches hold, and each episode that goes on from there gets a sample of its own.
 */
import { CancellationScope, condition } from '@temporalio/workflow';
import { ignore } from '../../domain/async.js';
import { CoppiceError, hasType } from '../../domain/errors.js';
import type { Grade, Outcome } from '../../domain/rl/episode.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { AgentProgress, EpisodeState, Path, TaskCall } from '../../domain/rl/messages.js';
import type { AgentPolicy } from '../../domain/rl/policy.js';
import { type HostActivities, rlControl } from '../shared/activity-options.js';
import { Hosts } from '../shared/host-calls.js';
import { newId } from '../shared/ids.js';
import { checkpointIfDue, isDueAfterStep } from './checkpoints.js';
import { isFall, maxFalls, maxWaitMs } from './episode-sandbox.js';
import type { Episode } from './episode.js';
import { noteEnding, noteStep, noteWarning } from './steps.js';

/** A call that a host has sent to the model. */
interface Thinking {
  readonly hostId: string;
  readonly path: Path;
}

/** Waits for a slow model outside the episode's turn, so that its sandbox can be paused or branched meanwhile. */
export async function serveAgent(episode: Episode): Promise<void> {
  const thinking = await episode.operate(episode.ledger.view.generation, () => serveInTurn(episode));
  if (!thinking) return;
  const hosts = episode.sandbox?.hosts ?? new Hosts(episode.owner.plan.pacing.timeScale);
  const awaitModel = () =>
    hosts.call(thinking, 'Wait for the model', (host) => host.awaitModel(thinking.path, maxWaitMs));
  try {
    while (!(await awaitModel())) continue;
  } catch (error) {
    // The guest still has the call, and the next host asks again.
    if (!hasType(error, 'HostLost', 'Unavailable')) throw error;
  }
}

async function serveInTurn(episode: Episode): Promise<Thinking | undefined> {
  const { ledger } = episode;
  await checkpointIfDue(episode);
  const sandbox = episode.requireSandbox();
  await sandbox.wake();
  if (ledger.view.state === 'paused') ledger.apply('wake');
  const { path, budgetMs } = ledger;
  const { policy, isHeld } = ledger.state;
  if (isHeld || policy?.type !== 'agent') return undefined;

  const tryId = newId();
  const checkpointFor = isDueAfterStep(ledger.state) ? ledger.view.episodeId : undefined;
  const limitMs = Math.min(budgetMs, 1000 * policy.silenceSeconds);
  const step = { path, policy, budgetMs, limitMs, tryId, checkpointFor, isLast: path.length + 1 >= ledger.maxSteps };
  let waitedMs = 0;
  const serve = async (host: HostActivities, call: TaskCall): Promise<AgentProgress | undefined> => {
    const progress = await host.serveAgent({ ...call, ...step, waitedMs });
    waitedMs += call.waitMs;
    return progress;
  };
  const watch = new CancellationScope();
  watch.run(() => passOnHold(episode, policy, tryId)).catch(ignore);
  const progress = await sandbox
    .call(`Step ${path.length}`, 'agent', limitMs, serve)
    .finally(() => watch.cancel())
    .catch((error: unknown) => keepStepIfFatal(episode, error));
  await noteProgress(episode, sandbox.sandboxId, progress);
  return progress.state === 'thinking' ? { hostId: (await sandbox.wake()).hostId, path } : undefined;
}

/** The host sends the agent's next call on as soon as it is made, unless told that there is a pause, or other weights. */
async function passOnHold(episode: Episode, policy: AgentPolicy, tryId: string): Promise<void> {
  const { ledger } = episode;
  await condition(() => ledger.state.isHeld === true || ledger.state.policy !== policy);
  await episode.requireSandbox().call('Hold', 'agent', 0, (host) => host.holdAgent(tryId));
}

/** The step that brings the guest down for the last time ends the episode, and belongs in its trajectory. */
async function keepStepIfFatal({ ledger }: Episode, error: unknown): Promise<never> {
  const { path } = ledger;
  if (isFall(error) && ledger.falls + 1 >= maxFalls && (await rlControl.hasStep(path))) {
    ledger.change({}, { nextIndex: path.length + 1 });
  }
  throw error;
}

async function noteProgress(episode: Episode, sandboxId: string, progress: AgentProgress): Promise<void> {
  const { ledger } = episode;
  const { step, spentMs, refusal, exit } = progress;
  if (step) {
    noteStep(episode, sandboxId, { ...step, durationMs: spentMs });
    ledger.change({ refused: undefined });
  } else {
    ledger.change({}, ledger.spent('agentMs', spentMs));
  }
  if (refusal) ledger.change({ refused: { ...refusal, count: (ledger.state.refused?.count ?? 0) + 1 } });
  if (exit) ledger.change({ agent: { ...ledger.state.agent, exit } });
  const ending = endingAfter(episode, progress);
  if (ending) {
    requireAnAnswer(episode, progress);
    noteEnding(episode, ending, step?.snapshot);
  }
  if (step?.warning !== undefined) await noteWarning(episode, step.warning);
}

function endingAfter({ ledger }: Episode, { state }: AgentProgress): Outcome | undefined {
  const { refused } = ledger.state;
  if (state === 'exited') return refused?.isOverflow ? 'truncated' : 'completed';
  if (state === 'late') return 'agent_timeout';
  return (refused?.count ?? 0) >= rlLimits.refusals ? 'truncated' : ledger.limit;
}

/** An agent that never heard from the model says nothing about the model, so it must earn no reward. */
function requireAnAnswer({ ledger }: Episode, { exit, state, isModelLate }: AgentProgress): void {
  const { refused } = ledger.state;
  if (ledger.view.nextIndex > 0 || isModelLate || refused?.isModels) return;
  const stopped = state === 'late' ? 'ran out of time' : 'was stopped';
  const what = exit ? `ended with status ${exit.exitCode}` : stopped;
  const said = [refused?.message, exit?.output.trim()].filter(Boolean).join('\n');
  throw new CoppiceError('PolicyFailed', `The agent ${what} before the model had answered it. ${said}`.trim());
}

/** Otherwise it would work on in the verifier's fork. */
export async function stopAgent(policy: AgentPolicy, episode: Episode): Promise<void> {
  const { ledger } = episode;
  if (ledger.state.agent.exit) return;
  await episode.operate(ledger.view.generation, async () => {
    await episode.requireSandbox().call('Stop the agent', 'agent', 0, (host, call) => host.stopAgent(call, policy));
    if (ledger.view.state === 'paused') ledger.apply('wake');
  });
}

/** An agent that was cut off by its model's server may have earned less than it could. */
export function withRefusal(grade: Grade, { refused }: EpisodeState): Grade {
  if (!refused || refused.isOverflow) return grade;
  return { ...grade, warning: grade.warning ?? `The agent's last call was refused. ${refused.message}` };
}
