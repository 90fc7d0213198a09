import { randomBytes } from 'node:crypto';
import { CoppiceError } from '../../domain/errors.js';
import { sha256 } from '../../domain/keys.js';
import type { ObjectStore } from '../stores/object-store.js';

const hashLength = 32;

export const folderOfVolume = (volumeId: string): string => `volumes/objects/${volumeId}/`;

export const isWhole = (id: string, data: Uint8Array): boolean => sha256(data).startsWith(id.slice(0, hashLength));

/** Something that keeps objects nearer than the store. */
export interface ObjectCache {
  get(id: string, fetch: () => Promise<Buffer>): Promise<Buffer>;
  note(id: string, data: Buffer): void;
}

/** Is told the size of each object that goes to or comes from the store. */
export type Meter = (bytes: number) => void;

/** One volume's blocks and tree nodes, which never change. */
export class VolumeObjects {
  constructor(
    private readonly store: ObjectStore,
    private readonly volumeId: string,
    private readonly cache?: ObjectCache,
    private readonly meter?: Meter,
  ) {}

  /** An id is the content's hash and a random part. So garbage never comes into use again, and is safe to delete. */
  async put(data: Buffer): Promise<string> {
    const id = sha256(data).slice(0, hashLength) + randomBytes(8).toString('hex');
    await this.store.put(folderOfVolume(this.volumeId) + id, data);
    this.meter?.(data.length);
    this.cache?.note(id, data);
    return id;
  }

  get(id: string): Promise<Buffer> {
    return this.cache ? this.cache.get(id, () => this.#fetch(id)) : this.#fetch(id);
  }

  async #fetch(id: string): Promise<Buffer> {
    const key = folderOfVolume(this.volumeId) + id;
    const stored = await this.store.get(key);
    this.meter?.(stored?.data.length ?? 0);
    if (stored && isWhole(id, stored.data)) return stored.data;
    throw new CoppiceError('Corrupt', `The object ${key} is ${stored ? 'damaged' : 'missing'}`);
  }
}
