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
import { tokenLimitOf, withTokenLimit } from '../chat-request.js';
import { missingTokens, remarksOf, sample } from '../chat-sample.js';
import { type ChatServer, EndlessReply, type Reply, ServerBusy } from '../chat-server.js';
import type { AgentAction, Complaint } from './dialect.js';
import type { ModelRequest } from './routes.js';

const maxRefits = 3;
const maxPauseMs = 30_000;
/** A server that takes this works, so it is the agent's own request that it fails on. */
const harmless = { messages: [{ role: 'user', content: 'Hello.' }], max_tokens: 1 };

export type ModelAnswer = { readonly thinkingMs: number } & (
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
function bodyOf({ policy: { parameters, model }, request: { chat } }: Question): Fields {
  const asked = without(chat, []);
  return {
    ...(tokenLimitOf(parameters) === undefined ? asked : withTokenLimit(asked, undefined)),
    ...parameters,
    model,
  };
}

function answerOf({ server, policy, request, index }: Question, body: Fields, reply: Reply): ModelAnswer {
  const thinkingMs = reply.tookMs;
  if (reply.isTooLarge) return { thinkingMs, complaint: { status: 500, message: "The model's reply is too large" } };
  const remarks = remarksOf(policy, body, reply);
  const read = readAnswer(reply.body, index, remarks)?.action;
  if (!read) throw new ServerBusy(`The chat server's answer is no finished completion: ${server.quote(reply)}`);
  // The agent runs its own tools, so none is a command of Coppice's, and none a fault.
  const calls = read.calls.map(({ id, name, arguments: text, extras }) => ({ id, name, arguments: text, extras }));
  const action = { ...read, calls, echo: undefined, sampleId: randomId(), requestHash: request.hash, thinkingMs };
  return { thinkingMs, action, warning: index === 0 ? missingTokens(policy, remarks) : undefined };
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
  const { server, policy } = question;
  let body = bodyOf(question);
  let hasWorkedSince = false;
  for (let refits = 0; ;) {
    const reply = await sample(server, body);
    const refusal = refusalOf(reply);
    if (!refusal) return answerOf(question, body, reply);
    const { kind } = refusal;
    const message = `The chat server answered ${reply.status}: ${server.quote(reply)}`;
    if (kind === 'busy' || (kind === 'crowded' && !isPatienceOver)) throw new ServerBusy(message, reply.retryAfterMs);

    if ((kind === 'crashed' || kind === 'denied') && !hasWorkedSince) {
      hasWorkedSince = !refusalOf(await server.send({ ...harmless, model: policy.model }));
      if (hasWorkedSince) continue;
      throw kind === 'denied' ? new CoppiceError('PolicyFailed', message) : new ServerBusy(message);
    }
    const isOverflow = kind === 'overflow' || kind === 'crowded';
    const smaller = isOverflow && refits++ < maxRefits && refitted(body, refusal);
    if (!smaller) {
      const status = kind === 'crashed' || kind === 'garbled' ? 500 : 400;
      return { thinkingMs: kind === 'garbled' ? reply.tookMs : 0, complaint: { status, message, isOverflow } };
    }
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
      return await askOnce(question, isPatienceOver);
    } catch (error) {
      if (error instanceof EndlessReply) return { thinkingMs: error.waitedMs, isEndless: true };
      if (!(error instanceof ServerBusy)) throw error;
      if (isPatienceOver)
        throw new CoppiceError('PolicyFailed', `${messageOf(error)} (for ${policy.patienceSeconds} s)`);
      failingSince ??= Date.now();
      const pauseMs = Math.min(error.retryAfterMs ?? backoffMs(failures, 500, maxPauseMs), maxPauseMs);
      await sleep(pauseMs, undefined, { signal });
    }
  }
}
