/** Reads a completion's tokens, wherever its server puts them. */
import { z } from 'zod';
import { tokenIdsSchema } from '../../domain/rl/decision.js';
import type { Action } from '../../domain/rl/messages.js';
import { weightsVersionSchema } from '../../domain/rl/model.js';

/** What vLLM and OpenAI give for a token that could not have been chosen. */
const leastLogprob = -9999;
/** What SGLang calls weights that nobody has named. */
const unnamedVersion = 'default';

/** A part that is missing or odd is left out, and the episode goes on without it. */
export const optional = <Schema extends z.ZodType>(schema: Schema) => schema.optional().catch(undefined);
const ids = optional(tokenIdsSchema);
const logprob = z.custom<number>((value) => typeof value === 'number' && value < Infinity);
const version = optional(weightsVersionSchema.refine((name) => name !== unnamedVersion));
const firstChoice = <Schema extends z.ZodType>(choice: Schema) => z.tuple([choice]).rest(z.unknown());

const tokensSchema = z.object({
  choices: firstChoice(
    z.object({
      finish_reason: optional(z.string().max(200)),
      token_ids: ids,
      response_token_ids: ids,
      prompt_token_ids: ids,
      logprobs: optional(z.object({ content: z.array(z.object({ logprob })) })),
      meta_info: optional(
        z.object({
          output_token_logprobs: optional(z.array(z.tuple([z.unknown(), z.int().min(0)]).rest(z.unknown()))),
          weight_version: version,
        }),
      ),
    }),
  ),
  prompt_token_ids: ids,
  metadata: optional(z.object({ weight_version: version })),
  usage: optional(z.object({ prompt_tokens: optional(z.int()), completion_tokens: optional(z.int()) })),
});

type Tokens = Pick<
  Action,
  'promptTokenIds' | 'completionTokenIds' | 'logprobs' | 'usage' | 'finishReason' | 'weightsVersion'
>;

export function readTokens(body: unknown): Tokens {
  const { data: completion } = tokensSchema.safeParse(body);
  if (!completion) return {};
  const { choices, usage, metadata } = completion;
  const [choice] = choices;
  const sampled = choice.meta_info?.output_token_logprobs;
  const completionTokenIds = choice.token_ids ?? choice.response_token_ids ?? sampled?.map(([, id]) => id);
  // A list of another length cannot be matched with the ids, for nothing says which tokens it skips.
  const logprobs = [
    choice.logprobs?.content.map((token) => token.logprob),
    optional(z.array(logprob)).parse(sampled?.map(([value]) => value)),
  ].find((list) => list && list.length === (completionTokenIds ?? list).length);
  return {
    promptTokenIds: completion.prompt_token_ids ?? choice.prompt_token_ids,
    completionTokenIds,
    logprobs: logprobs?.map((value) => Math.max(value, leastLogprob)),
    usage: { promptTokens: usage?.prompt_tokens, completionTokens: usage?.completion_tokens },
    finishReason: choice.finish_reason,
    weightsVersion: metadata?.weight_version ?? choice.meta_info?.weight_version,
  };
}

const likeliest = z.object({ top_logprobs: z.array(z.object({ logprob })).min(1) });
const alternativesSchema = z.object({
  choices: firstChoice(z.object({ logprobs: z.object({ content: z.array(likeliest).min(1) }) })),
});

const sum = (values: readonly number[]): number => values.reduce((total, value) => total + value, 0);

/** The mean over the tokens, in nats. All that is not among a token's `top_logprobs` counts as one alternative. */
export function entropyOf(body: unknown): number | undefined {
  const tokens = alternativesSchema.safeParse(body).data?.choices[0].logprobs.content;
  const entropies = tokens?.map(({ top_logprobs: top }) => {
    const chances = top.map((alternative) => Math.exp(Math.min(0, alternative.logprob)));
    return sum([...chances, 1 - sum(chances)].map((chance) => (chance > 0 ? -chance * Math.log(chance) : 0)));
  });
  return entropies && sum(entropies) / entropies.length;
}
