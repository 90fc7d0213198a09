import { createApp } from '../../dist/api/app.js';
import { createServices } from '../../dist/api/services.js';
import { readConfig } from '../../dist/domain/process/config.js';
import { createLogger } from '../../dist/domain/process/log.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';

function appConnectedToNothing() {
  const config = readConfig({ COPPICE_SECRET: 's'.repeat(32), COPPICE_API_KEY: `e2b_${'0'.repeat(16)}` });
  return createApp(createServices(config, {}, new Catalog({})), createLogger('test', 'error'));
}

/** Every route of the API, as [method, path, the schemas that it declares]. */
export async function registeredRoutes() {
  const app = appConnectedToNothing();
  const routes = [];
  app.addHook('onRoute', ({ method, url, schema }) => {
    for (const each of [method].flat()) routes.push([each, url, schema]);
  });
  await app.ready();
  return routes;
}

export async function openApiDocument() {
  const app = appConnectedToNothing();
  await app.ready();
  return app.swagger();
}
