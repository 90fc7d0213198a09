/** Writes a conversation as a chat server will take it. */
import { isDeepStrictEqual } from 'node:util';
import { nothingRun, observationText, toolName, type Turn } from '../../domain/rl/actions.js';
import type { Fields, ToolCall } from '../../domain/rl/messages.js';
import { wellFormed } from '../../domain/text.js';
import { isObject, parseJson, portable, without } from './chat-json.js';

export const bashTool = {
  type: 'function',
  function: {
    name: toolName,
    description: 'Runs a command. The working directory and variables persist. Start servers in the background.',
    parameters: { type: 'object', properties: { command: { type: 'string' } }, required: ['command'] },
  },
};

/** How a server likes to get the model's turns back. */
export interface Style {
  /** Fields that it has refused. */
  readonly omitted: readonly string[];
  /** It wants `reasoning_content` even where there was none. */
  readonly needsReasoning?: boolean;
  /** Nothing of its own, ids included, and no empty text. */
  readonly isPlain?: boolean;
  /** The model has no tools. Its command is in its text, and the output comes from the user. */
  readonly isFenced?: boolean;
}

const limitNames = ['max_completion_tokens', 'max_tokens'];

export const tokenLimitOf = (parameters: Fields): number | undefined =>
  limitNames.map((name) => parameters[name]).find((value) => typeof value === 'number');

/** Under the name that is in use, since some servers know only one. */
export function withTokenLimit(parameters: Fields, limit: number | undefined): Fields {
  const name = limitNames.find((name) => name in without(parameters, [])) ?? 'max_tokens';
  const rest = Object.fromEntries(
    Object.entries(parameters).filter(([key]) => ![...limitNames, 'min_tokens'].includes(key)),
  );
  return limit === undefined ? rest : { ...rest, [name]: limit };
}

/** Nine letters and digits, which is all that Mistral's models take. */
export const ownCallId = (index: number, at: number): string =>
  `c${index.toString(36).padStart(3, '0')}${at.toString(36).padStart(5, '0')}`;

/** Servers parse these again for their templates, and refuse the whole request if they cannot. */
function argumentsOf({ arguments: text = '', command }: ToolCall): string {
  const parsed = parseJson(text);
  if (isObject(parsed) && isDeepStrictEqual(parsed, portable(parsed))) return wellFormed(text);
  return JSON.stringify(command === undefined ? { unparsed: wellFormed(text) } : { command });
}

function extrasOf({ echo, reasoning }: Turn): Fields {
  const names = echo?.reasoningFields ?? ['reasoning_content'];
  return { ...echo?.extras, ...Object.fromEntries(names.map((name) => [name, reasoning])) };
}

/** The fields that go back only because the server sent them. */
export function optionalFieldsOf(turns: readonly Turn[]): string[] {
  const all = turns.flatMap((turn) => [
    without(extrasOf(turn), []),
    ...turn.calls.map(({ extras, functionExtras }) => ({ ...extras, ...functionExtras })),
  ]);
  return [...new Set(all.flatMap((fields) => Object.keys(fields)))];
}

function messagesOfTurn(turn: Turn, index: number, { omitted, needsReasoning, isPlain, isFenced }: Style): object[] {
  const kept = (fields: Fields | undefined): Fields => (isPlain ? {} : without(fields, omitted));
  const assistant = { role: 'assistant', ...(needsReasoning && { reasoning_content: '' }), ...kept(extrasOf(turn)) };
  const garbled = turn.calls.find(({ isGarbled }) => isGarbled);
  // Not as a call, for a server may demand its signature on each.
  if (garbled) {
    return [
      { ...assistant, content: '(a malformed tool call)' },
      { role: 'user', content: garbled.fault },
    ];
  }
  const text = wellFormed(turn.message ?? '');
  const content = isPlain ? text.trim() || null : (turn.echo?.parts ?? text);
  const outputs = turn.observations.map(
    (seen) => wellFormed(observationText(seen)) || (isPlain || isFenced ? '(no output)' : ''),
  );
  if (isFenced) return [{ ...assistant, content }, ...outputs.map((output) => ({ role: 'user', content: output }))];
  const calls = turn.calls.map((call, at) => ({
    ...kept(call.extras),
    id: isPlain ? ownCallId(index, at) : call.id,
    type: 'function',
    function: {
      ...kept(call.functionExtras),
      name: /^[\w-]{1,64}$/.test(call.name) ? call.name : 'invalid_name',
      arguments: argumentsOf(call),
    },
  }));
  const results = outputs.map((output, at) => ({ role: 'tool', tool_call_id: calls[at]?.id, content: output }));
  return [{ ...assistant, content, ...(calls.length > 0 && { tool_calls: calls }) }, ...results];
}

export const messagesOf = (systemPrompt: string, instruction: string, turns: readonly Turn[], style: Style) => [
  { role: 'system', content: wellFormed(systemPrompt) },
  { role: 'user', content: wellFormed(instruction) },
  ...turns.flatMap((turn, index) => messagesOfTurn(turn, index, style)),
];

/** The same turn, without anything that the model wrote or made a command print. */
export const blanked = (turn: Turn): Turn => ({
  ...turn,
  message: 'Next.',
  reasoning: turn.reasoning && 'Next.',
  echo: turn.echo && { ...turn.echo, parts: undefined },
  calls: turn.calls.slice(0, 1).map((call) => ({ ...call, name: toolName, arguments: '{"command":"echo ok"}' })),
  observations: turn.observations.slice(0, 1).map(() => ({ ...nothingRun, output: 'ok\n' })),
});
