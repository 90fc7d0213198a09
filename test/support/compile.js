import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

/** Builds a C file of this folder, so that it runs in a guest too. Returns the program's path. */
export function compile(name, folder) {
  const source = fileURLToPath(new URL(`${name}.c`, import.meta.url));
  execFileSync('cc', ['-O2', '-static', '-Wall', '-Wextra', '-Werror', source, '-o', join(folder, name)]);
  return join(folder, name);
}
