import { stat } from 'node:fs/promises';
import { join } from 'node:path';
import { Mutex } from 'async-mutex';
import { ignore, mapLimited } from '../../domain/async.js';
import type { StorageClient } from '../daemon/client.js';
import type { PageMap } from '../page-map.js';
import { encodeOrigin, layersOf, type Snapshot } from '../snapshot-file.js';
import type { ObjectStore } from '../stores/object-store.js';
import { locateWorkingSet } from '../working-set.js';
import type { Origins } from './origins.js';
import { packKey } from './pack.js';
import type { PackReader } from './pack-reader.js';
import { PackerThread } from './packer-thread.js';

const maxPackUploads = 3;
const maxSmallBytes = 64 << 20;

export type Purpose = 'checkpoint' | 'template';

interface Lane {
  readonly turn: Mutex;
  packer?: PackerThread;
}

/**
 * Puts layers into packs in the store, each of them once. Small uploads, large checkpoints and large templates have a lane
 * each, so an upload waits only for others of its kind, and for one that is packing a layer which it needs too.
 */
export class LayerUploads {
  readonly #lanes: Record<Purpose | 'small', Lane> = {
    small: { turn: new Mutex() },
    checkpoint: { turn: new Mutex() },
    template: { turn: new Mutex() },
  };
  /** By layer. None of them rejects. */
  readonly #packing = new Map<string, Promise<void>>();
  /** Rises whenever a layer may have got an origin. */
  #finished = 0;

  constructor(
    private readonly storage: StorageClient,
    private readonly origins: Origins,
    private readonly packs: PackReader,
    private readonly layersFolder: string,
  ) {}

  /** Returns the origin of each of the snapshot's layers. */
  async upload(snapshot: Snapshot, purpose: Purpose, put: ObjectStore['put']): Promise<Map<string, PageMap>> {
    const found = new Map<string, PageMap>();
    const findMissing = async (): Promise<string[]> => {
      for (let seen = -1; seen !== this.#finished;) {
        seen = this.#finished;
        for (const layerId of layersOf(snapshot)) {
          const origin = found.get(layerId) ?? (await this.origins.find(layerId));
          if (origin) found.set(layerId, origin);
        }
      }
      // Disks first: their pages are in file order, which is how both copies are best read back.
      return layersOf(snapshot)
        .filter((layerId) => !found.has(layerId))
        .reverse();
    };
    const packingOf = (layerIds: string[]) => layerIds.map((layerId) => this.#packing.get(layerId)).find(Boolean);

    for (let missing = await findMissing(); missing.length > 0; missing = await findMissing()) {
      // Outside any lane, which others can use meanwhile.
      const other = packingOf(missing);
      if (other) {
        await other;
        continue;
      }
      const lane = this.#lanes[(await this.#areSmall(missing)) ? 'small' : purpose];
      await lane.turn.runExclusive(async () => {
        const layerIds = await findMissing();
        if (layerIds.length === 0 || packingOf(layerIds)) return;
        const packing = this.#pack(lane, snapshot, layerIds, put, found).finally(() => {
          this.#finished++;
          for (const layerId of layerIds) this.#packing.delete(layerId);
        });
        const over = packing.catch(ignore);
        for (const layerId of layerIds) this.#packing.set(layerId, over);
        await packing;
      });
    }
    return found;
  }

  /** Whether what it still lacks would go through the lane of small uploads. */
  async isSmall(snapshot: Snapshot): Promise<boolean> {
    const layerIds = layersOf(snapshot);
    const origins = await mapLimited(layerIds, 8, (layerId) => this.origins.find(layerId));
    return this.#areSmall(layerIds.filter((_, at) => !origins[at]));
  }

  async #areSmall(layerIds: readonly string[]): Promise<boolean> {
    const files = await mapLimited(layerIds, 8, (layerId) => stat(join(this.layersFolder, layerId)));
    return files.reduce((sum, { blocks }) => sum + 512 * blocks, 0) <= maxSmallBytes;
  }

  async #pack(
    lane: Lane,
    snapshot: Snapshot,
    layerIds: readonly string[],
    put: ObjectStore['put'],
    found: Map<string, PageMap>,
  ): Promise<void> {
    const located = locateWorkingSet(snapshot);
    const files = layerIds.map((layerId) => ({
      path: join(this.layersFolder, layerId),
      workingSet: located.get(layerId),
    }));
    const uploads: Promise<void>[] = [];
    if (!lane.packer?.isAlive) lane.packer = new PackerThread();
    const origins = await lane.packer.pack(files, async ({ packId, data }) => {
      const upload = put(packKey(packId), data);
      upload.catch(ignore);
      this.packs.remember(packId, data);
      if (uploads.push(upload) >= maxPackUploads) await uploads.shift();
    });
    await Promise.all(uploads);
    await mapLimited([...layerIds.entries()], 8, async ([index, layerId]) => {
      const origin = origins[index];
      if (!origin) throw new Error(`Layer ${layerId} was not packed`);
      await this.storage.call('setOrigin', layerId, encodeOrigin(origin));
      found.set(layerId, origin);
    });
  }
}
