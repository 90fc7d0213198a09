/** Sends requests to a chat server, and tells one that hangs from a model that is slow. */
import { once } from 'node:events';
import * as http from 'node:http';
import * as https from 'node:https';
import { setTimeout as sleep } from 'node:timers/promises';
import { ignore } from '../../domain/async.js';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import type { Fields } from '../../domain/rl/messages.js';
import type { Model } from '../../domain/rl/model.js';
import { wellFormed } from '../../domain/text.js';
import { isObject, parseBody } from './chat-json.js';
import { withTokenLimit } from './chat-request.js';

const maxResponseBytes = 64 << 20;
const maxRequestMs = 3600_000;
const probeEveryMs = 300_000;
const probeRetryMs = 10_000;
const quotedLength = 500;

/** A failure that may pass. */
export class ServerBusy extends CoppiceError {
  constructor(
    message: string,
    readonly retryAfterMs?: number,
  ) {
    super('Unavailable', message);
  }
}

/** The server works, and the model does not stop. */
export class EndlessReply extends Error {
  constructor(readonly waitedMs: number) {
    super('The model does not finish its reply');
  }
}

export interface Reply {
  readonly status: number;
  readonly text: string;
  /** Undefined if the text is not JSON. */
  readonly body: unknown;
  /** If so, the text is only its start. */
  readonly isTooLarge: boolean;
  readonly retryAfterMs?: number;
  readonly tookMs: number;
}

/** No model that is worth asking is slower than this. The rest of a wait was the server's. */
const slowest = { startMs: 60_000, tokenMs: 1000 };

export const thinkingMsOf = ({ tookMs }: Reply, tokens: number): number =>
  Math.min(tookMs, slowest.startMs + tokens * slowest.tokenMs);

function delayOf(retryAfter = ''): number | undefined {
  const ms = /^[\d.]+$/.test(retryAfter) ? 1000 * Number(retryAfter) : Date.parse(retryAfter) - Date.now();
  return ms > 0 ? ms : undefined;
}

const isCompletion = ({ status, body }: Reply): boolean =>
  status === 200 && isObject(body) && Array.isArray(body.choices) && body.choices.length > 0;

/** For one turn of one episode. */
export class ChatServer {
  readonly #url: string;
  readonly #timeoutMs: number;

  constructor(
    private readonly policy: Model,
    private readonly apiKey: string | undefined,
    /** What is left of the agent's time. */
    private readonly budgetMs: number,
    private readonly cancelled: AbortSignal,
  ) {
    this.#url = `${policy.baseUrl.replace(/\/+$/, '')}/chat/completions`;
    this.#timeoutMs = Math.ceil(Math.min(1000 * (policy.timeoutSeconds ?? Infinity), maxRequestMs));
  }

  /** The same for all who ask this model there. */
  get name(): string {
    return `${this.#url} ${this.policy.model}`;
  }

  /** The start of a reply, for a message. Some servers repeat the key in their refusal. */
  quote({ text }: Reply): string {
    return wellFormed((this.apiKey ? text.replaceAll(this.apiKey, '…') : text).slice(0, quotedLength));
  }

