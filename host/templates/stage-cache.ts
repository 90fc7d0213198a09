import { setTimeout as sleep } from 'node:timers/promises';
import { ignore, KeyedMutex } from '../../domain/async.js';
import { withinTeam } from '../../domain/teams/names.js';
import { buildLimits, type Stage, type StageCall, stageSchema } from '../../domain/templates/build.js';
import type { Keys } from '../../domain/keys.js';
import type { SnapshotRef } from '../../domain/fleet/machine.js';
import type { Catalog } from '../../storage/catalog/catalog.js';
import type { StorageClient } from '../../storage/daemon/client.js';
import { namedPin } from '../../storage/daemon/protocol.js';
import { readRoot } from '../../storage/remote/manifest.js';
import type { Uploader } from '../snapshots/uploader.js';
import type { Job } from './build-vms.js';

/** Raise it when a step comes to mean something else, so that older results are not reused. */
const cacheFormat = 3;
const lookEveryMs = 200;
const claimMs = 30_000;
const lookForClaimMs = 1000;

export type StageJob = Job & StageCall;

export interface CacheParts {
  readonly hostId: string;
  readonly catalog: Catalog;
  readonly storage: StorageClient;
  readonly uploader: Uploader;
  readonly keys: Keys;
}

/** Makes each stage of a build once, and finds it again by all that went into it. */
export class StageCache {
  /** Builds that need the same stage wait for the first of them, and then find it cached. */
  readonly #mutex = new KeyedMutex();

  constructor(private readonly parts: CacheParts) {}

  /** One that another host has not uploaded yet is of no use here. */
  async canRestore({ snapshotId }: SnapshotRef): Promise<boolean> {
    const { storage, catalog } = this.parts;
    return Boolean((await storage.call('describe', snapshotId)) ?? (await readRoot(catalog.store, snapshotId)));
  }

  #keyOf(job: StageJob, inputs: readonly unknown[]): string {
    const step = JSON.stringify([cacheFormat, job.step === 'finalize', ...inputs]);
    return this.parts.keys.digest(`step ${withinTeam(job.team, step)}`);
  }

  /** For a stage that a build can do without: gives nothing if another build is long in making it. */
  async getSoon(...call: Parameters<StageCache['get']>): Promise<Stage | undefined> {
    const [job, , inputs] = call;
    const key = this.#keyOf(job, inputs);
    const deadline = Date.now() + buildLimits.sharingWaitMs;
    while (this.#mutex.isBusy(key)) {
      if (Date.now() > deadline) return undefined;
      await sleep(lookEveryMs, undefined, { signal: job.signal });
    }
    return this.get(...call);
  }

  async #find(job: StageJob, key: string): Promise<Stage | undefined> {
    const found = await this.parts.catalog.stepCache.find(key);
    // What this very build made before a crash is as fresh as `force` asks.
    const isFresh = found?.buildId === job.buildId || !job.force;
    return found && isFresh && (await this.canRestore(found.stage.snapshot)) ? found.stage : undefined;
  }

  find(job: StageJob, inputs: readonly unknown[]): Promise<Stage | undefined> {
    return this.#find(job, this.#keyOf(job, inputs));
  }

  /**
   * For a large stage that many hosts may need at once. They wait for the first to upload it, so the store has it once.
   * A claim that lapses, or is waited out, only costs a second copy.
   */
  async getOnceInFleet(...call: Parameters<StageCache['get']>): Promise<Stage> {
    const [job, title, inputs] = call;
    const { catalog, uploader, hostId } = this.parts;
    const { claims } = catalog.stepCache;
    const key = this.#keyOf(job, inputs);
    const claim = async (): Promise<boolean> => {
      const isFree = (held?: { owner: string; until: number }) =>
        !held || held.owner === hostId || held.until < Date.now();
      const own = { owner: hostId, until: Date.now() + claimMs };
      return (await claims.update(key, (held) => (isFree(held) ? own : held), { replaceDamaged: true })) === own;
    };
    const deadline = Date.now() + buildLimits.layerWaitMs;
    for (let looks = 0; ; looks++) {
      if (job.force || Date.now() > deadline || (await this.#find(job, key))) return this.get(...call);
      if (await claim()) break;
      if (looks === 0) job.log.say(`Waiting for another host: ${title}`);
      await sleep(lookForClaimMs, undefined, { signal: job.signal });
    }
    const renewal = setInterval(() => void claim().catch(ignore), claimMs / 3);
    const making = this.get(...call);
    void making
      .then(({ snapshot: { snapshotId } }) => uploader.await({ snapshotId, level: 'durable' }, buildLimits.layerWaitMs))
      .finally(() => {
        clearInterval(renewal);
        return claims.delete(key);
      })
      .catch(ignore);
    return making;
  }

  get(job: StageJob, title: string, inputs: readonly unknown[], make: () => Promise<Stage>): Promise<Stage> {
    const { catalog, storage, uploader } = this.parts;
    const key = this.#keyOf(job, inputs);
    return this.#mutex.run(key, async () => {
      const found = await this.#find(job, key);
      if (found) {
        job.log.say(`CACHED ${title}`);
        return found;
      }
      job.log.say(title);
      // Its fields get the order of one that is read back, since they go into the keys of later stages.
      const stage = stageSchema.parse(await make());
      const { snapshotId } = stage.snapshot;
      try {
        await catalog.stepCache.put(key, stage, job.buildId);
        if (await storage.call('describe', snapshotId)) await storage.call('awaitLocal', snapshotId);
      } finally {
        // Only now: the pin goes after the upload, and by then the cache must be what keeps the snapshot.
        uploader.pinned(namedPin(snapshotId));
      }
      return stage;
    });
  }
}
