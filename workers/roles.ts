import { type Config, isBucket } from '../domain/process/config.js';
import { createLogger } from '../domain/process/log.js';
import { readyWhen } from '../domain/process/readiness.js';

/** Loaded one at a time, so that the storage daemon carries no Temporal SDK and the API no worker. */
const roles = {
  api: () => import('./api.js'),
  worker: () => import('./control.js'),
  host: () => import('./host.js'),
  storage: () => import('./storage.js'),
};

export type Role = keyof typeof roles;

export async function runRole(role: Role, config: Config): Promise<void> {
  const log = createLogger(role, config.logLevel, role === 'host' || role === 'storage' ? config.hostId : undefined);
  const die = (err: unknown): never => {
    log.fatal({ err }, 'exiting');
    process.exit(1);
  };
  process.on('uncaughtException', die);
  if (role !== 'storage') (await import('./unreadable-records.js')).logUnreadableRecords(log);
  // Replaced by the role, once it serves.
  readyWhen('serving', () => false);
  if (config.monitorPort !== undefined && role !== 'storage') {
    await (await import('./monitor.js')).serveMonitor(role, config.listen, config.monitorPort).catch(die);
  }
  if (role !== 'storage' && isBucket(config)) {
    (await import('./store-guard.js')).refuseUnsafeStore(config, log).catch(die);
  }
  if (role !== 'storage' && config.tracesUrl !== undefined) {
    (await import('./trace-export.js')).exportTraces(role, config.tracesUrl, config, log);
  }
  await (await roles[role]()).run(config, log).catch(die);
}