  /** Not with `fetch`, which gives up on an answer after five minutes. */
  async #post(url: string, body: Fields, signal: AbortSignal): Promise<Reply> {
    const startedAt = Date.now();
    const headers = {
      'content-type': 'application/json',
      ...(this.apiKey !== undefined && { authorization: `Bearer ${this.apiKey}` }),
    };
    const client = url.startsWith('https:') ? https : http;
    const request = client.request(url, { method: 'POST', headers, signal });
    request.on('socket', (socket) => socket.setKeepAlive(true, 30_000)).on('error', ignore);
    request.end(JSON.stringify(body));
    const [response] = (await once(request, 'response')) as [http.IncomingMessage];
    const pieces: Buffer[] = [];
    let bytes = 0;
    for await (const data of response as AsyncIterable<Buffer>) {
      bytes += data.length;
      if (bytes > maxResponseBytes) break;
      pieces.push(data);
    }
    const isTooLarge = bytes > maxResponseBytes;
    // Unlike `toString`, this drops a byte order mark.
    const text = new TextDecoder().decode(Buffer.concat(pieces, isTooLarge ? 1 << 20 : undefined));
    return {
      status: response.statusCode ?? 500,
      text,
      body: parseBody(text),
      isTooLarge,
      retryAfterMs: delayOf(response.headers['retry-after']),
      tookMs: Date.now() - startedAt,
    };
  }

  /** Asks for one token until one comes. Fails if none does within the patience. */
  async #requireLife(body: Fields, done: AbortSignal): Promise<void> {
    const { patienceSeconds } = this.policy;
    const probe = withTokenLimit(body, 1);
    const giveUpAt = Date.now() + 1000 * patienceSeconds;
    for (;;) {
      const leftMs = giveUpAt - Date.now();
      if (leftMs <= 0) {
        const silence = `no reply came, and a request for one token got none in ${patienceSeconds} s`;
        throw new CoppiceError('PolicyFailed', `The chat server at ${this.#url} hangs: ${silence}`);
      }
      const reply = await this.#postWithin(Math.min(leftMs, maxRequestMs), probe, done).catch(ignore);
      if (reply !== undefined && isCompletion(reply)) return;
      await sleep(Math.max(0, Math.min(probeRetryMs, giveUpAt - Date.now())), null, { signal: done });
    }
  }

  /** Once a request is overdue, checks now and then that the server still works. */
  async #watch(body: Fields, done: AbortSignal, onLife: () => void): Promise<never> {
    await sleep(Math.min(this.budgetMs, maxRequestMs / 2), undefined, { signal: done });
    for (;;) {
      await this.#requireLife(body, done);
      onLife();
      await sleep(probeEveryMs, undefined, { signal: done });
    }
  }

  /** Gives nothing if the time runs out. */
  async #postWithin(ms: number, body: Fields, done: AbortSignal, url = this.#url): Promise<Reply | undefined> {
    const late = AbortSignal.timeout(Math.ceil(ms));
    try {
      return await this.#post(url, body, AbortSignal.any([done, late]));
    } catch (error) {
      if (late.aborted) return undefined;
      throw new ServerBusy(`The chat server at ${url} does not answer: ${messageOf(error)}`);
    }
  }

  /** Gives no reply only if the time for a request ran out on a server that was seen to work. */
  async #sendOnce(body: Fields): Promise<Reply | undefined> {
    const finished = new AbortController();
    const done = AbortSignal.any([this.cancelled, finished.signal]);
    const seen = { isAlive: false };
    try {
      const reply = await Promise.race([
        this.#postWithin(this.#timeoutMs, body, done),
        this.#watch(body, done, () => {
          seen.isAlive = true;
        }),
      ]);
      if (reply || seen.isAlive) return reply;
      throw new ServerBusy(`The chat server at ${this.#url} does not answer within ${this.#timeoutMs / 1000} s`);
    } catch (error) {
      this.cancelled.throwIfAborted();
      throw error;
    } finally {
      finished.abort();
    }
  }

  /** To a route of the server's own, which lies beside /v1. */
  async sendTo(route: string, body: Fields): Promise<Reply> {
    const url = this.policy.baseUrl.replace(/(\/v1)?\/*$/, '') + route;
    const reply = await this.#postWithin(this.#timeoutMs, body, this.cancelled, url).finally(() => {
      this.cancelled.throwIfAborted();
    });
    if (!reply) throw new ServerBusy(`The chat server at ${url} does not answer within ${this.#timeoutMs / 1000} s`);
    return reply;
  }

  /** Waits past the end of the agent's time, since only a reply shows that it was the model that used it. */
  async send(body: Fields): Promise<Reply> {
    // A server that works can still lose one request.
    const reply = (await this.#sendOnce(body)) ?? (await this.#sendOnce(body));
    if (!reply) throw new EndlessReply(this.#timeoutMs);
    return reply;
  }
}
