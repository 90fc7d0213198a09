/** Makes an action of a chat completion. Whatever the model put in it, there is one. */
import { z } from 'zod';
import { toolName } from '../../domain/rl/actions.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { Action, Fields, ToolCall } from '../../domain/rl/messages.js';
import { commandSchema } from '../../domain/rl/task.js';
import { wellFormed } from '../../domain/text.js';
import { fencedAdvice, fencedCalls } from './chat-fences.js';
import { isObject, parseJson, portable, without } from './chat-json.js';
import { ownCallId } from './chat-request.js';
import { optional, readTokens } from './chat-tokens.js';

const keptLength = 64 << 10;
const reasoningNames = ['reasoning_content', 'reasoning'];
const standardNames = ['role', 'content', 'tool_calls', 'function_call', 'refusal', 'annotations', 'audio'];
/** Servers abort what is in flight when their weights change. Such a fragment is not the model's last word. */
const abortedFinish = /^(abort|error|network_error|insufficient_system_resource)$/i;
const cutFinish = /length|max_tokens|context_window|repetition|content_filter/i;
const garbledFinish = /malformed_function_call|unexpected_tool_call/i;

const choiceSchema = z
  .object({
    finish_reason: optional(z.string()),
    native_finish_reason: optional(z.string()),
    message: optional(z.custom<Fields>(isObject)),
  })
  .refine(({ message, finish_reason: finish }) => message ?? finish);
const completionSchema = z.object({ choices: z.tuple([choiceSchema]).rest(z.unknown()) });

export interface Answer {
  readonly action?: Action;
  /** The conversation cannot go on. */
  readonly isCut: boolean;
}

const listOf = (value: unknown): unknown[] => (value === null || value === undefined ? [] : [value].flat());
const isThought = (part: unknown): boolean => isObject(part) && /thinking|reasoning/.test(textOf(part.type));
const isText = (part: unknown): boolean =>
  !isObject(part) || (!isThought(part) && Object.keys(without(part, ['type', 'text'])).length === 0);
const unlessEmpty = (fields: Fields): Fields | undefined => (Object.keys(fields).length > 0 ? fields : undefined);

function textOf(content: unknown): string {
  if (Array.isArray(content)) return content.map(textOf).join('');
  if (isObject(content)) return textOf(content.text ?? content.thinking ?? content.summary ?? content.refusal);
  return typeof content === 'string' || typeof content === 'number' ? String(content) : '';
}

function commandOf(name: string, text: string, at: number): Pick<ToolCall, 'command' | 'fault'> {
  if (at >= rlLimits.commandsPerStep) return { fault: `At most ${rlLimits.commandsPerStep} calls run in one turn.` };
  if (name !== toolName) return { fault: `There is no such tool. The only one is ${toolName}.` };
  const parsed = z.object({ command: commandSchema }).safeParse(parseJson(text));
  if (parsed.success) return { command: wellFormed(parsed.data.command) };
  const command = `a string "command" of at most ${rlLimits.commandBytes} bytes, with no NUL in it`;
  return { fault: `The arguments must be a JSON object with ${command}.` };
}

function callsOf(given: unknown, index: number): ToolCall[] {
  const taken = new Set<string>();
  return listOf(given).map((entry, at) => {
    const call = isObject(entry) ? entry : {};
    const tool = isObject(call.function) ? call.function : {};
    const givenId = textOf(call.id);
    const id = givenId === '' || taken.has(givenId) ? ownCallId(index, at) : givenId;
    taken.add(id);
    const name = textOf(tool.name);
    const text = typeof tool.arguments === 'string' ? tool.arguments : JSON.stringify(tool.arguments ?? {});
    return {
      id,
      name,
      arguments: text,
      ...commandOf(name, text, at),
      extras: unlessEmpty(without(call, ['id', 'type', 'function', 'index'])),
      functionExtras: unlessEmpty(without(tool, ['name', 'arguments', 'description'])),
    };
  });
}

function readMessage(message: Fields, index: number, isFenced: boolean): Action {
  const parts = listOf(message.content);
  const reasoningFields = reasoningNames.filter((name) => typeof message[name] === 'string');
  const thoughts = [...reasoningFields.map((name) => message[name]), parts.filter(isThought)].map(textOf);
  const text = textOf(parts.filter((part) => !isThought(part))) || textOf(message.refusal);
  return {
    message: text,
    reasoning: thoughts.find((text) => text !== '') ?? (reasoningFields.length > 0 ? '' : undefined),
    calls: isFenced ? fencedCalls(text, index) : callsOf(message.tool_calls, index),
    echo: {
      extras: without(message, [...standardNames, ...reasoningFields]),
      reasoningFields,
      parts: parts.every(isText) ? undefined : parts,
    },
  };
}

/** Stands for a call that the server could not parse. `said` is all that is known of it. */
export function garbledCall(said: string, index: number, isFenced: boolean): ToolCall {
  const fault = isFenced
    ? `Your reply could not be parsed. ${fencedAdvice}`
    : `Your tool call could not be parsed. Call ${toolName} with a JSON object that has a string "command".`;
  return { id: ownCallId(index, 0), name: toolName, arguments: said, fault, isGarbled: true };
}

/** Gives nothing if the body is no completion, or one that the server gave up on. `remarks` go into the action. */
export function readAnswer(
  body: unknown,
  index: number,
  remarks: Partial<Action> = readTokens(body),
  isFenced = false,
): Answer | undefined {
  const { data: completion } = completionSchema.safeParse(body);
  if (!completion) return undefined;
  const [{ message = {}, finish_reason: finish = '', native_finish_reason: nativeFinish = '' }] = completion.choices;
  const action = { ...readMessage(portable(message) as Fields, index, isFenced), ...remarks };
  if (Buffer.byteLength(JSON.stringify(action)) > rlLimits.actionBytes) {
    const start = wellFormed(action.message?.slice(0, keptLength) ?? '');
    const { usage, finishReason, weightsVersion } = action;
    return { action: { message: start, calls: [], usage, finishReason, weightsVersion }, isCut: true };
  }
  const garbled = garbledFinish.exec(`${finish} ${nativeFinish}`);
  if (garbled) return { action: { ...action, calls: [garbledCall(garbled[0], index, isFenced)] }, isCut: false };
  if (abortedFinish.test(finish)) return undefined;
  if (!cutFinish.test(finish)) return { action, isCut: false };
  // Half a command is not what the model meant.
  const unrunCalls = isFenced
    ? []
    : action.calls.map(({ id, name, arguments: text }) => ({ id, name, arguments: text }));
  return { action: { ...action, calls: [], ...(unrunCalls.length > 0 && { unrunCalls }) }, isCut: true };
}
