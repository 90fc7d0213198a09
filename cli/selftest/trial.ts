/** The self-test's own sandboxes. */
import { text } from 'node:stream/consumers';
import { ApiError, type Connection } from '../../client/connection.js';
import { mapLimited, within } from '../../domain/async.js';
import { messageOf } from '../../domain/errors.js';
import type { NodeView } from '../../domain/http/views.js';
import { randomId } from '../../domain/keys.js';
import { selfTestKey } from '../../domain/sandbox/self-test.js';
import { Guest } from '../sandbox/guest.js';

/** After this, the cluster kills what a self-test that was itself killed has left. */
const lifeSeconds = 600;
/** The same for one that is paused: the least that may be asked for. */
const pausedRetentionSeconds = 3600;
/** Emulated hosts are slow. */
const answerMs = 180_000;
/** In the metadata, which forks inherit. It finds a sandbox whose id never arrived. */
const runKey = 'coppice.selfTestRun';

type Forked = { sandbox: { sandboxID: string } } | { error: { message: string } };

/** Starts them, and knows which are still to be killed. */
export class Trials {
  readonly #alive = new Set<string>();
  readonly #starting = new Set<Promise<unknown>>();
  readonly #runId = randomId();
  #hasStarted = false;
  #isOver = false;

  constructor(
    readonly api: Connection,
    readonly timeScale: number,
  ) {}

  get timeout(): number {
    return Math.min(86_400, Math.round(lifeSeconds * this.timeScale));
  }

  inTime<Value>(what: string, work: Promise<Value>): Promise<Value> {
    return within(answerMs * this.timeScale, what, work);
  }

  call<Value>(method: string, path: string, body?: object): Promise<Value> {
    return this.inTime(`${method} ${path}`, this.api.call<Value>(method, path, body));
  }

  list<Item>(path: string): Promise<Item[]> {
    return this.inTime(`GET ${path}`, this.api.list<Item>(path));
  }

  async #start(call: () => Promise<string>): Promise<Trial> {
    if (this.#isOver) throw new Error('The self-test was stopped');
    this.#hasStarted = true;
    const starting = call().then((sandboxId) => {
      this.#alive.add(sandboxId);
      return new Trial(this, sandboxId);
    });
    this.#starting.add(starting);
    return starting.finally(() => this.#starting.delete(starting));
  }

  create(hostId: string): Promise<Trial> {
    const { timeout } = this;
    const body = {
      templateID: 'base',
      timeout,
      pausedRetentionSeconds,
      metadata: { [selfTestKey]: hostId, [runKey]: this.#runId },
    };
    return this.#start(async () => (await this.call<{ sandboxID: string }>('POST', '/v2/sandboxes', body)).sandboxID);
  }

  fork({ sandboxId }: Trial): Promise<Trial> {
    return this.#start(async () => {
      const path = `/sandboxes/${sandboxId}/fork`;
      const [child] = await this.call<[Forked]>('POST', path, { timeout: this.timeout });
      if ('error' in child) throw new Error(child.error.message);
      return child.sandbox.sandboxID;
    });
  }

  async kill(sandboxId: string): Promise<void> {
    await this.call('DELETE', `/sandboxes/${sandboxId}`).catch((error: unknown) => {
      if (!(error instanceof ApiError && error.status === 404)) throw error;
    });
    this.#alive.delete(sandboxId);
  }

  /** Starts no more, and fails with the ids of any that could not be killed. */
  async killAll(): Promise<void> {
    this.#isOver = true;
    if (!this.#hasStarted) return;
    await Promise.allSettled(this.#starting);
    const killKnown = () => mapLimited([...this.#alive], 16, (id) => this.kill(id).then(() => '', messageOf));
    await killKnown();
    const query = new URLSearchParams({ metadata: `${runKey}=${this.#runId}` }).toString();
    for (const { sandboxID } of await this.list<{ sandboxID: string }>(`/v2/sandboxes?${query}`)) {
      this.#alive.add(sandboxID);
    }
    const causes = await killKnown();
    if (this.#alive.size === 0) return;
    throw new Error(`${[...this.#alive].join(', ')} will end by their timeout: ${causes.find(Boolean) ?? ''}`);
  }
}

export class Trial {
  constructor(
    private readonly all: Trials,
    readonly sandboxId: string,
  ) {}

  call<Value>(method: string, action: string, body?: object): Promise<Value> {
    return this.all.call(method, `/sandboxes/${this.sandboxId}/${action}`, body);
  }

  async run(script: string, ...args: string[]): Promise<string> {
    const guest = await this.all.inTime('A connect', Guest.open(this.all.api, this.sandboxId));
    return (await this.all.inTime('A command', text(guest.run(script, ...args)))).trim();
  }

  fork(): Promise<Trial> {
    return this.all.fork(this);
  }

  kill(): Promise<void> {
    return this.all.kill(this.sandboxId);
  }

  async resume(): Promise<void> {
    await this.call('POST', 'connect', { timeout: this.all.timeout });
  }

  async moveTo(hostId: string): Promise<void> {
    await this.all.call('POST', `/coppice/v1/hosts/${hostId}/sandboxes`, { sandboxId: this.sandboxId });
  }

  /** Or what was tried would say nothing of that host. */
  async requireOn(hostId: string): Promise<void> {
    const view = await this.all.call<NodeView>('GET', `/coppice/v1/sandboxes/${this.sandboxId}`);
    if (view.recoveryCount > 0) throw new Error(`Sandbox ${this.sandboxId} lost its VM, and went back to a checkpoint`);
    if (view.hostId !== hostId) {
      throw new Error(`Sandbox ${this.sandboxId} is on ${view.hostId ?? 'no host'}, not ${hostId}`);
    }
  }
}
