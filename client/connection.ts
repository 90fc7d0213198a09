import { once } from 'node:events';
import * as http from 'node:http';
import * as https from 'node:https';
import { text } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { setTimeout as sleep } from 'node:timers/promises';
import { backoffMs, ignore } from '../domain/async.js';

export interface ConnectionOptions {
  /** By default, E2B_API_URL. */
  readonly url?: string;
  /** By default, E2B_API_KEY. */
  readonly apiKey?: string;
  /** How long a call that is safe to repeat rides out a server that is down or full. By default, five minutes. */
  readonly patienceMs?: number;
}

export class ApiError extends Error {
  override readonly name = 'ApiError';
  /** With the code `wrong_position`, where the episode now is. */
  readonly position?: { readonly generation: number; readonly nextIndex: number };

  /** A status of 0 means that nothing answered. */
  constructor(
    readonly status: number,
    body: { message?: string; error_code?: string; generation?: number; nextIndex?: number },
    options?: ErrorOptions,
  ) {
    super(body.message ?? `The server answered ${status}`, options);
    const { generation, nextIndex } = body;
    if (generation !== undefined && nextIndex !== undefined) this.position = { generation, nextIndex };
  }
}

type Job<Result> = { state: 'running' } | { state: 'done'; result: Result } | { state: 'failed'; message: string };
type Headers = Readonly<Record<string, string>>;

const passingStatuses = new Set([0, 429, 502, 503, 504]);

/** HTTP to one server. Not with `fetch`, which gives up on an answer after five minutes and buffers uploads. */
export class Connection {
  readonly url: string;
  readonly key: string;
  readonly #patienceMs: number;
  #hasAnswered = false;

  constructor({
    url = process.env.E2B_API_URL,
    apiKey = process.env.E2B_API_KEY,
    patienceMs = 300_000,
  }: ConnectionOptions = {}) {
    if (!url || !apiKey) {
      throw new Error('Give a url and an apiKey, or set E2B_API_URL and E2B_API_KEY; `coppice env` prints them');
    }
    this.url = url.replace(/\/+$/, '');
    this.key = apiKey;
    this.#patienceMs = patienceMs;
  }

  async #send(method: string, url: string, headers: Headers, body: string | AsyncIterable<Buffer> | undefined) {
    const request = (url.startsWith('https:') ? https : http).request(url, { method, headers }).on('error', ignore);
    request.on('socket', (socket) => socket.setKeepAlive(true, 30_000));
    const answering = (async () => {
      try {
        const [response] = (await once(request, 'response')) as [http.IncomingMessage];
        return { status: response.statusCode ?? 500, headers: response.headers, text: await text(response) };
      } catch (cause) {
        const message = `Nothing answers at ${this.url}. Start Coppice with \`coppice up\`, or set E2B_API_URL.`;
        throw new ApiError(0, { message }, { cause });
      }
    })();
    // A source that cannot be read is the cause, and not the request that it cuts short.
    const sourceFault: { error?: unknown } = {};
    if (typeof body !== 'object') request.end(body);
    else void pipeline(body, request).catch((error: unknown) => (sourceFault.error = error));
    const answer = await answering.catch((error: unknown) => {
      throw sourceFault.error instanceof Error && 'path' in sourceFault.error ? sourceFault.error : error;
    });
    this.#hasAnswered = true;
    let value: unknown;
    try {
      value = JSON.parse(answer.text);
    } catch {
      value = undefined;
    }
    if (answer.status >= 300) throw new ApiError(answer.status, value ?? {});
    return { value, headers: answer.headers };
  }

  async call<Value>(method: string, path: string, body?: unknown, headers: Headers = {}): Promise<Value> {
    const all = { 'x-api-key': this.key, 'content-type': 'application/json', ...headers };
    return (await this.#send(method, this.url + path, all, JSON.stringify(body))).value as Value;
  }

  /** For calls that are safe to repeat. A server that has never answered is not waited for: its address may be wrong. */
  async patiently<Value>(call: () => Promise<Value>): Promise<Value> {
    for (let attempt = 0, deadline: number | undefined; ; attempt++) {
      try {
        return await call();
      } catch (error) {
        deadline ??= Date.now() + this.#patienceMs;
        const mayPass = error instanceof ApiError && passingStatuses.has(error.status) && this.#hasAnswered;
        if (!mayPass || Date.now() >= deadline) throw error;
        await sleep(backoffMs(attempt, 100, 5000));
      }
    }
  }

  /** Every page of a list. */
  async list<Item>(path: string): Promise<Item[]> {
    const items: Item[] = [];
    for (let query = ''; ;) {
      const { value, headers } = await this.#send('GET', this.url + path + query, { 'x-api-key': this.key }, undefined);
      items.push(...(value as Item[]));
      const token = headers['x-next-token'];
      if (typeof token !== 'string') return items;
      query = `${path.includes('?') ? '&' : '?'}nextToken=${token}`;
    }
  }

  /** To a path of this server, or to a signed URL, which gets no key. */
  async upload<Value>(method: 'PUT' | 'POST', target: string, content: AsyncIterable<Buffer>): Promise<Value> {
    const isOwn = target.startsWith('/');
    return (
      await this.#send(method, isOwn ? this.url + target : target, isOwn ? { 'x-api-key': this.key } : {}, content)
    ).value as Value;
  }

  async runJob<Result>(path: string): Promise<Result> {
    for (
      let job = await this.call<Job<Result>>('POST', path);
      ;
      job = await this.patiently(() => this.call('GET', path))
    ) {
      if (job.state === 'done') return job.result;
      if (job.state === 'failed') throw new Error(job.message);
      await sleep(500);
    }
  }
}
