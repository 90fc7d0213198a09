/** Each call repeats the conversation so far. A step keeps only what is new. */
import { isDeepStrictEqual } from 'node:util';
import type { Turn } from '../../../domain/rl/actions.js';
import type { Action, Fields } from '../../../domain/rl/messages.js';
import { isObject, parseJson } from '../chat-json.js';
import { messageOfAction } from './openai.js';

/** An agent sends the model's reply back in a form of its own: with null for no text, or the arguments written anew. */
function gistOf(message: Fields): unknown {
  if (message.role !== 'assistant') return message;
  const calls = Array.isArray(message.tool_calls) ? message.tool_calls.filter(isObject) : [];
  const gistOfCall = ({ id, function: tool }: Fields): unknown => {
    const { name, arguments: text } = isObject(tool) ? tool : {};
    return [id, name, parseJson(String(text)) ?? text];
  };
  return [message.content ?? '', calls.map(gistOfCall)];
}

/** The messages of the last turn's call, and its reply. */
export function conversationAfter(turns: readonly Pick<Turn, keyof Action & keyof Turn>[]): Fields[] {
  const messages: Fields[] = [];
  for (const turn of turns) {
    const { shared = 0, added = [] } = turn.conversation ?? {};
    messages.length = Math.min(shared, messages.length);
    for (const message of [...added, messageOfAction(turn)]) messages.push(message);
  }
  return messages;
}

export function shortened(messages: readonly Fields[], before: readonly Fields[]): NonNullable<Action['conversation']> {
  const differs = messages.findIndex((message, at) => !isDeepStrictEqual(gistOf(message), gistOf(before[at] ?? {})));
  const shared = differs < 0 ? messages.length : differs;
  return { shared, added: messages.slice(shared) };
}
