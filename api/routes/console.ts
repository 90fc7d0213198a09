import { readdirSync, readFileSync } from 'node:fs';
import { extname } from 'node:path';
import type { Api } from '../declarations.js';

const types: Readonly<Record<string, string>> = { '.html': 'text/html', '.css': 'text/css', '.js': 'text/javascript' };
const headers = {
  // Even if some text did become markup, it could neither run nor send the key anywhere.
  'content-security-policy':
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'; base-uri 'none'",
  'x-content-type-options': 'nosniff',
  'referrer-policy': 'no-referrer',
  'cache-control': 'no-cache',
};

/** The page's own files hold no data, so a browser gets them before it has asked for the key. */
export function consoleRoutes(app: Api): void {
  const open = { config: { isPublic: true } };
  for (const folder of ['../../../console/', '../../console/'].map((path) => new URL(path, import.meta.url))) {
    for (const name of readdirSync(folder)) {
      const type = types[extname(name)];
      if (type === undefined) continue;
      const content = readFileSync(new URL(name, folder));
      app.get(name === 'index.html' ? '/console' : `/console/${name}`, open, (_request, reply) =>
        reply.headers(headers).type(`${type}; charset=utf-8`).send(content),
      );
    }
  }
}
