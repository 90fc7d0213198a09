/** The steps of a trajectory in ATIF: those of a model's turns, and of the messages that an agent put between them. */
import { observationText, type Turn } from './actions.js';
import { isObject, parseJson, portable } from './any-json.js';
import type { Fields, ToolCall } from './messages.js';

export interface AtifStep {
  readonly source: 'system' | 'user' | 'agent';
  readonly timestamp?: string;
  readonly message: string;
  readonly reasoning_content?: string;
  readonly tool_calls?: { tool_call_id: string; function_name: string; arguments: Fields }[];
  observation?: { results: { source_call_id?: string; content: string; extra?: Fields }[] };
  readonly metrics?: {
    readonly prompt_tokens?: number;
    readonly completion_tokens?: number;
    readonly prompt_token_ids?: number[];
    readonly completion_token_ids?: number[];
    readonly logprobs?: number[];
    readonly extra?: { readonly prompt: NonNullable<Turn['prompt']> };
  };
  readonly is_copied_context?: true;
  /** The user's own, and `coppice`. */
  readonly extra?: Fields;
}

const unlessEmpty = <Given extends object>(given: Given): Given | undefined =>
  Object.values(given).some((value) => value !== undefined) ? given : undefined;

function argumentsOf({ command, arguments: unparsed }: ToolCall): Fields {
  if (command !== undefined) return { command };
  const parsed = portable(parseJson(unparsed ?? ''));
  return isObject(parsed) ? parsed : { unparsed };
}

const callsOf = (calls: readonly ToolCall[]): AtifStep['tool_calls'] =>
  calls.length === 0
    ? undefined
    : calls.map((call) => ({ tool_call_id: call.id, function_name: call.name, arguments: argumentsOf(call) }));

/** `ownExtra` is added to what Coppice notes of the turn. */
export function stepOfTurn(turn: Turn, promptTokenIds: number[] | undefined, ownExtra: Fields): AtifStep {
  const { calls, observations, prompt, usage, completionTokenIds, logprobs } = turn;
  const results = observations.map((observation, at) => ({
    source_call_id: calls[at]?.id,
    content: observationText(observation),
    extra: { exit_code: observation.exitCode, timed_out: observation.timedOut, duration_ms: observation.durationMs },
  }));
  const coppice = unlessEmpty({
    finish_reason: turn.finishReason,
    sampling: turn.sampling,
    weights_version: turn.weightsVersion,
    entropy: turn.entropy,
    unrun_calls: turn.unrunCalls,
    ...ownExtra,
  });
  return {
    source: 'agent',
    timestamp: new Date(turn.at).toISOString(),
    message: turn.message ?? '',
    reasoning_content: turn.reasoning,
    tool_calls: callsOf(calls),
    observation: results.length > 0 ? { results } : undefined,
    metrics: unlessEmpty({
      prompt_tokens: usage?.promptTokens ?? (prompt && prompt.shared + prompt.added.length),
      completion_tokens: usage?.completionTokens ?? completionTokenIds?.length,
      prompt_token_ids: promptTokenIds,
      completion_token_ids: completionTokenIds,
      logprobs,
      extra: prompt && !promptTokenIds ? { prompt } : undefined,
    }),
    extra: unlessEmpty({ ...turn.extra, coppice }),
  };
}

/** A part that is not text, such as an image, is shown as its type. */
function textOf(content: unknown): string {
  if (Array.isArray(content)) return content.map(textOf).join('');
  if (isObject(content)) return typeof content.text === 'string' ? content.text : `[${textOf(content.type)}]`;
  return typeof content === 'string' ? content : '';
}

/** Of any message in OpenAI's form but a tool's. A guest wrote it, so any field may be anything. */
function stepOfMessage({ role, content, reasoning_content: reasoning, tool_calls: calls }: Fields): AtifStep {
  const message = textOf(content);
  if (role !== 'assistant') return { source: role === 'system' || role === 'developer' ? 'system' : 'user', message };
  const copies = [calls]
    .flat()
    .filter(isObject)
    .map(({ id, function: tool }) => {
      const { name, arguments: text } = isObject(tool) ? tool : ({} as Fields);
      return { id: textOf(id), name: textOf(name), arguments: textOf(text) };
    });
  return {
    source: 'agent',
    message,
    reasoning_content: textOf(reasoning) || undefined,
    tool_calls: callsOf(copies),
    is_copied_context: true,
  };
}

/** Puts steps in order, and gives each call the result that a later message brings for it. */
export class AtifSteps {
  readonly all: AtifStep[] = [];
  /** By the id of a call: the step that made it, and that step's copies in a rewritten history. */
  readonly #unanswered = new Map<string, AtifStep[]>();

  add(step: AtifStep): void {
    this.all.push(step);
    for (const id of new Set(step.tool_calls?.map((call) => call.tool_call_id))) {
      const original = step.is_copied_context ? this.#unanswered.get(id)?.slice(0, 1) : undefined;
      this.#unanswered.set(id, [...(original ?? []), step]);
    }
  }

  addMessage(message: Fields): void {
    if (message.role !== 'tool') return this.add(stepOfMessage(message));
    const id = textOf(message.tool_call_id);
    const content = textOf(message.content);
    const callers = this.#unanswered.get(id);
    this.#unanswered.delete(id);
    for (const step of callers ?? []) {
      step.observation ??= { results: [] };
      step.observation.results.push({ source_call_id: id, content });
    }
    if (callers) return;
    // Such as a result that the agent has shortened since the model first saw it.
    this.add({ source: 'system', message: '', observation: { results: [{ content, extra: { tool_call_id: id } }] } });
  }
}
