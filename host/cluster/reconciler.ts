import { setTimeout as sleep } from 'node:timers/promises';
import { mapLimited, SharedWork } from '../../domain/async.js';
import { messageOf } from '../../domain/errors.js';
import type { Logger } from '../../domain/process/log.js';
import type { SandboxRecord } from '../../domain/sandbox/sandbox.js';
import { hasEnded } from '../../domain/sandbox/states.js';
import type { StorageClient } from '../../storage/daemon/client.js';
import { type Pin, sandboxOfPin, sandboxPin } from '../../storage/daemon/protocol.js';
import type { Sandboxes } from '../sandboxes/sandboxes.js';

/** What the workflows say. */
export interface ClusterView {
  /** May lag. */
  sandboxesOn(hostId: string, which: 'awake' | 'paused'): Promise<SandboxRecord[]>;
  /** Current. `open` has no record only in the moment before a workflow first runs. */
  describe(sandboxId: string): Promise<{ workflow: 'open' | 'closed' | 'unknown'; record?: SandboxRecord }>;
  reportMissing(sandboxId: string): Promise<void>;
  interruptCaller(record: SandboxRecord): Promise<void>;
}

/** There may be very many paused sandboxes, so reading them gets a twentieth of the time at most. */
const restPerPausedRead = 20;
/** A read that was slow only because Temporal was away earns no long rest. */
const maxRestPerPausedMs = 100;

/** Each sweep is two queries of Temporal's visibility, so a fleet shares one rate of them. */
const sweepEveryMs = { least: 10_000, perHost: 300, most: 300_000 };

/** Removes what no workflow owns here, and tells each workflow whose VM is missing. */
export class Reconciler {
  readonly #sweeps = new SharedWork<void>();
  #hasInterruptedCallers = false;
  #paused = { ids: new Set<string>(), goodUntil: 0 };

  constructor(
    private readonly hostId: string,
    private readonly hostGeneration: () => number,
    private readonly sandboxes: Sandboxes,
    private readonly storage: StorageClient,
    private readonly cluster: ClusterView,
    private readonly log: Logger,
  ) {
    sandboxes.on('lost', (sandboxId) => void cluster.reportMissing(sandboxId).catch(this.#complain.bind(this)));
  }

  #complain(error: unknown): void {
    this.log.warn({ cause: messageOf(error) }, 'cannot compare this host with the workflows');
  }

  /** Sweeps now, and then at a pace that suits the size of the fleet. */
  async keepSweeping(hostCount: () => number): Promise<never> {
    for (;;) {
      await this.sweep();
      const { least, perHost, most } = sweepEveryMs;
      const gapMs = this.#hasInterruptedCallers ? Math.min(most, Math.max(least, perHost * hostCount())) : least;
      await sleep(gapMs, undefined, { ref: false });
    }
  }

  sweep(): Promise<void> {
    return this.#sweeps.run('', () => this.#sweep()).catch(this.#complain.bind(this));
  }

  async #sweep(): Promise<void> {
    const awake = await this.cluster.sandboxesOn(this.hostId, 'awake');
    if (!this.#hasInterruptedCallers) {
      // Their calls died with the last worker, and have heartbeats too slow to show it soon.
      await mapLimited(awake, 8, (record) => this.cluster.interruptCaller(record));
      this.#hasInterruptedCallers = true;
    }
    const claimed = new Map(awake.map(({ spec, status }) => [spec.sandboxId, status]));
    const missing = [...claimed].filter(
      ([sandboxId, { state }]) =>
        state === 'running' && !this.sandboxes.find(sandboxId) && !this.sandboxes.mutex.isBusy(sandboxId),
    );
    await mapLimited(missing, 4, ([sandboxId]) => this.cluster.reportMissing(sandboxId));

    const paused = await this.#pausedIds();
    const { pins } = await this.storage.call('status');
    const here = [
      ...Object.keys(pins)
        .map(sandboxOfPin)
        .filter((id) => id === undefined || !paused.has(id)),
      ...this.sandboxes.all().map(({ sandboxId }) => sandboxId),
    ];
    const doubtful = [...new Set(here)].filter((id): id is string => id !== undefined && !claimed.has(id));
    await mapLimited(doubtful, 4, (sandboxId) => this.#settle(sandboxId, pins[sandboxPin(sandboxId)]));
  }

  async #pausedIds(): Promise<Set<string>> {
    const startedAt = Date.now();
    if (startedAt >= this.#paused.goodUntil) {
      const ids = new Set((await this.cluster.sandboxesOn(this.hostId, 'paused')).map(({ spec }) => spec.sandboxId));
      const restMs = Math.min(restPerPausedRead * (Date.now() - startedAt), maxRestPerPausedMs * ids.size);
      this.#paused = { ids, goodUntil: startedAt + restMs };
    }
    return this.#paused.ids;
  }

  async #settle(sandboxId: string, pin: Pin | undefined): Promise<void> {
    const { workflow, record } = await this.cluster.describe(sandboxId);
    const placement = record?.status.placement;
    const isOver = workflow === 'closed' || (record !== undefined && hasEnded(record.status.state));
    if (isOver || (workflow === 'unknown' && (await this.#willNeverBeBorn(sandboxId, pin)))) {
      this.log.info({ sandboxId }, 'removing a sandbox whose workflow has ended');
      await this.sandboxes.remove(sandboxId);
    } else if (placement && placement.hostId !== this.hostId) {
      await this.sandboxes.remove(sandboxId, placement.epoch - 1);
    }
  }

  /** A fork's VM starts before its workflow does. Anything else with no workflow may be data of another cluster. */
  async #willNeverBeBorn(sandboxId: string, pin: Pin | undefined): Promise<boolean> {
    const { parentId, generation } = pin?.owner ?? {};
    if (parentId === undefined) return false;
    if (generation !== this.hostGeneration()) return true;
    if ((await this.cluster.describe(parentId)).workflow !== 'closed') return false;
    // Asked again, because a parent starts its children before it closes.
    return (await this.cluster.describe(sandboxId)).workflow === 'unknown';
  }
}
