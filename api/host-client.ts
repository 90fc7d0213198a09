import { once } from 'node:events';
import type { ClientRequest, IncomingMessage, RequestOptions } from 'node:http';
import { Agent, request } from 'node:https';
import { json } from 'node:stream/consumers';
import { LRUCache } from 'lru-cache';
import { ignore } from '../domain/async.js';
import { CoppiceError, messageOf, type Problem } from '../domain/errors.js';
import { apiSide } from '../domain/http/host-link.js';
import type { Keys } from '../domain/keys.js';
import type { Fleet } from '../storage/catalog/fleet.js';

const queryWaitMs = 2000;
const addressMaxAgeMs = 60_000;

/** HTTP from the API to the hosts. */
export class HostClient {
  readonly #agents = new LRUCache<string, Agent>({ max: 4096 });

  constructor(
    private readonly fleet: Fleet,
    private readonly keys: Keys,
    private readonly timeScale: number,
  ) {}

  async urlOf(hostId: string, fresh = false): Promise<string> {
    const known = (await this.fleet.recent(fresh ? undefined : addressMaxAgeMs)).find((host) => host.hostId === hostId);
    const host = known ?? (await this.fleet.reports.getIfReadable(hostId));
    if (!host) throw new CoppiceError('Unavailable', `Host ${hostId} is not in the fleet`);
    return host.url;
  }

  send(hostId: string, url: string, options: RequestOptions): ClientRequest {
    const pool = { keepAlive: true, maxFreeSockets: 64, timeout: 300_000, maxCachedSessions: 0, servername: '' };
    const agent = this.#agents.get(hostId) ?? new Agent({ ...pool, ...apiSide(this.keys, hostId) });
    this.#agents.set(hostId, agent);
    const { hostname, port } = new URL(url);
    const outgoing = request({ ...options, host: hostname.replace(/^\[|]$/g, ''), port, agent });
    outgoing.setNoDelay(true);
    return outgoing.on('error', ignore);
  }

  /** Waits for no answer, and reads none. */
  async tell(hostId: string, path: string, message: object): Promise<void> {
    const signal = AbortSignal.timeout(Math.round(queryWaitMs * this.timeScale));
    this.send(hostId, await this.urlOf(hostId), { method: 'POST', path, signal })
      .on('response', (response) => response.on('error', ignore).resume())
      .end(JSON.stringify(message));
  }

  async query<Value>(hostId: string, path: string, waitMs = queryWaitMs): Promise<Value | undefined> {
    let response: IncomingMessage;
    let body: unknown;
    try {
      const signal = AbortSignal.timeout(Math.round(waitMs * this.timeScale));
      [response] = (await once(
        this.send(hostId, await this.urlOf(hostId, true), { path, signal }).end(),
        'response',
      )) as [IncomingMessage];
      body = await json(response);
    } catch (error) {
      throw new CoppiceError(
        'Unavailable',
        `Host ${hostId} does not answer, or has another COPPICE_SECRET: ${messageOf(error)}`,
      );
    }
    if (response.statusCode === 200) return (body ?? undefined) as Value | undefined;
    const { type = 'Unavailable', message = '' } = body as Partial<Problem>;
    throw new CoppiceError(type, message);
  }
}
