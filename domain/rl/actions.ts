import { CoppiceError } from '../errors.js';
import { checked } from '../checked.js';
import { jsonBytes } from '../json.js';
import { decisionSchema } from './decision.js';
import type { Observation, StepResult } from './episode.js';
import { excerpt } from './excerpts.js';
import { rlLimits } from './limits.js';
import type { Action } from './messages.js';

export const toolName = 'bash';

export function actionOf(decision: unknown, index: number): Action {
  const { command, ...remarks } = checked(decisionSchema, decision);
  return { ...remarks, calls: command === undefined ? [] : [{ id: `call-${index}`, name: toolName, command }] };
}

/**
 * A step as it is stored. Its prompt is the first `shared` tokens of the last prompt and completion, and then `added`.
 * It has `tools` only if they have changed.
 */
export interface Turn extends Omit<Action, 'promptTokenIds'> {
  readonly generation: number;
  readonly at: number;
  readonly prompt?: { readonly shared: number; readonly added: readonly number[] };
  /** One for each call. */
  readonly observations: readonly Observation[];
}

export const nothingRun: Observation = { output: '', exitCode: 0, timedOut: false, omittedBytes: 0, durationMs: 0 };

export const resultOf = ({ calls, observations, generation }: Turn, index: number): StepResult => ({
  ...(observations.at(-1) ?? nothingRun),
  index,
  generation,
  command: calls.at(-1)?.command ?? null,
});

/** The most output always fits, but not beside the longest command. The store has the whole of that. */
export function withinPayload(result: StepResult): StepResult {
  if (result.command === null || jsonBytes(result) <= rlLimits.resultBytes) return result;
  return { ...result, command: excerpt(result.command, rlLimits.inlineActionBytes) };
}

/** As a model reads it. */
export function observationText({ output, exitCode, timedOut }: Observation): string {
  if (!timedOut && exitCode === 0) return output;
  const note = timedOut ? '[timed out]' : `[exit code ${exitCode}]`;
  return output && !output.endsWith('\n') ? `${output}\n${note}` : output + note;
}

/** Follows the tokens through a trajectory, one turn at a time. */
export class Tokens {
  readonly #sequence: number[] = [];

  /** Returns the length of the turn's whole prompt. */
  advance({ prompt, completionTokenIds = [] }: Pick<Turn, 'prompt' | 'completionTokenIds'>): number {
    if (!prompt) return 0;
    if (prompt.shared > this.#sequence.length) {
      throw new CoppiceError('Corrupt', "A step's tokens do not follow the last");
    }
    this.#sequence.length = prompt.shared;
    for (const ids of [prompt.added, completionTokenIds]) for (const id of ids) this.#sequence.push(id);
    return prompt.shared + prompt.added.length;
  }

  first(count: number): number[] {
    return this.#sequence.slice(0, count);
  }

  shorten(promptTokenIds: readonly number[]): NonNullable<Turn['prompt']> {
    const differs = promptTokenIds.findIndex((id, at) => id !== this.#sequence[at]);
    const shared = differs < 0 ? promptTokenIds.length : differs;
    return { shared, added: promptTokenIds.slice(shared) };
  }
}
