import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { backoffMs, mapLimited, SharedWork } from '../../domain/async.js';
import { CoppiceError, hasType } from '../../domain/errors.js';
import { storeBytes } from '../../domain/process/metrics.js';
import type { StorageClient } from '../daemon/client.js';
import type { HostPaths } from '../host-paths.js';
import { compose, type PageMap } from '../page-map.js';
import { decodeSnapshot, type Snapshot } from '../snapshot-file.js';
import type { ObjectStore } from '../stores/object-store.js';
import { locateWorkingSet } from '../working-set.js';
import { countFailure } from './failures.js';
import { LayerUploads, type Purpose } from './layer-uploads.js';
import { encodeManifest, manifestKey, tableKey } from './manifest.js';
import type { Origins } from './origins.js';
import { packKey } from './pack.js';
import { PackReader } from './pack-reader.js';
import { planStartRanges } from './start-ranges.js';

const putAttempts = 8;

/** Makes local snapshots durable: packs first, then tables, and the manifest last. */
export class Publisher {
  readonly #publications = new SharedWork<void>();
  readonly #uploads = new Set<Set<string>>();
  readonly #packs: PackReader;
  readonly #layers: LayerUploads;

  constructor(
    private readonly store: ObjectStore,
    private readonly storage: StorageClient,
    private readonly origins: Origins,
    private readonly paths: HostPaths,
  ) {
    this.#packs = new PackReader(store);
    this.#layers = new LayerUploads(storage, origins, this.#packs, paths.layers);
  }

  /** What the collector must leave alone for this host: whole snapshots, and single objects. */
  async roots(): Promise<{ snapshotIds: string[]; keys: string[] }> {
    // Uploads first: one that ends meanwhile is then covered by what the daemon says.
    const keys = new Set([...this.#uploads].flatMap((upload) => [...upload]));
    const { snapshotIds, tables, layerIds } = await this.storage.call('reliance');
    for (const tableId of tables) keys.add(tableKey(tableId));
    for (const layerId of layerIds) {
      // No upload can use an origin that is damaged, and each that tries says so. The host must go on reporting.
      const origin = await this.origins.find(layerId).catch((error: unknown) => {
        if (!hasType(error, 'Corrupt')) throw error;
        return undefined;
      });
      for (const packId of origin?.sources ?? []) keys.add(packKey(packId));
    }
    return { snapshotIds: [...snapshotIds], keys: [...keys] };
  }

  /** Whether its upload would neither be large nor wait for a large one. The caller must have it pinned. */
  async isSmall(snapshotId: string): Promise<boolean> {
    await this.storage.call('awaitLocal', snapshotId);
    return this.#layers.isSmall(await this.#read(snapshotId));
  }

  async #read(snapshotId: string): Promise<Snapshot> {
    return decodeSnapshot(await readFile(join(this.paths.snapshots, snapshotId)));
  }

  /** One attempt. What it finished is not uploaded again by the next. */
  publish(snapshotId: string, purpose: Purpose = 'template'): Promise<void> {
    return this.#publications.run(snapshotId, async () => {
      if (!(await this.storage.call('borrow', snapshotId))) {
        throw new CoppiceError('SnapshotNotHere', `Snapshot ${snapshotId} is not on this host`);
      }
      const upload = new Set<string>();
      this.#uploads.add(upload);
      try {
        await this.#publish(snapshotId, purpose, (key, data) => {
          upload.add(key);
          return this.#put(key, data);
        });
      } finally {
        this.#uploads.delete(upload);
        await this.storage.call('release', snapshotId);
      }
    });
  }

  /** A layer of gigabytes would never get through a flaky store if one failed call started it over. */
  async #put(key: string, data: Uint8Array): Promise<void> {
    for (let attempt = 1; ; attempt++) {
      try {
        await this.store.put(key, data);
        return storeBytes.inc({ direction: 'up' }, data.length);
      } catch (error) {
        if (attempt === putAttempts || !hasType(error, 'Unavailable')) throw error;
        countFailure('up', error);
        await sleep(backoffMs(attempt, 25, 1000));
      }
    }
  }

  async #publish(snapshotId: string, purpose: Purpose, put: ObjectStore['put']): Promise<void> {
    await this.storage.call('awaitLocal', snapshotId);
    if ((await this.storage.call('describe', snapshotId))?.level === 'durable') return;
    const snapshot = await this.#read(snapshotId);
    const origins = await this.#layers.upload(snapshot, purpose, put);
    const originOf = (layerId: string): PageMap => {
      const origin = origins.get(layerId);
      if (!origin) throw new Error(`Layer ${layerId} was not published`);
      return origin;
    };
    const inPacks = { ...snapshot, memory: compose(snapshot.memory, originOf), disk: compose(snapshot.disk, originOf) };
    const ranges = await planStartRanges(locateWorkingSet(inPacks), this.#packs);
    const knownTables = (await this.storage.call('describe', snapshotId))?.knownTables ?? {};
    const manifest = encodeManifest(inPacks, knownTables, ranges);
    await mapLimited([...manifest.newTables], 8, ([tableId, data]) => put(tableKey(tableId), data));
    await put(manifestKey(snapshotId), manifest.root);
    await this.storage.call('markDurable', snapshotId, manifest.tables);
  }
}
