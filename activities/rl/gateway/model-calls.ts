import { setTimeout as sleep } from 'node:timers/promises';
import { ignore } from '../../../domain/async.js';
import type { Keys } from '../../../domain/keys.js';
import type { Turn } from '../../../domain/rl/actions.js';
import type { AgentCall, Path } from '../../../domain/rl/messages.js';
import { type StepStore, turnId } from '../../../storage/rl/step-store.js';
import { ChatServer } from '../chat-server.js';
import { askForAgent, type ModelAnswer } from './asking.js';
import { conversationAfter, shortened } from './conversation.js';
import type { ModelRequest } from './routes.js';

/** A call that nobody has waited for in this time is given up: its episode has ended, gone back or been paused. */
const unwantedMs = 60_000;

/** One call on its way to the model, or its answer on the way to the guest and the store. */
export class ModelCall {
  readonly answer: Promise<ModelAnswer>;
  readonly #givenUp = new AbortController();
  readonly #timer: NodeJS.Timeout;
  #waiters = 0;
  #recording: Promise<Turn | undefined> | undefined;

  constructor(
    readonly request: ModelRequest,
    readonly weightsVersion: string | undefined,
    private readonly path: Path,
    private readonly steps: StepStore,
    ask: (signal: AbortSignal) => Promise<ModelAnswer>,
    private readonly onForgotten: () => void,
  ) {
    this.answer = ask(this.#givenUp.signal);
    this.answer.catch(ignore);
    this.#timer = setTimeout(() => (this.#waiters > 0 ? this.#timer.refresh() : this.forget()), unwantedMs).unref();
  }

  /** Gives nothing if the model takes longer. */
  async answerWithin(ms: number, signal?: AbortSignal): Promise<ModelAnswer | undefined> {
    const done = new AbortController();
    this.#waiters++;
    try {
      const late = sleep(ms, undefined, { signal: AbortSignal.any([done.signal, ...(signal ? [signal] : [])]) });
      return await Promise.race([this.answer, late]);
    } finally {
      done.abort();
      this.#waiters--;
      this.#timer.refresh();
    }
  }

  /** Gives the step as it is in the store, where another host may have been first. A refusal is no step. */
  record(): Promise<Turn | undefined> {
    this.#timer.refresh();
    this.#recording ??= this.#append().catch((error: unknown) => {
      this.#recording = undefined;
      throw error;
    });
    return this.#recording;
  }

  async #append(): Promise<Turn | undefined> {
    const answer = await this.answer;
    if (!('action' in answer)) return undefined;
    const conversation = shortened(this.request.chat.messages, conversationAfter(await this.steps.all(this.path)));
    return this.steps.append(this.path, { ...answer.action, conversation }, []);
  }

  forget(): void {
    clearTimeout(this.#timer);
    this.#givenUp.abort();
    this.onForgotten();
  }
}

/** This host's calls, by the step that each would be. One outlives its VM, which may be paused while the model thinks. */
export class ModelCalls {
  readonly #byStep = new Map<string, ModelCall>();

  constructor(
    private readonly steps: StepStore,
    private readonly keys: Keys,
  ) {}

  find(path: Path): ModelCall | undefined {
    return this.#byStep.get(turnId(path, path.length));
  }

  /** Joins the call if it has been made. */
  start({ policy, budgetMs }: AgentCall, path: Path, request: ModelRequest): ModelCall {
    const earlier = this.find(path);
    if (earlier?.request.hash === request.hash) return earlier;
    earlier?.forget();

    const id = turnId(path, path.length);
    const apiKey = policy.apiKey && this.keys.unseal(policy.apiKey).apiKey;
    const ask = (signal: AbortSignal) =>
      askForAgent({
        server: new ChatServer(policy, apiKey, budgetMs, signal),
        policy,
        request,
        index: path.length,
        signal,
      });
    const call: ModelCall = new ModelCall(request, policy.weightsVersion, path, this.steps, ask, () => {
      if (this.#byStep.get(id) === call) this.#byStep.delete(id);
    });
    this.#byStep.set(id, call);
    return call;
  }
}
