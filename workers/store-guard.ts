import { setTimeout as sleep } from 'node:timers/promises';
import { backoffMs } from '../domain/async.js';
import { messageOf } from '../domain/errors.js';
import type { Config } from '../domain/process/config.js';
import type { Logger } from '../domain/process/log.js';
import { openStore } from '../storage/stores/open-store.js';
import { checkStore, UnsafeStore } from '../storage/stores/store-check.js';

/** One fault may be a collection with no grace, which deleted the key being tried. These tell it from a rare race. */
const passesAfterFault = 10;
const maxPauseMs = 300_000;

/**
 * Rejects if the store is unsafe. It runs beside a role's start, since a process must start while the store is down.
 * Meanwhile no conditional write goes to a server that ignores conditions (s3-conditions.ts).
 */
export async function refuseUnsafeStore(config: Config, log: Logger): Promise<void> {
  const store = await openStore(config);
  let passesNeeded = 1;
  let hasSeenFault = false;
  for (let failures = 0; passesNeeded > 0;) {
    try {
      await checkStore(store);
      passesNeeded--;
    } catch (error) {
      if (error instanceof UnsafeStore) {
        if (hasSeenFault) throw error;
        hasSeenFault = true;
        passesNeeded = passesAfterFault;
      }
      log.warn({ cause: messageOf(error) }, 'the store has not passed its check yet');
      await sleep(backoffMs(failures++, 250, maxPauseMs), undefined, { ref: false });
    }
  }
}
