/** Tries, on keys of its own, all that Coppice relies on a store for. */
import { ignore } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import type { ObjectStore } from './object-store.js';

/** Few, since SeaweedFS makes each loser wait for its lock. */
const rivals = 3;
/** A collection deletes what a killed process leaves here. */
const folder = 'probes/';

/** The store answers, but would lose or mix up data. */
export class UnsafeStore extends CoppiceError {
  constructor(fault: string) {
    super('StoreRefused', `The object store ${fault}`);
  }
}

function requireThat(holds: boolean | undefined, fault: string): void {
  if (!holds) throw new UnsafeStore(fault);
}

const newData = (): Buffer => Buffer.from(randomId());
const needsConditions = 'and Coppice needs conditional writes';

async function checkKey(store: ObjectStore, key: string): Promise<void> {
  const writeOver = async (version: string | undefined): Promise<string> => {
    const data = newData();
    requireThat(await store.putIf(key, data, version), `refuses a condition that holds, ${needsConditions}`);
    const read = await store.get(key);
    requireThat(read?.data.equals(data), 'does not give back what was just written, as behind a cache');
    const part = await store.getRange(key, 2, 5);
    requireThat(part?.equals(data.subarray(2, 7)), 'gives the wrong bytes for a range');
    return read?.version ?? '';
  };
  const first = await writeOver(undefined);
  requireThat(!(await store.putIf(key, newData(), undefined)), `ignores If-None-Match, ${needsConditions}`);
  const second = await writeOver(first);
  requireThat(!(await store.putIf(key, newData(), first)), `ignores If-Match, ${needsConditions}`);
  const isListed = (await store.list(folder)).some((object) => object.key === key);
  requireThat(isListed, 'does not list what was just written');

  const race = await Promise.allSettled(Array.from({ length: rivals }, () => store.putIf(key, newData(), second)));
  const winners = race.filter((write) => write.status === 'fulfilled' && write.value).length;
  requireThat(winners <= 1, `let ${winners} writers replace one version, so its conditional writes are not atomic`);
  // A loser may wait for the lock until its time is up, which is no fault.
  for (const write of race) if (write.status === 'rejected' && winners === 0) throw write.reason;

  await store.delete(key);
  requireThat(!(await store.get(key)), 'still gives what was just deleted, as behind a cache');
}

/** Throws `UnsafeStore` with the fault, or the store's own error. */
export async function checkStore(store: ObjectStore): Promise<void> {
  const key = folder + randomId();
  try {
    await checkKey(store, key);
  } catch (error) {
    await store.delete(key).catch(ignore);
    throw error;
  }
}
