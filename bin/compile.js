// In a checkout, installs and compiles whatever is out of date. Run by itself, as npm's `prepare`, it only compiles.
// @ts-check
// Plain JavaScript with no imports from npm, because it runs before either exists.
import { spawnSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { existsSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

export const root = fileURLToPath(new URL('..', import.meta.url));

/**
 * @param {string} message
 * @returns {never}
 */
export function fail(message) {
  console.error(`coppice: ${message}`);
  process.exit(1);
}

/**
 * Runs the commands unless the stamp shows that they last succeeded on the same inputs.
 * @param {string} what
 * @param {string} stamp
 * @param {string[]} inputs
 * @param {[string, ...string[]][]} commands
 * @param {() => void} [prepare] Runs first, and only if the commands do.
 */
function refresh(what, stamp, inputs, commands, prepare) {
  const hash = createHash('sha256');
  for (const input of inputs) hash.update(input).update(readFileSync(join(root, input)));
  const digest = hash.digest('hex');
  const stampPath = join(root, stamp);
  if (existsSync(stampPath) && readFileSync(stampPath, 'utf8') === digest) return;
  console.error(`==> ${what}`);
  rmSync(stampPath, { force: true });
  prepare?.();
  for (const [program, ...args] of commands) {
    const { status, error } = spawnSync(program, args, { cwd: root, stdio: ['ignore', 2, 2] });
    if (status !== 0) fail(`${what} failed (${error?.message ?? 'the cause is above'}). Run this again to carry on.`);
  }
  writeFileSync(stampPath, digest);
}

export function install() {
  const flags = ['--include=dev', '--ignore-scripts', '--no-audit', '--no-fund', '--loglevel=error'];
  refresh('Installing npm packages', 'node_modules/.coppice-stamp', ['package-lock.json'], [['npm', 'ci', ...flags]]);
}

/**
 * The compiler leaves the output of a source that has moved, which could still be imported, or packed.
 * @param {Set<string>} sources
 */
function removeOrphans(sources) {
  const dist = join(root, 'dist');
  if (!existsSync(dist)) return;
  for (const name of readdirSync(dist, { recursive: true, encoding: 'utf8' })) {
    const [, stem] = /^(.+\/.+?)\.(js|js\.map|d\.ts)$/.exec(name) ?? [];
    if (stem !== undefined && !sources.has(`${stem}.ts`)) rmSync(join(dist, name), { force: true });
  }
}

export function compile() {
  /** @type {{ include: string[] }} */
  const { include } = JSON.parse(readFileSync(join(root, 'tsconfig.json'), 'utf8'));
  const sources = [...include, 'console']
    .flatMap((folder) =>
      readdirSync(join(root, folder), { recursive: true, encoding: 'utf8' }).map((name) => join(folder, name)),
    )
    .filter((path) => path.endsWith('.ts'))
    .sort();
  const tsc = 'node_modules/typescript/bin/tsc';
  refresh(
    'Compiling TypeScript',
    'dist/.stamp',
    ['package.json', 'tsconfig.json', ...sources],
    [
      [process.execPath, tsc],
      [process.execPath, tsc, '--project', 'console'],
      [process.execPath, 'dist/workers/bundle-workflows.js'],
    ],
    () => removeOrphans(new Set(sources)),
  );
}

if (process.argv[1] === fileURLToPath(import.meta.url)) compile();
