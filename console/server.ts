import type { InfoView, JobView } from '../domain/http/views.js';
import { h } from './dom.js';

const keyName = 'coppice-key';

export class Unauthorized extends Error {}

/** Kept for this tab alone, and only ever sent as a header. */
export const apiKey = {
  get: (): string | null => sessionStorage.getItem(keyName),
  set: (key: string): void => sessionStorage.setItem(keyName, key),
  forget: (): void => sessionStorage.removeItem(keyName),
};

/** A read that has stalled for so long is given up, so that the next can be tried. */
const readTimeoutMs = 60_000;
const jobPollMs = 700;

export class NotFound extends Error {}

export class Forbidden extends Error {}

export async function send(method: string, path: string, body?: object, signal?: AbortSignal) {
  const response = await fetch(path, {
    method,
    headers: { 'x-api-key': apiKey.get() ?? '' },
    body: body && JSON.stringify(body),
    signal: signal ?? (method === 'GET' ? AbortSignal.timeout(readTimeoutMs) : undefined),
    keepalive: method === 'DELETE',
  }).catch((cause: unknown) => {
    throw new Error('The server does not answer', { cause });
  });
  const value: unknown = await response.json().catch(() => undefined);
  if (response.ok) return { value, headers: response.headers };
  const message = (value as { message?: string } | undefined)?.message ?? `The server answered ${response.status}`;
  throw new ({ 401: Unauthorized, 403: Forbidden, 404: NotFound }[response.status] ?? Error)(message);
}

export const call = async <Value>(method: string, path: string, body?: object): Promise<Value> =>
  (await send(method, path, body)).value as Value;
export const get = <Value>(path: string): Promise<Value> => call('GET', `/coppice/v1${path}`);
export const post = async <Value>(path: string, body: object = {}, signal?: AbortSignal): Promise<Value> =>
  (await send('POST', `/coppice/v1${path}`, body, signal)).value as Value;

/** The first pages of a list. */
export async function list<Item>(path: string, maxItems: number): Promise<Item[]> {
  const items: Item[] = [];
  let token: string | null = '';
  while (token !== null && items.length < maxItems) {
    const page = await send('GET', `/coppice/v1${path}${path.includes('?') ? '&' : '?'}nextToken=${token}`);
    items.push(...(page.value as Item[]));
    token = page.headers.get('x-next-token');
  }
  return items;
}

export type Job<Result> = Omit<JobView, 'result'> & { readonly result?: Result };

/** Gives nothing if none has been started. */
export const findJob = <Result>(path: string): Promise<Job<Result> | undefined> =>
  get<Job<Result>>(path).catch((error: unknown) => {
    if (!(error instanceof NotFound)) throw error;
    return undefined;
  });

/** The job goes on if nobody waits any longer. */
export async function runJob<Result>(
  path: string,
  body: object,
  onNews: (job: Job<Result>) => void,
  unwanted: AbortSignal,
) {
  let job = await post<Job<Result>>(path, body);
  while (job.state === 'running' && !unwanted.aborted) {
    onNews(job);
    await new Promise((resolve) => setTimeout(resolve, jobPollMs));
    job = await get<Job<Result>>(path);
  }
  if (job.state === 'failed') throw new Error(job.message);
  return job.result;
}

let info: InfoView | undefined;

export async function loadInfo(): Promise<void> {
  info ??= await get<InfoView>('/info');
}

export function workflowLink(workflowId: string): HTMLElement | string {
  if (!info?.temporalUiUrl) return workflowId;
  const href = `${info.temporalUiUrl.replace(/\/$/, '')}/namespaces/${encodeURIComponent(info.temporalNamespace)}/workflows/${workflowId}`;
  return h('a', { href, target: '_blank', rel: 'noreferrer' }, 'Open in Temporal');
}
