/**
 * Exact tokens from llama.cpp. Its chat route parses tool calls, but gives no prompt ids, and skips each sampled token
 * that ends inside a character. Its /completion route gives every id, but parses nothing. So a reply with gaps is sampled
 * again there, with the same seed, and that sample is recorded if it is the same reply.
 */
import { randomInt } from 'node:crypto';
import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { tokenIdsSchema } from '../../domain/rl/decision.js';
import type { Fields } from '../../domain/rl/messages.js';
import { isObject, without } from './chat-json.js';
import { refusalOf } from './chat-refusals.js';
import type { ChatServer, Reply } from './chat-server.js';

/** Rounding differs with what the server has cached and batched, and can tip a near tie. */
const maxTries = 3;
const maxScoredTokens = 4096;
/** How many of the likeliest tokens to look through for a skipped one. The last is any whole vocabulary. */
const searchWidths = [64, 4096, 1 << 20];
const chatOnly = ['messages', 'tools', 'logprobs', 'top_logprobs', 'max_tokens', 'max_completion_tokens'];

const alternative = z.looseObject({ id: z.int().min(0), logprob: z.number() });
const entry = alternative.extend({ bytes: z.array(z.int()).default([]), top_logprobs: z.array(alternative) });
type Entry = z.infer<typeof entry>;

const chatSchema = z.looseObject({
  choices: z.tuple([z.looseObject({ logprobs: z.object({ content: z.array(entry) }).nullish() })]),
  usage: z.looseObject({ prompt_tokens: z.int(), completion_tokens: z.int() }),
});
type Chat = z.infer<typeof chatSchema>;
const completionSchema = z.object({ tokens: tokenIdsSchema, completion_probabilities: z.array(entry).default([]) });
type Completion = z.infer<typeof completionSchema>;

export const isFromLlama = ({ body }: Reply): boolean =>
  isObject(body) && isObject(body.timings) && 'predicted_n' in body.timings;

/** The tokens cannot be had. With `refusal`, that may pass. */
class NoTokens extends Error {
  constructor(readonly refusal?: Reply) {
    super('The server gave no tokens');
  }
}

const entriesOf = ({ choices: [choice] }: Chat): Entry[] => choice.logprobs?.content ?? [];
const beyondAscii = (bytes: readonly number[]): number[] => bytes.filter((byte) => byte >= 0x80);

/** An entry has the bytes of the tokens that were skipped before it. Only the chat route shows those of special tokens. */
function isSameReply(chat: Chat, { tokens, completion_probabilities: entries }: Completion): boolean {
  const said = entriesOf(chat);
  const isSame = ({ id, bytes }: Entry, at: number): boolean =>
    id === said[at]?.id && (bytes.length === 0 || isDeepStrictEqual(beyondAscii(bytes), beyondAscii(said[at].bytes)));
  return tokens.length === chat.usage.completion_tokens && entries.length === said.length && entries.every(isSame);
}

/** For each token, the earliest entry that can be its own. */
function earliestPlaces(tokens: readonly number[], entries: readonly Entry[]): (Entry | undefined)[] {
  let next = 0;
  return tokens.map((id) => (entries[next]?.id === id ? entries[next++] : undefined));
}

/** Each token's entry, unless it was skipped, or an equal token nearby leaves it open which of the two was. */
export function placeEntries(tokens: readonly number[], entries: readonly Entry[]): (Entry | undefined)[] {
  const latest = earliestPlaces(tokens.toReversed(), entries.toReversed()).reverse();
  return earliestPlaces(tokens, entries).map((found, at) => (found === latest[at] ? found : undefined));
}

class Sampling {
  readonly #request: Fields;

  constructor(
    private readonly server: ChatServer,
    request: Fields,
  ) {
    const { seed, top_logprobs: alternatives } = request;
    // The server takes -1, and the same as an unsigned number, for a seed of its own choice.
    const isSeeded = typeof seed === 'number' && seed >= 0 && seed < 2 ** 32 - 1;
    // By default it sends 20 alternatives for each token, and with 0 no logprobs at all.
    this.#request = { ...request, seed: isSeeded ? seed : randomInt(2 ** 31), top_logprobs: Number(alternatives) || 1 };
  }

