import { LRUCache } from 'lru-cache';
import { ignore, SharedWork } from '../domain/async.js';
import { stateOfHost } from '../domain/fleet/states.js';
import type { Keys } from '../domain/keys.js';
import type { SandboxRecord, SandboxSpec } from '../domain/sandbox/sandbox.js';
import type { Fleet } from '../storage/catalog/fleet.js';
import type { HintSender } from './hints.js';
import type { HostClient } from './host-client.js';
import type { SandboxIndex } from './sandbox-index.js';
import { Signers } from './signers.js';
import type { SandboxWorkflows } from './temporal/sandbox-workflows.js';

const describeWaitMs = 1000;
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
  readonly #routes = new LRUCache<string, Route>({ max: 100_000 });
  readonly #wakes = new SharedWork<unknown>();
  readonly #lookups = new SharedWork<Lookup>();
  readonly #signers: Signers;

  constructor(
    private readonly workflows: SandboxWorkflows,
    index: SandboxIndex,
    private readonly hosts: HostClient,
    private readonly fleet: Fleet,
    keys: Keys,
    private readonly hints: HintSender,
  ) {
    this.#signers = new Signers(index, keys);
    workflows.on('record', (record) => {
      const lookup = lookupOf(index.find(record.spec.sandboxId) ?? record);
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
    const hosts = (await this.fleet.recent().catch(() => [])).filter(
      (host) => stateOfHost(host, Date.now()) !== 'lost',
    );
    const answers = await Promise.all(
      hosts.map(({ hostId }) => this.hosts.query<Route>(hostId, `/placement/${sandboxId}`).catch(ignore)),
    );
    const [route] = answers.filter((answer) => answer !== undefined).sort((a, b) => b.epoch - a.epoch);
    if (route) this.#routes.set(sandboxId, route);
    return route ?? 'wait';
  }

  async wake({ sandboxId, timeoutMs = 0 }: SandboxSpec): Promise<void> {
    await this.#wakes.run(sandboxId, () => {
      const hinted = this.hints.beforeResume(sandboxId);
      return this.workflows.update(sandboxId, 'connect', { timeoutMs: Math.max(timeoutMs, minWakeMs), hinted });
    });
  }

  findSigner(query: URLSearchParams, method: string | undefined): Promise<string | undefined> {
    return this.#signers.find(query, method);
  }
}
