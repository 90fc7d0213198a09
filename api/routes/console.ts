import { readdirSync, readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { extname } from 'node:path';
import type { Api } from '../declarations.js';

const types: Readonly<Record<string, string>> = { '.html': 'text/html', '.css': 'text/css', '.js': 'text/javascript' };
const headers = {
  // Even if some text did become markup, it could neither run nor send the key anywhere. The terminal writes styles.
  'content-security-policy':
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'; base-uri 'none'",
  'x-content-type-options': 'nosniff',
  'referrer-policy': 'no-referrer',
  'cache-control': 'no-cache',
};

/** By the name under which the page asks for it. */
const libraries = {
  'xterm.js': '@xterm/xterm/lib/xterm.mjs',
  'xterm.css': '@xterm/xterm/css/xterm.css',
  'xterm-fit.js': '@xterm/addon-fit/lib/addon-fit.mjs',
};

/** The page's own files hold no data, so a browser gets them before it has asked for the key. */
export function consoleRoutes(app: Api): void {
  const open = { config: { isPublic: true } };
  const serve = (name: string, file: URL | string): void => {
    const type = types[extname(name)];
    if (type === undefined) return;
    const content = readFileSync(file);
    app.get(name === 'index.html' ? '/console' : `/console/${name}`, open, (_request, reply) =>
      reply.headers(headers).type(`${type}; charset=utf-8`).send(content),
    );
  };
  for (const folder of ['../../../console/', '../../console/'].map((path) => new URL(path, import.meta.url))) {
    for (const name of readdirSync(folder)) serve(name, new URL(name, folder));
  }
  for (const [name, file] of Object.entries(libraries)) serve(name, createRequire(import.meta.url).resolve(file));
  for (const path of ['/', '/console/']) app.get(path, open, (_request, reply) => reply.redirect('/console'));
}