  async #call<Schema extends z.ZodType>(route: string, body: Fields, schema: Schema): Promise<z.output<Schema>> {
    const reply = await this.server.sendTo(route, { model: this.#request.model, ...body });
    const kind = refusalOf(reply)?.kind;
    const parsed = schema.safeParse(reply.body);
    if (kind === undefined && parsed.success) return parsed.data;
    throw new NoTokens(kind === 'busy' || kind === 'crowded' ? reply : undefined);
  }

  /** The server tokenizes its own rendering of the messages, as it did for the model. */
  async #promptOf({ usage }: Chat): Promise<number[]> {
    const { prompt } = await this.#call('/apply-template', this.#request, z.object({ prompt: z.string() }));
    const body = { content: prompt, add_special: true, parse_special: true };
    const { tokens } = await this.#call('/tokenize', body, z.object({ tokens: tokenIdsSchema }));
    if (tokens.length !== usage.prompt_tokens) throw new NoTokens();
    return tokens;
  }

  #complete(body: Fields): Promise<Completion> {
    const wanted = { return_tokens: true, response_fields: ['tokens', 'completion_probabilities'] };
    return this.#call('/completion', { ...body, ...wanted }, completionSchema);
  }

  async #completionOf(chat: Chat, prompt: readonly number[]): Promise<Completion> {
    const entries = entriesOf(chat);
    const count = chat.usage.completion_tokens;
    if (entries.length === count) return { tokens: entries.map(({ id }) => id), completion_probabilities: entries };
    const sampling = without(this.#request, chatOnly);
    return this.#complete({ ...sampling, prompt, n_predict: count, n_probs: this.#request.top_logprobs });
  }

  /** The grammar forces a token that is not skipped. Its alternatives are the model's own, from before any sampler. */
  async #score(prompt: readonly number[], id: number): Promise<Entry> {
    const { lora, top_logprobs: kept } = this.#request;
    for (const width of searchWidths) {
      const scored = await this.#complete({ prompt, lora, n_predict: 1, n_probs: width, grammar: 'root ::= "a"' });
      const likeliest = scored.completion_probabilities[0]?.top_logprobs ?? [];
      const found = likeliest.find((token) => token.id === id);
      if (found) return { bytes: [], ...found, top_logprobs: likeliest.slice(0, Number(kept)) };
    }
    throw new NoTokens();
  }

  async #scoreAll(prompt: readonly number[], { tokens, completion_probabilities: entries }: Completion) {
    // A token of a draft model has no alternatives, and a made-up logprob.
    const known = placeEntries(tokens, entries).map((found) => (found?.top_logprobs.length ? found : undefined));
    if (known.filter((found) => !found).length > maxScoredTokens) throw new NoTokens();
    const scored: Entry[] = [];
    // From the end, since the server then has each prompt in its cache.
    for (const [at, id] of [...tokens.entries()].reverse()) {
      scored.push(known[at] ?? (await this.#score([...prompt, ...tokens.slice(0, at)], id)));
    }
    return scored.reverse();
  }

  /** The body as vLLM would have given it, or nothing if the second sample is another reply. */
  async #withTokens(chat: Chat): Promise<Fields | undefined> {
    const prompt = await this.#promptOf(chat);
    const completion = await this.#completionOf(chat, prompt);
    if (!isSameReply(chat, completion)) return undefined;
    const content = await this.#scoreAll(prompt, completion);
    const choice = { ...chat.choices[0], token_ids: completion.tokens, logprobs: { content } };
    return { ...chat, choices: [choice], prompt_token_ids: prompt };
  }

  /** Each try has the same seed. With a new one, the replies that are easy to repeat would be favoured. */
  async run(): Promise<Reply> {
    for (let tries = 1; ; tries++) {
      const reply = await this.server.send(this.#request);
      const { data: chat } = chatSchema.safeParse(reply.body);
      if (!chat || !isFromLlama(reply)) return reply;
      try {
        const body = await this.#withTokens(chat);
        if (body) return { ...reply, body };
        if (tries === maxTries) throw new NoTokens();
      } catch (error) {
        if (!(error instanceof NoTokens)) throw error;
        const isWhole = entriesOf(chat).length === chat.usage.completion_tokens;
        const body = isWhole ? chat : { ...chat, choices: [{ ...chat.choices[0], logprobs: null }] };
        return error.refusal ?? { ...reply, body };
      }
    }
  }
}

/** `request` has `logprobs`. The reply's `tookMs` is that of the model's answer alone. */
export const sampleLlama = (server: ChatServer, request: Fields): Promise<Reply> => new Sampling(server, request).run();
