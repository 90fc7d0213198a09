import { LRUCache } from 'lru-cache';
import type { Logger } from '../domain/process/log.js';
import { recordEvents } from '../storage/stores/records.js';

/** Once a minute for each, since the fleet's records are read every second. */
export function logUnreadableRecords(log: Logger): void {
  const logged = new LRUCache<string, true>({ max: 1024, ttl: 60_000 });
  recordEvents.on('unreadable', (key) => {
    if (logged.has(key)) return;
    logged.set(key, true);
    log.error({ key }, 'a record in the store is damaged, or is from a newer release');
  });
}
