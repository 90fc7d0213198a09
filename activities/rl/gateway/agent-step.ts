import { setTimeout as sleep } from 'node:timers/promises';
import { maxTimerMs } from '../../../domain/async.js';
import { CoppiceError } from '../../../domain/errors.js';
import type { Turn } from '../../../domain/rl/actions.js';
import type { AgentCall, AgentProgress } from '../../../domain/rl/messages.js';
import { guestFaults } from '../../../domain/sandbox/faults.js';
import type { CrashPoint } from '../../../host/crash-points.js';
import type { InsideAgent } from '../../../host/rl/inside-agent.js';
import type { Exchange } from '../../../host/rl/relay.js';
import type { StepCheckpoints } from '../../../host/rl/step-checkpoints.js';
import { sizeOfTurn, type StepStore } from '../../../storage/rl/step-store.js';
import type { ModelAnswer } from './asking.js';
import type { AgentAction } from './dialect.js';
import type { ModelCall, ModelCalls } from './model-calls.js';
import { type ModelRequest, route } from './routes.js';

/** A slower reply is waited for outside the episode's turn. The trips through Temporal that this costs are then small. */
const promptReplyMs = 2000;

export interface GatewayParts {
  readonly steps: StepStore;
  readonly calls: ModelCalls;
  readonly checkpoints: StepCheckpoints;
  readonly crashPoint: CrashPoint;
  readonly isHeld: (tryId: string) => boolean;
}

type Pause = Omit<AgentProgress, 'spentMs'>;
interface Calling {
  readonly exchange: Exchange;
  readonly request: ModelRequest;
}

const actionIn = (turn: Turn): AgentAction => turn as Turn & AgentAction;

/** The episode then goes back to a checkpoint at which they agree. A guest can feign this, so it counts as a fall. */
const disagreement = (): CoppiceError =>
  new CoppiceError('VmFailed', `${guestFaults.broken}: its agent has had other answers than the episode has recorded`);

/**
 * Answers an agent's call, and waits for its next. That one goes to the model at once, and the checkpoint, the write to
 * the store and the word to the workflow all happen while the model thinks.
 *
 * It may be repeated, on any host: the relay counts the steps that the guest has had, and keeps the unanswered call.
 */
export class AgentStep {
  #workedMs: number;
  #thinkingMs = 0;

  constructor(
    private readonly parts: GatewayParts,
    private readonly call: AgentCall,
    private readonly agent: InsideAgent,
  ) {
    this.#workedMs = call.waitedMs;
  }

  async run(): Promise<AgentProgress> {
    const { path, checkpointFor } = this.call;
    const { calls, checkpoints } = this.parts;
    await checkpoints.beforeStep(this.agent.shell.sandbox, path.length);
    let { steps } = await this.agent.exchange(path.length);
    while (steps === path.length) {
      const unanswered = await this.#answer();
      if (unanswered) return { ...unanswered, spentMs: this.#workedMs + unanswered.spentMs };
      ({ steps } = await this.agent.exchange(path.length));
    }
    if (steps !== path.length + 1) throw disagreement();
    this.parts.crashPoint('agent-answered');

    const made = calls.find(path);
    const [turn, next] = await Promise.all([this.#recorded(made), this.#awaitNextCall()]);
    const answer = await made?.answer;
    const warning = answer && 'action' in answer ? answer.warning : undefined;
    const snapshot = checkpointFor === undefined ? undefined : await checkpoints.afterStep(this.call, checkpointFor);
    made?.forget();
    const step = { storedBytes: sizeOfTurn(turn), snapshot, warning };
    return { ...next, step, spentMs: this.#workedMs + actionIn(turn).thinkingMs };
  }

  /** Gives nothing once the guest has been sent a step. */
  async #answer(): Promise<AgentProgress | undefined> {
    const { path, budgetMs, tryId } = this.call;
    const { calls, steps, isHeld } = this.parts;
    const calling = await this.#awaitCall();
    if ('state' in calling) return { ...calling, spentMs: 0 };
    const { exchange, request } = calling;

    // Another host has stored one if the sandbox was paused there while the model thought.
    const stored = calls.find(path) ? undefined : await steps.find(path, path.length);
    if (stored && actionIn(stored).requestHash !== request.hash) throw disagreement();
    if (!stored && isHeld(tryId)) return { state: 'calling', spentMs: 0 };
    const answer: ModelAnswer | undefined = stored
      ? { action: actionIn(stored), thinkingMs: actionIn(stored).thinkingMs }
      : await calls.start(this.call, path, request).answerWithin(promptReplyMs);
    if (!answer) return { state: 'thinking', spentMs: 0 };

    // It may be of the new weights or of the old, and the record must not guess.
    if (answer.wasRetried && calls.find(path)?.weightsVersion !== this.call.policy.weightsVersion) {
      calls.find(path)?.forget();
      return { state: 'calling', spentMs: 0 };
    }
    const leftMs = Math.max(0, budgetMs - this.#workedMs);
    if ('isEndless' in answer || answer.thinkingMs >= leftMs) {
      return { state: 'late', isModelLate: true, spentMs: Math.min(leftMs, answer.thinkingMs) };
    }
    if ('complaint' in answer) {
      calls.find(path)?.forget();
      exchange.answer(request.refuse(answer.complaint), false);
      return { state: 'working', refusal: answer.complaint, spentMs: answer.thinkingMs };
    }
    this.#thinkingMs = answer.thinkingMs;
    exchange.answer(request.answer(answer.action), true);
    return undefined;
  }

  /** The step that the guest has had. It is lost if this worker was killed between the answer and the write. */
  async #recorded(made: ModelCall | undefined): Promise<Turn> {
    const { path } = this.call;
    const turn = (await made?.record()) ?? (await this.parts.steps.find(path, path.length));
    const given = await made?.answer;
    const isAnother = turn && given && 'action' in given && given.action.sampleId !== actionIn(turn).sampleId;
    if (!turn || isAnother) throw disagreement();
    return turn;
  }

  async #awaitNextCall(): Promise<Pause> {
    const { path, isLast, tryId } = this.call;
    const calling = await this.#awaitCall();
    if ('state' in calling) return calling;
    if (!isLast && !this.parts.isHeld(tryId)) {
      this.parts.calls.start(this.call, { ...path, length: path.length + 1 }, calling.request);
    }
    return { state: 'calling' };
  }

  /** Meanwhile it answers what needs no model. All of this time is the agent's. */
  async #awaitCall(): Promise<Calling | Pause> {
    const startedAt = Date.now();
    const done = new AbortController();
    const limitMs = Math.min(this.call.limitMs, this.call.budgetMs - this.#thinkingMs);
    const leftMs = Math.min(Math.max(0, limitMs - this.#workedMs), maxTimerMs);
    try {
      return await Promise.race([
        this.agent.awaitExit().then((exit): Pause => ({ state: 'exited', exit })),
        this.#readCall(done.signal),
        sleep<Pause>(leftMs, { state: 'late' }, { signal: done.signal }),
      ]);
    } finally {
      done.abort();
      this.#workedMs += Date.now() - startedAt;
    }
  }

  async #readCall(signal: AbortSignal): Promise<Calling> {
    for (;;) {
      const exchange = await this.agent.exchange(this.call.path.length);
      const sent = await exchange.request;
      signal.throwIfAborted();
      const request = sent && route(sent, this.call.policy.model);
      if (Buffer.isBuffer(request)) exchange.answer(request, false);
      else if (request) return { exchange, request };
    }
  }
}
