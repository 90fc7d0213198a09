import { unsupported } from '../../domain/errors.js';
import type { Api } from '../declarations.js';

const missingFeatures = { '/volumes': 'volumes', '/volumecontent': 'volumes', '/secrets': 'secrets' };

/** E2B's routes for what Coppice lacks say so, where a 404 would look like a wrong address. */
export function unsupportedRoutes(app: Api): void {
  for (const [path, feature] of Object.entries(missingFeatures)) {
    for (const url of [path, `${path}/*`]) app.all(url, () => Promise.reject(unsupported(feature)));
  }
}
