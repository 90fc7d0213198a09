/** What the gateway needs of each API that an agent may speak. Inside it, every call is in OpenAI's form. */
import { STATUS_CODES } from 'node:http';
import type { Action, Fields } from '../../../domain/rl/messages.js';

export interface ChatRequest extends Fields {
  readonly messages: readonly Fields[];
}

/** An answered call, as it is both recorded and given to the agent. */
export interface AgentAction extends Action {
  /** Random. It is the completion's id, and tells two samples of one call apart. */
  readonly sampleId: string;
  readonly requestHash: string;
  readonly thinkingMs: number;
}

export interface Complaint {
  readonly status: number;
  readonly message: string;
  /** Agents know this by its code or its words, and may then shorten their history. */
  readonly isOverflow?: boolean;
  /** The model was sampled, and what it wrote is the cause. */
  readonly isModels?: boolean;
}

export interface Dialect {
  /** Throws BadRequest. The result holds only what a guest may send to the model's server. */
  read(body: unknown): ChatRequest;
  reply(action: AgentAction, model: string): object;
  /** The same reply, as the text of a stream of server-sent events. */
  stream(action: AgentAction, model: string): string;
  error(complaint: Complaint): object;
}

export function httpResponse(status: number, body: object | string, method = 'POST'): Buffer {
  const type = typeof body === 'string' ? 'text/event-stream' : 'application/json';
  const content = Buffer.from(typeof body === 'string' ? body : JSON.stringify(body));
  const headers = [`content-type: ${type}; charset=utf-8`, `content-length: ${content.length}`, 'connection: close'];
  const head = Buffer.from([`HTTP/1.1 ${status} ${STATUS_CODES[status] ?? ''}`, ...headers, '', ''].join('\r\n'));
  return method === 'HEAD' ? head : Buffer.concat([head, content]);
}

/** With those of a reply that was cut off: what to make of half a call is the agent's affair. */
export const callsOf = ({ calls, unrunCalls = [] }: Action): Action['calls'] => [...calls, ...unrunCalls];

export const tokenCountsOf = ({ usage, completionTokenIds }: Action) => ({
  prompt: usage?.promptTokens ?? 0,
  completion: usage?.completionTokens ?? completionTokenIds?.length ?? 0,
});
