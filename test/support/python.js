/** Runs Python against a test cluster, with this checkout's package on its path. */
import assert from 'node:assert/strict';
import { basename, join } from 'node:path';
import { repository, runToEnd } from './processes.js';
import { findPackagePython, packagePrefix } from './tools.js';

export const pythonVariables = (cluster, variables = {}) => ({
  ...cluster?.variables,
  PYTHONPATH: join(repository, 'python/src'),
  PYTHONDONTWRITEBYTECODE: '1',
  OMP_NUM_THREADS: '1',
  ...variables,
});

/** Runs in the repository's folder, fails the test with the output unless it exits with 0, and returns its stdout. */
export async function runPython(python, cluster, args, variables) {
  const { status, stdout, stderr } = await runToEnd([python, ...args], pythonVariables(cluster, variables), {
    cwd: repository,
  });
  assert.equal(status, 0, stdout + stderr);
  return stdout;
}

/** `args` are files, and pytest's flags. It fails if no test runs. */
export const runPytest = (python, cluster, args, variables) =>
  runPython(python, cluster, ['-m', 'pytest', '-q', '-ra', '--tb=short', '-p', 'no:cacheprovider', ...args], variables);

export function runMypy(cacheName, args) {
  const cache = `--cache-dir=${join(packagePrefix(), 'mypy-caches', cacheName)}`;
  return runPython(findPackagePython(), undefined, ['-m', 'mypy', cache, ...args], { MYPYPATH: 'python/src' });
}

/** Strict mypy, against the packages of `python`'s environment. `args` are files, and mypy's flags. */
export const checkTypes = (python, args) =>
  runMypy(basename(join(python, '../..')), [
    '--config-file=python/pyproject.toml',
    `--python-executable=${python}`,
    '--python-version=3.12',
    ...args,
  ]);
