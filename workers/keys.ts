import { setTimeout as sleep } from 'node:timers/promises';
import { backoffMs, ignore, within } from '../domain/async.js';
import { CoppiceError, hasType, messageOf } from '../domain/errors.js';
import { Keys } from '../domain/keys.js';
import { type Config, required } from '../domain/process/config.js';
import type { Logger } from '../domain/process/log.js';
import { learnEarlierSecrets } from '../storage/catalog/resealing.js';
import type { ObjectStore } from '../storage/stores/object-store.js';

const startWaitMs = 1000;

/** A process must start while the store is down, so it then learns the cluster's earlier secrets later. */
export async function openKeys(config: Config, store: ObjectStore, log: Logger): Promise<Keys> {
  const keys = new Keys(required(config, 'secret'), config);
  const learn = async (): Promise<void> => {
    for (let attempt = 0; ; attempt++) {
      try {
        return await learnEarlierSecrets(store, keys);
      } catch (error) {
        if (hasType(error, 'Corrupt')) return log.error({ cause: messageOf(error) }, 'cannot open the earlier secrets');
        keys.obstacle = error as Error;
        await sleep(backoffMs(attempt, 100, 2000), undefined, { ref: false });
      }
    }
  };
  keys.obstacle = new CoppiceError('Unavailable', 'The store has not answered since this process started');
  const learning = learn().then(() => {
    keys.obstacle = undefined;
  });
  await within(startWaitMs * config.timeScale, 'Reading the earlier secrets', learning).catch(ignore);
  return keys;
}
