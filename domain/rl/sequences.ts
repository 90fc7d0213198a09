/** An episode's turns as a trainer takes them: token ids, a loss mask and logprobs, all of one length. */
import { z } from 'zod';
import { CoppiceError } from '../errors.js';
import { idSchema } from '../fleet/machine.js';
import { Tokens, type Turn } from './actions.js';
import { numberList, tokenIdsSchema } from './decision.js';
import { outcomeSchema } from './episode.js';

export const sequenceLimits = {
  /** Of one answer. */
  tokens: 20_000_000,
  /** A page of a rollout takes no further group once it has so many. */
  pageTokens: 1_000_000,
} as const;

const spanSchema = z.object({
  step: z.int(),
  /** Its completion is the tokens from `start` up to, but without, `end`. */
  start: z.int(),
  end: z.int(),
  finishReason: z.string().nullable(),
  weightsVersion: z.string().nullable(),
  extra: z.record(z.string(), z.unknown()).nullable(),
  /** A branch has it from its parent. */
  isInherited: z.boolean(),
});

export const sequenceSchema = z.object({
  episode: idSchema,
  task: z.string(),
  group: z.int().nullable(),
  member: z.int().nullable(),
  /** Counts the sequences of an episode, from 0. */
  part: z.int(),
  tokenIds: tokenIdsSchema,
  /** 1 for the tokens that the model sampled. */
  lossMask: numberList('zeros and ones', (bit) => bit === 0 || bit === 1, { type: 'integer', enum: [0, 1] }),
  /** 0 for the tokens that it did not. */
  logprobs: numberList('numbers', Number.isFinite, { type: 'number' }),
  reward: z.number().nullable(),
  rewards: z.record(z.string(), z.number()).nullable(),
  outcome: outcomeSchema.nullable(),
  /** The task's. */
  metadata: z.unknown(),
  turns: z.array(spanSchema),
});
export type Sequence = z.infer<typeof sequenceSchema>;

export const sequencesPageSchema = z.object({
  /** By group, in the order in which they finished. */
  sequences: z.array(sequenceSchema),
  /** One for each episode or group of this page that is left out. */
  errors: z.array(z.string()).optional(),
  cursor: z.int(),
  done: z.boolean(),
});
export type SequencesPage = z.infer<typeof sequencesPageSchema>;

export const inheritedSchema = z.enum(['keep', 'mask']).default('keep');
export type Inherited = z.infer<typeof inheritedSchema>;

export interface Merging {
  /** How many of the first turns are inherited. */
  readonly inheritedSteps: number;
  readonly inherited: Inherited;
  readonly maxTokens: number;
}

type Part = Pick<Sequence, 'tokenIds' | 'lossMask' | 'logprobs' | 'turns'>;
const emptyPart = (): Part => ({ tokenIds: [], lossMask: [], logprobs: [], turns: [] });

function tokensOf({ prompt, completionTokenIds: ids, logprobs }: Turn, step: number) {
  if (prompt && ids && logprobs?.length === ids.length) return { prompt, ids, logprobs };
  const lacking = Object.entries({ promptTokenIds: prompt, completionTokenIds: ids, logprobs })
    .filter(([, given]) => !given)
    .map(([name]) => name);
  const fault = lacking.length > 0 ? `no ${lacking.join(', ')}` : `${ids?.length} ids and ${logprobs?.length} logprobs`;
  const advice = 'Each step needs the ids and logprobs that its server sampled: vLLM, SGLang and llama.cpp give them';
  throw new CoppiceError('WrongState', `Step ${step} has ${fault}, so no loss can be computed. ${advice}`);
}

/**
 * A turn joins the part before it if its prompt begins with all of that part, and otherwise starts the next. With no
 * turns there is one empty part, which keeps the episode in its group.
 */
export function mergeTurns(turns: readonly Turn[], { inheritedSteps, inherited, maxTokens }: Merging): Part[] {
  const tokens = new Tokens();
  let part = emptyPart();
  const parts = [part];
  let room = maxTokens;
  const append = (ids: readonly number[], mask: number, logprobs: readonly number[] = []): void => {
    room -= ids.length;
    if (room < 0) {
      throw new CoppiceError('BadRequest', `Its sequences do not fit in an answer of ${sequenceLimits.tokens} tokens`);
    }
    for (const [at, id] of ids.entries()) {
      part.tokenIds.push(id);
      part.lossMask.push(mask);
      part.logprobs.push(logprobs[at] ?? 0);
    }
  };
  for (const [step, turn] of turns.entries()) {
    const { prompt, ids, logprobs } = tokensOf(turn, step);
    const start = tokens.advance(turn);
    if (prompt.shared < part.tokenIds.length) {
      part = emptyPart();
      parts.push(part);
      append(tokens.first(prompt.shared), 0);
    }
    const isInherited = step < inheritedSteps;
    append(prompt.added, 0);
    append(ids, isInherited && inherited === 'mask' ? 0 : 1, logprobs);
    const { finishReason = null, weightsVersion = null, extra = null } = turn;
    part.turns.push({ step, start, end: start + ids.length, finishReason, weightsVersion, extra, isInherited });
  }
  return parts;
}
