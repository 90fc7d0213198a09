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

interface Progress {
  readonly done: number;
  readonly total: number;
}

export interface JobWatch {
  readonly onProgress?: (progress: Progress) => void;
  /** Stops the job, and not only the wait for it. */
  readonly signal?: AbortSignal;
}

type Job<Result> =
  { state: 'running'; progress?: Progress } | { state: 'done'; result: Result } | { state: 'failed'; message: string };
type Headers = Readonly<Record<string, string>>;

const passingStatuses = new Set([0, 429, 502, 503, 504]);

export const isPassing = (error: unknown): boolean => error instanceof ApiError && passingStatuses.has(error.status);

function jsonIn(body: string): unknown {
  try {
    return JSON.parse(body);
  } catch {
    return undefined;
  }
}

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

  async #answerTo(request: http.ClientRequest) {
    try {
      const [response] = (await once(request, 'response')) as [http.IncomingMessage];
      return { status: response.statusCode ?? 500, headers: response.headers, text: await text(response) };
    } catch (cause) {
      const message = `Nothing answers at ${this.url}. Start Coppice with \`coppice up\`, or set E2B_API_URL.`;
      throw new ApiError(0, { message }, { cause });
    }
  }

  async #send(method: string, url: string, headers: Headers, body?: string | AsyncIterable<Buffer>) {
    const request = (url.startsWith('https:') ? https : http).request(url, { method, headers }).on('error', ignore);
    request.on('socket', (socket) => socket.setKeepAlive(true, 30_000));
    const answering = this.#answerTo(request);
    let uploadError: unknown;
    if (typeof body === 'object') {
      pipeline(body, request).catch((error: unknown) => {
        uploadError = error;
      });
    } else {
      request.end(body);
    }
    const answer = await answering.catch((error: unknown) => {
      // A file that cannot be read is the cause, and not the request that it cuts short.
      throw uploadError instanceof Error && 'path' in uploadError ? uploadError : error;
    });
    this.#hasAnswered = true;
    const value = jsonIn(answer.text);
    if (answer.status >= 300) throw new ApiError(answer.status, value ?? {});
    return { value, headers: answer.headers };
  }

  async call<Value>(method: string, path: string, body?: unknown, headers: Headers = {}): Promise<Value> {
    const all = { 'x-api-key': this.key, 'content-type': 'application/json', ...headers };
    return (await this.#send(method, this.url + path, all, JSON.stringify(body))).value as Value;
  }

  /** For calls that are safe to repeat. A server that has never answered is not waited for: its address may be wrong. */
  async patiently<Value>(call: () => Promise<Value>): Promise<Value> {
    let deadline: number | undefined;
    for (let attempt = 0; ; attempt++) {
      try {
        return await call();
      } catch (error) {
        deadline ??= Date.now() + this.#patienceMs;
        const mayPass = isPassing(error) && this.#hasAnswered;
        if (!mayPass || Date.now() >= deadline) throw error;
        await sleep(backoffMs(attempt, 100, 5000));
      }
    }
  }

  /** Every page of a list. */
  async list<Item>(path: string): Promise<Item[]> {
    return (await this.firstPages(path, Infinity)).items as Item[];
  }

  /** Until it has so many items. The headers are the last page's. */
  async firstPages(path: string, count: number): Promise<{ items: unknown[]; headers: http.IncomingHttpHeaders }> {
    const items: unknown[] = [];
    let query = '';
    for (;;) {
      const { value, headers } = await this.#send('GET', this.url + path + query, { 'x-api-key': this.key });
      items.push(...(value as unknown[]));
      const token = headers['x-next-token'];
      if (typeof token !== 'string' || items.length >= count) return { items, headers };
      query = `${path.includes('?') ? '&' : '?'}nextToken=${token}`;
    }
  }

  /** To a path of this server, or to a signed URL, which gets no key. */
  async upload<Value>(method: 'PUT' | 'POST', target: string, content: AsyncIterable<Buffer>): Promise<Value> {
    const { value } = target.startsWith('/')
      ? await this.#send(method, this.url + target, { 'x-api-key': this.key }, content)
      : await this.#send(method, target, {}, content);
    return value as Value;
  }

  async runJob<Result>(path: string, body?: object, { onProgress, signal }: JobWatch = {}): Promise<Result> {
    let job = await this.call<Job<Result>>('POST', path, body);
    for (;;) {
      if (job.state === 'done') return job.result;
      if (job.state === 'failed') throw signal?.aborted ? signal.reason : new Error(job.message);
      if (job.progress) onProgress?.(job.progress);
      await sleep(500);
      job = await this.patiently(() => this.call(signal?.aborted ? 'DELETE' : 'GET', path));
    }
  }
}
