import { type Config, required } from '../domain/process/config.js';
import type { Logger } from '../domain/process/log.js';
import { runStorageDaemon } from '../storage/daemon/server.js';
import { hostPaths } from '../storage/host-paths.js';

export async function run(config: Config, log: Logger): Promise<void> {
  const paths = hostPaths(config.dataDir, required(config, 'hostId'));
  await runStorageDaemon(paths, config.cacheMb * 2 ** 20, log, config.diskWaitSeconds * 1000);
  log.info('serving');
}
