/** Puts one call of an agent's to the model's server. The agent hears only of failures that are its own doing. */
import { setTimeout as sleep } from 'node:timers/promises';
import { backoffMs } from '../../../domain/async.js';
import { CoppiceError, messageOf } from '../../../domain/errors.js';
import { randomId } from '../../../domain/keys.js';
import type { Fields } from '../../../domain/rl/messages.js';
import type { AgentPolicy } from '../../../domain/rl/policy.js';
import { readAnswer } from '../chat-answer.js';
import { without } from '../chat-json.js';
import { type Refusal, refusalOf, sizesIn } from '../chat-refusals.js';
import { bashTool, ownCallId, tokenLimitOf, withTokenLimit } from '../chat-request.js';
import { missingTokens, remarksOf, sample } from '../chat-sample.js';
import { type ChatServer, EndlessReply, type Reply, ServerBusy, thinkingMsOf } from '../chat-server.js';
import type { AgentAction, ChatRequest, Complaint } from './dialect.js';
import type { ModelRequest } from './routes.js';

const maxRefits = 3;
const maxPauseMs = 30_000;

export type ModelAnswer = {
  readonly thinkingMs: number;
  /** The server failed first, as it does while it loads other weights. */
  readonly wasRetried?: boolean;
} & (
  | { readonly action: AgentAction; readonly warning?: string }
  | { readonly complaint: Complaint }
  | { readonly isEndless: true }
);

export interface Question {
  readonly server: ChatServer;
  readonly policy: AgentPolicy;
  readonly request: Pick<ModelRequest, 'chat' | 'hash'>;
  /** Of the step. */
  readonly index: number;
  readonly signal: AbortSignal;
}

/** The policy's parameters beat the agent's. */
function bodyOf({ parameters, model }: AgentPolicy, chat: Fields): Fields {
  const asked = without(chat, []);
  return {
    ...(tokenLimitOf(parameters) === undefined ? asked : withTokenLimit(asked, undefined)),
    ...parameters,
    model,
  };
}

/** A server that takes this works, and knows the roles of such a call. Nothing in it is the guest's to choose. */
function harmlessLike({ messages }: ChatRequest): Fields {
  const first = { role: 'user', content: 'Hello.' };
  if (!messages.some(({ role }) => role === 'tool')) return { messages: [first] };
  const id = ownCallId(0, 0);
  const call = { id, type: 'function', function: { name: bashTool.function.name, arguments: '{"command":"true"}' } };
  const thought = messages.some((message) => 'reasoning_content' in message) && { reasoning_content: 'Next.' };
  const turn = [
    { role: 'assistant', content: 'Next.', tool_calls: [call], ...thought },
    { role: 'tool', tool_call_id: id, content: 'ok' },
  ];
  return { messages: [first, ...turn], tools: [bashTool] };
}

/** The model has spoken, and its server can make no reply of that. */
const spoiled = (body: Fields, reply: Reply, message: string): ModelAnswer => ({
  thinkingMs: thinkingMsOf(reply, tokenLimitOf(body) ?? Infinity),
  complaint: { status: 500, message, isModels: true },
});

function answerOf({ server, policy, request, index }: Question, body: Fields, reply: Reply): ModelAnswer {
  if (reply.isTooLarge) return spoiled(body, reply, "The model's reply is too large");
  const remarks = remarksOf(policy, body, reply);
  const tokens = remarks.usage?.completionTokens ?? remarks.completionTokenIds?.length ?? reply.text.length;
  const thinkingMs = thinkingMsOf(reply, tokens);
  const read = readAnswer(reply.body, index, remarks)?.action;
  if (!read) throw new ServerBusy(`The chat server's answer is no finished completion: ${server.quote(reply)}`);
  // The agent runs its own tools, so none is a command of Coppice's, and none a fault.
  const calls = read.calls.map(({ id, name, arguments: text, extras }) => ({ id, name, arguments: text, extras }));
  const action = { ...read, calls, echo: undefined, sampleId: randomId(), requestHash: request.hash, thinkingMs };
  return { thinkingMs, action, warning: missingTokens(policy, remarks) };
}

/** Agents ask for more tokens than a small model's context has. Gives nothing if the prompt alone fills it. */
function refitted(body: Fields, refusal: Refusal): Fields | undefined {
  const limit = tokenLimitOf(body);
  const sizes = sizesIn(refusal);
  const room = sizes && sizes.window - sizes.prompt - 1;
  if (limit === undefined || (room !== undefined && room <= 0)) return undefined;
  return withTokenLimit(body, room !== undefined && room < limit ? room : undefined);
}

/** Throws ServerBusy for a failure that may pass. */
async function askOnce(question: Question, isPatienceOver: boolean): Promise<ModelAnswer> {
  const { server, policy, request } = question;
  let body = bodyOf(policy, request.chat);
  let hasWorkedSince = false;
  for (let refits = 0; ;) {
    const reply = await sample(server, body);
    const refusal = refusalOf(reply);
    if (!refusal) return answerOf(question, body, reply);
    const { kind } = refusal;
    const message = `The chat server answered ${reply.status}: ${server.quote(reply)}`;
    if (kind === 'busy' || (kind === 'crowded' && !isPatienceOver)) throw new ServerBusy(message, reply.retryAfterMs);

    if (kind === 'garbled') return spoiled(body, reply, message);

    if ((kind === 'crashed' || kind === 'denied' || kind === 'rejected') && !hasWorkedSince) {
      const harmless = withTokenLimit(bodyOf(policy, harmlessLike(request.chat)), 1);
      const control = refusalOf(await server.send(without(harmless, [])))?.kind;
      if (control === 'denied' || control === 'rejected') throw new CoppiceError('PolicyFailed', message);
      if (control !== undefined && control !== 'garbled') throw new ServerBusy(message);
      hasWorkedSince = true;
      continue;
    }
    const isOverflow = kind === 'overflow' || kind === 'crowded';
    const smaller = isOverflow && refits++ < maxRefits && refitted(body, refusal);
    if (!smaller) return { thinkingMs: 0, complaint: { status: kind === 'crashed' ? 500 : 400, message, isOverflow } };
    body = smaller;
  }
}

/** Time that is lost to the server's failures is not held against the agent. */
export async function askForAgent(question: Question): Promise<ModelAnswer> {
  const { policy, signal } = question;
  let failingSince: number | undefined;
  for (let failures = 0; ; failures++) {
    const isPatienceOver = failingSince !== undefined && Date.now() - failingSince > 1000 * policy.patienceSeconds;
    try {
      return { ...(await askOnce(question, isPatienceOver)), wasRetried: failures > 0 };
    } catch (error) {
      if (error instanceof EndlessReply) return { thinkingMs: error.waitedMs, isEndless: true };
      if (!(error instanceof ServerBusy)) throw error;
      if (isPatienceOver) {
        throw new CoppiceError('PolicyFailed', `${messageOf(error)} (for ${policy.patienceSeconds} s)`);
      }
      failingSince ??= Date.now();
      const pauseMs = Math.min(error.retryAfterMs ?? backoffMs(failures, 500, maxPauseMs), maxPauseMs);
      await sleep(pauseMs, undefined, { signal });
    }
  }
}
