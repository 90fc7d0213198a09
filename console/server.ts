import type { InfoView } from '../domain/http/views.js';
import { h } from './dom.js';

const keyName = 'coppice-key';

export class Unauthorized extends Error {}

/** Kept for this tab alone, and only ever sent as a header. */
export const apiKey = {
  get: (): string | null => sessionStorage.getItem(keyName),
  set: (key: string): void => sessionStorage.setItem(keyName, key),
  forget: (): void => sessionStorage.removeItem(keyName),
};

async function send(method: string, path: string, body?: object) {
  const response = await fetch(path, {
    method,
    headers: { 'x-api-key': apiKey.get() ?? '' },
    body: body && JSON.stringify(body),
  });
  const value: unknown = await response.json().catch(() => undefined);
  if (response.ok) return { value, nextToken: response.headers.get('x-next-token') };
  const message = (value as { message?: string } | undefined)?.message ?? `The server answered ${response.status}`;
  throw response.status === 401 ? new Unauthorized(message) : new Error(message);
}

export const call = async <Value>(method: string, path: string, body?: object): Promise<Value> =>
  (await send(method, path, body)).value as Value;
export const get = <Value>(path: string): Promise<Value> => call('GET', `/coppice/v1${path}`);

/** The first pages of a list. */
export async function list<Item>(path: string, maxItems: number): Promise<Item[]> {
  const items: Item[] = [];
  let token: string | null = '';
  while (token !== null && items.length < maxItems) {
    const page = await send('GET', `/coppice/v1${path}?nextToken=${token}`);
    items.push(...(page.value as Item[]));
    token = page.nextToken;
  }
  return items;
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
