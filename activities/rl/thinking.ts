import type { Keys } from '../../domain/keys.js';
import type { Action, EpisodeRecord, ModelTurn } from '../../domain/rl/messages.js';
import type { ChatPolicy } from '../../domain/rl/policy.js';
import type { RlCatalog } from '../../storage/rl/rl-catalog.js';
import { missingTokens } from './chat-sample.js';
import { ChatServer, EndlessReply } from './chat-server.js';
import { ask } from './chat.js';

export interface Thought extends Omit<ModelTurn, 'source'> {
  readonly action?: Action;
}

export interface Occasion {
  readonly policy: ChatPolicy;
  readonly record: EpisodeRecord;
  readonly budgetMs: number;
  readonly signal: AbortSignal;
  readonly isPatienceOver: () => boolean;
}

/** One turn of the policy `chat`. Throws `ServerBusy` if another try may work. */
export async function think(
  rl: RlCatalog,
  keys: Keys,
  { policy, record, budgetMs, signal, isPatienceOver }: Occasion,
): Promise<Thought> {
  if (budgetMs <= 0) return { thinkingMs: 0, ending: 'agent_timeout' };
  const { instructions, turns: allTurns, tools } = await rl.storyOf(record);
  const { fromStep = 0, text: instruction = '' } = instructions.at(-1) ?? {};
  const turns = allTurns.slice(fromStep);
  const apiKey = policy.apiKey && keys.unseal(policy.apiKey).apiKey;
  const server = new ChatServer(policy, apiKey, budgetMs, signal);
  try {
    const { action, isCut, thinkingMs } = await ask({ server, policy, instruction, turns, tools, isPatienceOver });
    if (thinkingMs >= budgetMs) return { thinkingMs: budgetMs, ending: 'agent_timeout' };
    // Only a completion has `sampling`. A call that the server could not parse says nothing about its tokens.
    const lack = action?.sampling && missingTokens(policy, action);
    const isSaid = allTurns.some((turn) => turn.sampling && !(turn.prompt && turn.completionTokenIds && turn.logprobs));
    return { action, thinkingMs, ending: isCut ? 'truncated' : undefined, warning: isSaid ? undefined : lack };
  } catch (error) {
    if (!(error instanceof EndlessReply)) throw error;
    return { thinkingMs: Math.min(budgetMs, error.waitedMs), ending: 'agent_timeout' };
  }
}

/** Effect: a large action is in the store. */
export async function turnOf(rl: RlCatalog, { action, ...rest }: Thought): Promise<ModelTurn> {
  return { ...rest, ...(action && { source: await rl.sourceOf(action) }) };
}
