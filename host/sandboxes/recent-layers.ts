import { LRUCache } from 'lru-cache';
import type { SnapshotRef } from '../../domain/fleet/machine.js';

/** Every host's are in the fleet's digest. */
const maxLayers = 32;

/** The layers of the images that this host has lately built or started, and so most likely has in its cache. */
export class RecentLayers {
  readonly #ids = new LRUCache<string, true>({ max: maxLayers });

  note({ layerIds = [] }: SnapshotRef): void {
    for (const id of layerIds) this.#ids.set(id, true);
  }

  get ids(): string[] {
    return [...this.#ids.keys()];
  }
}
