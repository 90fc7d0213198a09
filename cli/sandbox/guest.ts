import { once } from 'node:events';
import * as http from 'node:http';
import * as https from 'node:https';
import { text } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { type Client, createClient } from '@connectrpc/connect';
import { createConnectTransport } from '@connectrpc/connect-node';
import type { Connection } from '../../client/connection.js';
import { ignore } from '../../domain/async.js';
import { Process } from '../../host/server/envd/gen/process_pb.js';
import { timeOnResume } from './time-left.js';

/** The least that a sandbox is granted when a command of the CLI wakes it, or finds it close to its end. */
const grantedSeconds = 300;

/** The inside of one sandbox. Not through E2B's SDK, which turns output into text and keeps all of it. */
export class Guest {
  readonly process: Client<typeof Process>;

  private constructor(
    private readonly api: Connection,
    private readonly sandboxId: string,
    private readonly headers: Readonly<Record<string, string>>,
    private readonly user = '',
  ) {
    const all = {
      ...headers,
      'keepalive-ping-interval': '30',
      authorization: `Basic ${Buffer.from(`${user}:`).toString('base64')}`,
    };
    const transport = createConnectTransport({
      baseUrl: api.url,
      httpVersion: '1.1',
      interceptors: [
        (next) => (request) => {
          for (const [name, value] of Object.entries(all)) request.header.set(name, value);
          return next(request);
        },
      ],
    });
    this.process = createClient(Process, transport);
  }

  /** Resumes the sandbox if it is paused. */
  static async open(api: Connection, sandboxId: string, user?: string): Promise<Guest> {
    const path = `/v2/sandboxes/${encodeURIComponent(sandboxId)}/connect`;
    const timeout = await timeOnResume(api, sandboxId, grantedSeconds);
    const { envdAccessToken } = await api.call<{ envdAccessToken: string }>('POST', path, { timeout });
    return new Guest(api, sandboxId, { 'e2b-sandbox-id': sandboxId, 'x-access-token': envdAccessToken }, user);
  }

  /** So that a sandbox does not time out under somebody who is using it. */
  keepAlive(): void {
    const renew = () =>
      this.api.call('POST', `/sandboxes/${this.sandboxId}/refreshes`, { duration: grantedSeconds }).catch(ignore);
    setInterval(() => void renew(), 1000 * (grantedSeconds / 3)).unref();
  }

  async #transfer(path: string, content?: AsyncIterable<Buffer>): Promise<http.IncomingMessage> {
    const url = `${this.api.url}/files?${new URLSearchParams({ path, username: this.user }).toString()}`;
    const request = (url.startsWith('https:') ? https : http).request(url, {
      method: content ? 'POST' : 'GET',
      headers: this.headers,
    });
    const answering = (async () => {
      const [response] = (await once(request, 'response')) as [http.IncomingMessage];
      if (response.statusCode === 200) return response;
      throw new Error((JSON.parse(await text(response)) as { message: string }).message);
    })();
    return (await Promise.all([answering, content ? pipeline(content, request) : request.end()]))[0];
  }

  read(path: string): Promise<AsyncIterable<Buffer>> {
    return this.#transfer(path);
  }

  async write(path: string, content: AsyncIterable<Buffer>): Promise<void> {
    (await this.#transfer(path, content)).resume();
  }

  /** `script` gets the arguments as $1 and on. Yields its stdout, and fails with its stderr. */
  async *run(script: string, ...args: string[]): AsyncGenerator<Buffer, void> {
    let complaint = '';
    let hasSucceeded = false;
    const process = { cmd: '/bin/bash', args: ['-c', `PATH=$PATH:/.coppice/bin; cd; ${script}`, 'bash', ...args] };
    for await (const { event } of this.process.start({ process, stdin: false })) {
      if (!event) continue;
      const { case: kind, value } = event.event;
      if (kind === 'end') hasSucceeded = value.exitCode === 0;
      if (kind === 'data' && value.output.case === 'stdout') yield Buffer.from(value.output.value);
      if (kind === 'data' && value.output.case === 'stderr') {
        complaint = (complaint + Buffer.from(value.output.value).toString()).slice(0, 2000);
      }
    }
    if (!hasSucceeded) throw new Error(complaint.trim() || 'The command in the sandbox failed');
  }
}
