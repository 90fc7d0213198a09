/** One call of a model, with the tokens that a trainer needs. The `chat` policy and the gateway both make theirs here. */
import { LRUCache } from 'lru-cache';
import { CoppiceError } from '../../domain/errors.js';
import { sha256 } from '../../domain/keys.js';
import type { Action, Fields } from '../../domain/rl/messages.js';
import type { Model } from '../../domain/rl/model.js';
import { isObject, portable, without } from './chat-json.js';
import { isFromLlama, sampleLlama } from './chat-llama.js';
import { mentions, refusalOf } from './chat-refusals.js';
import type { ChatServer, Reply } from './chat-server.js';
import { entropyOf, readTokens } from './chat-tokens.js';

/** vLLM reads the first two, and SGLang all. */
const tokenParameters: Fields = {
  logprobs: true,
  return_token_ids: true,
  return_prompt_token_ids: true,
  return_meta_info: true,
};
const notSampling = ['model', 'messages', 'tools', 'stream', 'stream_options', ...Object.keys(tokenParameters)];

interface Habits {
  /** Those of `tokenParameters` that it has refused. */
  readonly refused: readonly string[];
  readonly isLlama: boolean;
}

/** They are forgotten in time, as a server may be replaced. */
const habitsOf = new LRUCache<string, Habits>({ max: 1024, ttl: 600_000 });

export type TurnRemarks = Omit<Action, 'calls' | 'message' | 'reasoning' | 'echo' | 'conversation' | 'extra'>;

/**
 * Sends one unstreamed request, and asks for its tokens too. A null in `body` takes out one of Coppice's parameters.
 * A refusal comes back as it came, unless it names one of those.
 */
export async function sample(server: ChatServer, body: Fields): Promise<Reply> {
  // A server may refuse one of them only beside some parameter of this caller's.
  const name = sha256(JSON.stringify([server.name, Object.keys(without(body, ['max_tokens'])).sort()]));
  const known = habitsOf.get(name) ?? { refused: [], isLlama: false };
  let { refused } = known;
  for (;;) {
    const own = without(tokenParameters, [...refused, ...Object.keys(body)]);
    const request = without({ ...own, ...body }, []);
    const wantsTokens = request.logprobs === true;
    const reply = await (known.isLlama && wantsTokens ? sampleLlama(server, request) : server.send(request));
    const refusal = refusalOf(reply);
    if (!refusal) {
      const isLlama = isFromLlama(reply);
      // Only now is it sure that they were the cause. A refusal can quote any word of a conversation.
      if (refused !== known.refused || isLlama || known.isLlama) habitsOf.set(name, { refused, isLlama });
      // That reply had no seed. It is dropped whatever it says, or only some kinds of reply would be.
      return isLlama && !known.isLlama && wantsTokens ? sampleLlama(server, request) : reply;
    }
    const named = Object.keys(own).filter((field) => refusal.kind === 'rejected' && mentions(refusal.words, field));
    if (named.length === 0) return reply;
    refused = [...refused, ...named];
  }
}

/** What a turn keeps besides its text. `request` is what `sample` was given. */
export function remarksOf(model: Model, request: Fields, { body }: Reply): TurnRemarks {
  const { weightsVersion = model.weightsVersion, ...tokens } = readTokens(body);
  const { tools, top_logprobs: alternatives } = request;
  return {
    ...tokens,
    tools: portable([tools].flat().filter(isObject)) as Fields[],
    sampling: portable(without(request, notSampling)) as Fields,
    weightsVersion,
    entropy: typeof alternatives === 'number' && alternatives > 0 ? entropyOf(body) : undefined,
  };
}

/** Says what the server did not give, and how to get it. Throws instead if the policy has `requireTokens`. */
export function missingTokens(model: Model, remarks: TurnRemarks): string | undefined {
  const lacking = [
    ...(remarks.promptTokenIds ? [] : ['token ids for the prompt']),
    ...(remarks.completionTokenIds ? [] : ['token ids for the completion']),
    ...(remarks.logprobs ? [] : ['logprobs, one for each token']),
  ];
  if (lacking.length === 0) return undefined;
  const warning =
    `The chat server at ${model.baseUrl} gave no ${lacking.join(', and no ')}, so no loss can be computed from this ` +
    'episode. Use vLLM 0.10.2 or later, SGLang or llama.cpp, with no proxy that drops fields, and do not turn off ' +
    'logprobs, return_token_ids or include_reasoning in the parameters';
  if (model.requireTokens) throw new CoppiceError('PolicyFailed', warning);
  return warning;
}
