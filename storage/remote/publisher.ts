import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { Mutex } from 'async-mutex';
import { backoffMs, ignore, mapLimited, SharedWork } from '../../domain/async.js';
import { CoppiceError, hasType } from '../../domain/errors.js';
import { storeBytes } from '../../domain/process/metrics.js';
import type { StorageClient } from '../daemon/client.js';
import type { HostPaths } from '../host-paths.js';
import { compose, type PageMap } from '../page-map.js';
import { decodeSnapshot, encodeOrigin, layersOf } from '../snapshot-file.js';
import type { ObjectStore } from '../stores/object-store.js';
import { countFailure } from './failures.js';
import { encodeManifest, manifestKey, tableKey } from './manifest.js';
import type { Origins } from './origins.js';
import { packKey } from './pack.js';
import { PackerThread } from './packer-thread.js';

const maxPackUploads = 3;
const putAttempts = 8;

/** Makes local snapshots durable: packs first, then tables, and the manifest last. */
export class Publisher {
  readonly #publications = new SharedWork<void>();
  /** One at a time, so that snapshots which share a layer upload it once. */
  readonly #packing = new Mutex();
  readonly #uploads = new Set<Set<string>>();
  #packer: PackerThread | undefined;

  constructor(
    private readonly store: ObjectStore,
    private readonly storage: StorageClient,
    private readonly origins: Origins,
    private readonly paths: HostPaths,
  ) {}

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

  /** One attempt. What it finished is not uploaded again by the next. */
  publish(snapshotId: string): Promise<void> {
    return this.#publications.run(snapshotId, async () => {
      if (!(await this.storage.call('borrow', snapshotId))) {
        throw new CoppiceError('SnapshotNotHere', `Snapshot ${snapshotId} is not on this host`);
      }
      const upload = new Set<string>();
      this.#uploads.add(upload);
      try {
        await this.#publish(snapshotId, (key, data) => {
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

  async #publish(snapshotId: string, put: ObjectStore['put']): Promise<void> {
    await this.storage.call('awaitLocal', snapshotId);
    if ((await this.storage.call('describe', snapshotId))?.level === 'durable') return;
    const snapshot = decodeSnapshot(await readFile(join(this.paths.snapshots, snapshotId)));
    const origins = await this.#packing.runExclusive(() => this.#publishLayers(layersOf(snapshot), put));
    const originOf = (layerId: string): PageMap => {
      const origin = origins.get(layerId);
      if (!origin) throw new Error(`Layer ${layerId} was not published`);
      return origin;
    };
    const manifest = encodeManifest(
      { ...snapshot, memory: compose(snapshot.memory, originOf), disk: compose(snapshot.disk, originOf) },
      (await this.storage.call('describe', snapshotId))?.knownTables ?? {},
    );
    await mapLimited([...manifest.newTables], 8, ([tableId, data]) => put(tableKey(tableId), data));
    await put(manifestKey(snapshotId), manifest.root);
    await this.storage.call('markDurable', snapshotId, manifest.tables);
  }

  async #publishLayers(
    layerIds: readonly string[],
    put: ObjectStore['put'],
  ): Promise<Map<string, PageMap | undefined>> {
    const origins = new Map<string, PageMap | undefined>();
    for (const layerId of layerIds) origins.set(layerId, await this.origins.find(layerId));
    // Disks first: their pages are in file order, which is how both copies are best read back.
    const missing = layerIds.filter((layerId) => !origins.get(layerId)).reverse();
    if (missing.length === 0) return origins;

    const uploads: Promise<void>[] = [];
    if (!this.#packer?.isAlive) this.#packer = new PackerThread();
    const packed = await this.#packer.pack(
      missing.map((layerId) => join(this.paths.layers, layerId)),
      async ({ packId, data }) => {
        const upload = put(packKey(packId), data);
        upload.catch(ignore);
        if (uploads.push(upload) >= maxPackUploads) await uploads.shift();
      },
    );
    await Promise.all(uploads);
    for (const [index, layerId] of missing.entries()) {
      const origin = packed[index];
      if (origin) await this.storage.call('setOrigin', layerId, encodeOrigin(origin).toString('base64'));
      origins.set(layerId, origin);
    }
    return origins;
  }
}
