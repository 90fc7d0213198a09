import { existsSync } from 'node:fs';
import { pathToFileURL } from 'node:url';

/** What only `x.test.js` needs is installed by the default export of `x.tools.js`, since tests have no network. */
export async function installOwnTools(testFiles) {
  for (const file of testFiles.map((name) => name.replace(/\.test\.js$/, '.tools.js'))) {
    if (file.endsWith('.tools.js') && existsSync(file)) await (await import(pathToFileURL(file))).default();
  }
}
