import { dayMs } from '../../domain/templates/limits.js';
import { CoppiceError } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import type { Listed, ObjectStore } from '../stores/object-store.js';

const prefix = 'rl/scratch/';
const keepMs = 7 * dayMs;

export function scratchKey(id: string): string {
  if (!/^\d+-[0-9a-f]+$/.test(id)) {
    throw new CoppiceError('BadRequest', `'${id.slice(0, 40)}' names nothing in the store`);
  }
  return prefix + id;
}

/** What is too large for a history, on its way from one activity to the next, which deletes it. */
export class Scratch {
  constructor(private readonly store: ObjectStore) {}

  async put(data: Buffer): Promise<string> {
    const id = `${Date.now()}-${randomId()}`;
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

  /** What a crash or a refused step left behind. */
  async abandoned(now: number): Promise<Listed[]> {
    return (await this.store.list(prefix)).filter(
      ({ key }) => now - Number.parseInt(key.slice(prefix.length)) > keepMs,
    );
  }
}
