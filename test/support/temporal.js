import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { Connection } from '@temporalio/client';
import { readConfig } from '../../dist/domain/process/config.js';
import { findTemporal } from '../../dist/infra/setup/programs.js';
import { devServerCommand } from '../../dist/infra/temporal-dev-server.js';
import { freePorts } from './local.js';
import { Child, scratchFolder } from './processes.js';
import { until } from './wait.js';

/** A Temporal server with no workers, which lasts as long as the test. */
export async function connectToNewTemporal(t) {
  const folder = scratchFolder();
  const port = await freePorts(2);
  const place = { databaseFile: join(folder, 'temporal.sqlite'), ip: '127.0.0.1', port, uiPort: port + 1 };
  const server = new Child(devServerCommand({ ...place, program: findTemporal(readConfig(process.env)) }));
  t.after(() => server.kill().then(() => rmSync(folder, { recursive: true })));
  const connection = await until('Temporal answers', () => Connection.connect({ address: `127.0.0.1:${port}` }));
  t.after(() => connection.close());
  return connection;
}
