import { createApp } from '../../dist/api/app.js';
import { createServices } from '../../dist/api/services.js';
import { readConfig } from '../../dist/domain/process/config.js';
import { createLogger } from '../../dist/domain/process/log.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';

/** Every [method, path] of the API, from one that is connected to nothing. */
export async function registeredRoutes() {
  const config = readConfig({ COPPICE_SECRET: 's'.repeat(32), COPPICE_API_KEY: `e2b_${'0'.repeat(16)}` });
  const app = createApp(createServices(config, {}, new Catalog({})), createLogger('test', 'error'));
  await app.ready();
  // Each line of the tree adds to the path of the nearest line that is less indented.
  const parents = [];
  return [...app.printRoutes({ commonPrefix: false }).matchAll(/^(.*?)[├└]── (\S+)(?: \((.*)\))?$/gm)].flatMap(
    ([, indent, piece, methods]) => {
      parents.splice(indent.length / 4, Infinity, piece);
      return methods?.split(', ').map((method) => [method, parents.join('')]) ?? [];
    },
  );
}
