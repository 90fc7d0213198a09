import { CoppiceError } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import type { ObjectStore } from '../stores/object-store.js';

export const scratchPrefix = 'rl/scratch/';

export function scratchKey(id: string): string {
  if (!/^\d+-[0-9a-f]+$/.test(id)) {
    throw new CoppiceError('BadRequest', `'${id.slice(0, 40)}' names nothing in the store`);
  }
  return scratchPrefix + id;
}

/** What is too large for a history, on its way from one activity to the next, which deletes it. */
export class Scratch {
  constructor(private readonly store: ObjectStore) {}

  /** An id begins with the time from which it expires. */
  async put(data: Buffer, id = `${Date.now()}-${randomId()}`): Promise<string> {
    await this.store.put(scratchKey(id), data);
    return id;
  }

  async has(id: string): Promise<boolean> {
    return (await this.store.getRange(scratchKey(id), 0, 1)) !== undefined;
  }

  async read(id: string): Promise<Buffer> {
    const stored = await this.store.get(scratchKey(id));
    if (!stored) throw new CoppiceError('Corrupt', `${scratchKey(id)} is not in the store`);
    return stored.data;
  }

  delete(id: string): Promise<void> {
    return this.store.delete(scratchKey(id));
  }
}
