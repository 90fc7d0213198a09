import { LRUCache } from 'lru-cache';
import type { Keys } from '../../../domain/keys.js';
import type { AgentCall, AgentProgress, Path } from '../../../domain/rl/messages.js';
import type { InsideAgents } from '../../../host/rl/inside-agents.js';
import { AgentStep, type GatewayParts } from './agent-step.js';
import { ModelCalls } from './model-calls.js';

/**
 * Stands between the agents in this host's guests and their models. A call is read from the VM of the episode that asks
 * for it, so nothing that a guest says decides whose call it is, which model it reaches, or with which key.
 */
export class Gateway {
  readonly #heldTries = new LRUCache<string, true>({ max: 100_000 });
  readonly #parts: GatewayParts;

  constructor(
    readonly agents: InsideAgents,
    { keys, ...parts }: Omit<GatewayParts, 'calls' | 'isHeld'> & { readonly keys: Keys },
  ) {
    const isHeld = (tryId: string): boolean => this.#heldTries.has(tryId);
    this.#parts = { ...parts, isHeld, calls: new ModelCalls(parts.steps, keys) };
  }

  async serve(call: AgentCall): Promise<AgentProgress> {
    return new AgentStep(this.#parts, call, await this.agents.open(call, call.policy)).run();
  }

  hold(tryId: string): void {
    this.#heldTries.set(tryId, true);
  }

  /** False while the model thinks. Whatever has gone wrong is left for `serve` to find. */
  async awaitModel(path: Path, waitMs: number, cancelled: AbortSignal): Promise<boolean> {
    const call = this.#parts.calls.find(path);
    if (!call) return true;
    try {
      const answer = await call.answerWithin(waitMs, cancelled);
      // Its sandbox may be resumed on another host. One that was retried may yet be sampled anew.
      if (answer && !answer.wasRetried) await call.record();
      return answer !== undefined;
    } catch {
      cancelled.throwIfAborted();
      return true;
    }
  }
}
