/** The calls of E2B's process service that a terminal needs, in the Connect protocol's JSON. */
import type { EpisodeFork } from '../domain/rl/inspection.js';

export interface ProcessEvent {
  readonly start?: { readonly pid: number };
  readonly data?: { readonly pty?: string };
  readonly end?: object;
}

/** A flag, and the length as four bytes. */
const prefixBytes = 5;

export const toBase64 = (bytes: Uint8Array): string =>
  btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(''));
export const fromBase64 = (text: string): Uint8Array =>
  Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

export class Envd {
  constructor(
    private readonly fork: EpisodeFork,
    private readonly signal: AbortSignal,
  ) {}

  async #post(method: string, type: string, body: BodyInit): Promise<Response> {
    const { sandboxId, envdAccessToken, user } = this.fork;
    const headers = {
      'content-type': type,
      'e2b-sandbox-id': sandboxId,
      'x-access-token': envdAccessToken,
      'keepalive-ping-interval': '30',
      authorization: `Basic ${toBase64(new TextEncoder().encode(`${user}:`))}`,
    };
    const response = await fetch(`/process.Process/${method}`, { method: 'POST', headers, body, signal: this.signal });
    if (!response.ok) throw new Error(`The fork answered ${response.status}`);
    return response;
  }

  async send(method: 'SendInput' | 'Update', request: object): Promise<void> {
    await (await this.#post(method, 'application/json', JSON.stringify(request))).text();
  }

  async *start(request: object): AsyncGenerator<ProcessEvent, void> {
    const message = new TextEncoder().encode(JSON.stringify(request));
    const prefix = new DataView(new ArrayBuffer(prefixBytes));
    prefix.setUint32(1, message.length);
    const reader = (
      await this.#post('Start', 'application/connect+json', new Blob([prefix, message]))
    ).body?.getReader();
    let unread = new Uint8Array();
    for (let read = await reader?.read(); read?.value; read = await reader?.read()) {
      unread = new Uint8Array(await new Blob([unread, read.value]).arrayBuffer());
      while (unread.length >= prefixBytes) {
        const end = prefixBytes + new DataView(unread.buffer, unread.byteOffset).getUint32(1);
        if (unread.length < end) break;
        const text = new TextDecoder().decode(unread.subarray(prefixBytes, end));
        const { event, error } = JSON.parse(text) as { event?: ProcessEvent; error?: { message: string } };
        unread = unread.subarray(end);
        if (error) throw new Error(error.message);
        if (event) yield event;
      }
    }
  }
}
