import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { LRUCache } from 'lru-cache';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import { ifMissing } from '../files.js';
import { type PageMap, PageMapBuilder } from '../page-map.js';
import { decodeOrigin, isPack, maxPackPages, originSuffix } from '../snapshot-file.js';

function decode(layerId: string, data: Buffer): PageMap {
  try {
    return decodeOrigin(data);
  } catch (error) {
    throw new CoppiceError('Corrupt', `The origin of layer ${layerId} cannot be read. ${messageOf(error)}`);
  }
}

/** Where the store keeps each local layer's pages. An origin never changes once it is written. */
export class Origins {
  readonly #read = new LRUCache<string, PageMap>({
    maxSize: 64 << 20,
    sizeCalculation: ({ extents }) => 256 + extents.byteLength,
  });

  constructor(private readonly layersFolder: string) {}

  async find(layerId: string): Promise<PageMap | undefined> {
    if (isPack(layerId)) {
      const builder = new PageMapBuilder(maxPackPages);
      builder.add(0, maxPackPages, layerId, 0);
      return builder.finish();
    }
    if (!this.#read.has(layerId)) {
      const data = await readFile(join(this.layersFolder, layerId + originSuffix)).catch(ifMissing);
      if (!data) return undefined;
      const origin = decode(layerId, data);
      this.#read.set(layerId, origin);
      return origin;
    }
    return this.#read.get(layerId);
  }
}
