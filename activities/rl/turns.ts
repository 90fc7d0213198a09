/**
 * Turns of the policy `chat` that a host takes by itself, so that those between two checkpoints add nothing to a history.
 * Each action is stored before it runs, so a repeat of the call runs no other in its place. Any turn that is out of the
 * ordinary goes back to the workflow.
 */
import { LRUCache } from 'lru-cache';
import { maxTimerMs, within } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { type Keys, sha256 } from '../../domain/keys.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { Action, Path, StepCall, StepDone, TurnsCall, TurnsDone } from '../../domain/rl/messages.js';
import { guestFaults } from '../../domain/sandbox/faults.js';
import type { TaskRunner } from '../../host/rl/runner.js';
import type { RlCatalog } from '../../storage/rl/rl-catalog.js';
import { turnId } from '../../storage/rl/step-store.js';
import { asActivities } from '../failures.js';
import { createJoin, inStep } from './host.js';
import { think, type Thought, turnOf } from './thinking.js';

export interface TurnParts {
  readonly rl: RlCatalog;
  readonly keys: Keys;
  readonly runner: Pick<TaskRunner, 'step'>;
  readonly sandboxes: { find(sandboxId: string): unknown };
  /** For a guest to answer after its commands' own deadlines. */
  readonly graceMs: number;
}

const lookForSandboxMs = 1000;

export class ChatTurns {
  readonly #stopped = new LRUCache<string, true>({ max: 10_000 });

  constructor(private readonly parts: TurnParts) {}

  stop(tryId: string): void {
    this.#stopped.set(tryId, true);
  }

  async take(call: TurnsCall): Promise<TurnsDone> {
    const { rl } = this.parts;
    const { record, stop, checkpointEvery, tryId } = call;
    const until = performance.now() + stop.afterMs;
    const done = { steps: 0, durationMs: 0, storedBytes: 0 };
    // An earlier try may have got further, and the guest with it.
    let isCatchingUp = true;
    for (; ; done.steps++) {
      const path = { segments: record.segments, length: record.view.nextIndex + done.steps };
      const actionId = `${call.startedAt}-${sha256(turnId(path, path.length)).slice(0, 18)}`;
      const earlier: Action | undefined = isCatchingUp ? await this.#findAction(path, actionId) : undefined;
      isCatchingUp = earlier !== undefined;
      done.durationMs += earlier?.thinkingMs ?? 0;
      if (!isCatchingUp) {
        const isSpent =
          path.length >= stop.index || done.storedBytes >= stop.storedBytes || done.durationMs >= call.budgetMs;
        if (isSpent || this.#stopped.has(tryId) || (done.steps > 0 && performance.now() >= until)) return done;
        const thought = await this.#think(call, path, call.budgetMs - done.durationMs);
        if (!thought) return { ...done, isUnanswered: true };
        const { action, ending, warning, thinkingMs } = thought;
        if (!action?.calls.length || ending || warning) return { ...done, next: await turnOf(rl, thought) };
        await rl.scratch.put(Buffer.from(JSON.stringify({ ...action, thinkingMs })), actionId);
        done.durationMs += thinkingMs;
      }
      const isDue = checkpointEvery > 0 && (path.length + 1) % checkpointEvery === 0;
      const step = await this.#step({
        ...call,
        path,
        source: { actionId },
        budgetMs: call.budgetMs - done.durationMs,
        checkpointFor: isDue ? record.view.episodeId : undefined,
        byReference: true,
      });
      done.durationMs += step.durationMs;
      done.storedBytes += step.storedBytes;
      if (isDue) return { ...done, steps: done.steps + 1, snapshot: step.snapshot };
    }
  }

  /** A step deletes its action once it is stored itself. */
  async #findAction(path: Path, actionId: string): Promise<Action | undefined> {
    const { rl } = this.parts;
    return (await rl.scratch.has(actionId)) ? rl.readAction(actionId) : rl.steps.find(path, path.length);
  }

  /** Gives nothing on any failure. A control worker then asks, with its retries and its verdict. */
  async #think({ policy, record, sandboxId }: TurnsCall, path: Path, budgetMs: number): Promise<Thought | undefined> {
    const { rl, keys, sandboxes } = this.parts;
    const gone = new AbortController();
    const timer = setInterval(() => {
      if (!sandboxes.find(sandboxId)) gone.abort();
    }, lookForSandboxMs);
    const soFar = { ...record, view: { ...record.view, nextIndex: path.length } };
    try {
      return await think(rl, keys, {
        policy,
        record: soFar,
        budgetMs,
        signal: gone.signal,
        isPatienceOver: () => false,
      });
    } catch {
      return undefined;
    } finally {
      clearInterval(timer);
    }
  }

  /** The workflow cannot tell a guest that hangs from a model that thinks. */
  async #step(call: StepCall): Promise<StepDone> {
    const limitMs = Math.min(call.budgetMs, call.timeoutMs * rlLimits.commandsPerStep) + this.parts.graceMs;
    const step = { isOver: false };
    const stepping = this.parts.runner.step(call).finally(() => {
      step.isOver = true;
    });
    return within(Math.min(limitMs, maxTimerMs), 'The step', stepping).catch((error: unknown) => {
      throw step.isOver ? error : new CoppiceError('VmFailed', guestFaults.silent);
    });
  }
}

/** On a host's queue. */
export function createTurnActivities(turns: ChatTurns) {
  const join = createJoin();
  return asActivities(
    {
      /** Needs that epoch running here. Effect: as of `runStep`, for each step. Gives nothing if it outlasts `waitMs`. */
      takeTurns: (call: TurnsCall) => join(call, call.tryId, () => turns.take(call).catch(inStep)),

      /** Effect: that `takeTurns` asks the model nothing more. */
      stopTurns(tryId: string): Promise<true> {
        turns.stop(tryId);
        return Promise.resolve(true);
      },
    },
    'never',
  );
}

export type TurnActivities = ReturnType<typeof createTurnActivities>;
