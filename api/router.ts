import { LRUCache } from 'lru-cache';
import { ignore, SharedWork } from '../domain/async.js';
import { stateOfHost } from '../domain/fleet/states.js';
import type { SandboxRecord, SandboxSpec } from '../domain/sandbox/sandbox.js';
import type { Fleet } from '../storage/catalog/fleet.js';
import type { HintSender } from './hints.js';
import type { HostClient } from './host-client.js';
import type { RecentRecords } from './lists/recent-records.js';
import type { Signers } from './signers.js';
import type { SandboxWorkflows } from './temporal/sandbox-workflows.js';

const describeWaitMs = 1000;
/** Of a replica, to all hosts together. Temporal is slow just when a flood of them would do most harm. */
const broadcastQuestionsPerSecond = 1000;
const minWakeMs = 300_000;

export interface Route {
  readonly hostId: string;
  readonly epoch: number;
}

/** A paused sandbox that traffic wakes. */
export interface Sleeper {
  readonly sleeper: SandboxSpec;
}

/** `wait` means that the sandbox is between hosts, or that nobody who knows can be reached. */
export type Lookup = Route | Sleeper | 'gone' | 'wait';

function lookupOf({ spec, status: { state, placement, pause } }: SandboxRecord): Lookup {
  if (state === 'running' && placement) return placement;
  if (state === 'paused' && spec.autoResume && !pause?.diskOnly) return { sleeper: spec };
  return state === 'starting' || state === 'moving' || state === 'recovering' ? 'wait' : 'gone';
}

/** Knows which host runs each sandbox. It asks Temporal only on a miss or after a host's refusal. */
export class Router {
  readonly #routes = new LRUCache<string, Route>({ max: 16_384 });
  readonly #wakes = new SharedWork<unknown>();
  readonly #lookups = new SharedWork<Lookup>();
  #nextBroadcastAt = 0;

  constructor(
    private readonly workflows: SandboxWorkflows,
    private readonly recent: RecentRecords,
    private readonly hosts: HostClient,
    private readonly fleet: Fleet,
    private readonly signers: Signers,
    private readonly hints: HintSender,
  ) {
    workflows.on('record', (record) => {
      const lookup = lookupOf(recent.find(record.spec.sandboxId) ?? record);
      this.#routes.set(record.spec.sandboxId, typeof lookup !== 'string' && 'epoch' in lookup ? lookup : undefined);
    });
  }

  find(sandboxId: string, afterRefusal: boolean): Lookup | Promise<Lookup> {
    const cached = afterRefusal ? undefined : this.#routes.get(sandboxId);
    return cached ?? this.#lookups.run(sandboxId, () => this.#ask(sandboxId));
  }

  async #ask(sandboxId: string): Promise<Lookup> {
    const described = await this.workflows.describe(sandboxId, describeWaitMs).catch(ignore);
    if (described) return described.record ? lookupOf(described.record) : 'gone';
    // Temporal is down, but the hosts know what they run.
    const lastHostId = this.#routes.peek(sandboxId)?.hostId ?? this.recent.find(sandboxId)?.status.placement?.hostId;
    const route = (await this.#askHosts(sandboxId, [lastHostId ?? []].flat())) ?? (await this.#broadcast(sandboxId));
    if (route) this.#routes.set(sandboxId, route);
    return route ?? 'wait';
  }

  async #askHosts(sandboxId: string, hostIds: readonly string[]): Promise<Route | undefined> {
    const answers = await Promise.all(
      hostIds.map((hostId) => this.hosts.query<Route>(hostId, `/placement/${sandboxId}`).catch(ignore)),
    );
    return answers.filter((answer) => answer !== undefined).sort((a, b) => b.epoch - a.epoch)[0];
  }

  async #broadcast(sandboxId: string): Promise<Route | undefined> {
    const hosts = (await this.fleet.recent().catch(() => [])).filter(
      (host) => stateOfHost(host, Date.now()) !== 'lost',
    );
    const now = performance.now();
    // It may be a second ahead of its rate.
    if (this.#nextBroadcastAt > now + 1000) return undefined;
    this.#nextBroadcastAt = Math.max(now, this.#nextBroadcastAt) + (1000 * hosts.length) / broadcastQuestionsPerSecond;
    return this.#askHosts(
      sandboxId,
      hosts.map(({ hostId }) => hostId),
    );
  }

  async wake({ sandboxId, timeoutMs = 0 }: SandboxSpec): Promise<void> {
    await this.#wakes.run(sandboxId, () => {
      const hinted = this.hints.beforeResume(sandboxId);
      return this.workflows.update(sandboxId, 'connect', { timeoutMs: Math.max(timeoutMs, minWakeMs), hinted });
    });
  }

  findSigner(query: URLSearchParams, method: string | undefined): Promise<string | undefined> {
    return this.signers.find(query, method);
  }
}
