import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import type { Server } from 'node:http';
import { createServer } from 'node:tls';
import { createApp } from '../api/app.js';
import { createServices } from '../api/services.js';
import { type Config, required } from '../domain/process/config.js';
import type { Logger } from '../domain/process/log.js';
import { readyAfter, readyWhen } from '../domain/process/readiness.js';
import { Catalog } from '../storage/catalog/catalog.js';
import { openStore } from '../storage/stores/open-store.js';
import { openKeys } from './keys.js';
import { createTemporalClient } from './temporal-client.js';

/** A second port for the same server, so that plain HTTP on loopback goes on working beside it. */
async function listenWithTls(server: Server, config: Config): Promise<void> {
  const [cert, key] = (['tlsCertFile', 'tlsKeyFile'] as const).map((name) => readFileSync(required(config, name)));
  const secure = createServer({ cert, key, ALPNProtocols: ['http/1.1'], noDelay: true }, (socket) =>
    server.emit('connection', socket),
  );
  await once(secure.listen({ host: config.listen, port: config.tlsPort, backlog: 4096 }), 'listening');
}

export async function run(config: Config, log: Logger): Promise<void> {
  const temporal = createTemporalClient(config);
  const catalog = new Catalog(await openStore(config));
  const services = createServices(config, temporal, catalog, await openKeys(config, catalog.store, log));
  // Commands and files go on through an outage of either, so a replica must then stay in its load balancer.
  readyAfter('temporal', () => temporal.workflowService.describeNamespace({ namespace: config.temporalNamespace }));
  readyAfter('store', () => catalog.fleet.read());
  const app = createApp(services, log);
  await app.ready();
  if (config.tlsCertFile !== undefined) await listenWithTls(app.server, config);
  await app.listen({ host: config.listen, port: config.port, backlog: 4096 });
  readyWhen('serving', () => app.server.listening);
  log.info({ port: config.port }, 'listening');
}
