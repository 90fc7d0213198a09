/** The Python package with no cluster: its linter, its types, and its quick tests. */
import { existsSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, describe, test } from 'node:test';
import { repository, scratchFolder } from '../support/processes.js';
import { runMypy, runPytest, runPython } from '../support/python.js';
import { openApiDocument } from '../support/routes.js';
import { findPackagePython, withoutPython } from '../support/tools.js';

const python = findPackagePython();
const scratch = scratchFolder();
after(() => rmSync(scratch, { recursive: true }));

describe('the Python package', { skip: !python && withoutPython }, () => {
  test('all Python passes ruff, and is formatted', async () => {
    await runPython(python, undefined, ['-m', 'ruff', 'check', '--no-cache']);
    await runPython(python, undefined, ['-m', 'ruff', 'format', '--no-cache', '--diff']);
  });

  test('the core passes strict mypy', async () => {
    await runMypy('core', ['--config-file=python/pyproject.toml', '--module=coppice']);
  });

  test('so do the adapters and examples, as far as can be told without their frameworks', async () => {
    const sources = ['python/src', 'examples/train-grpo', 'examples/trainer_loop.py'].filter((path) =>
      existsSync(join(repository, path)),
    );
    await runMypy('core', ['--config-file=python/mypy-without-frameworks.ini', ...sources]);
  });

  test('its quick tests pass, and its types agree with the OpenAPI document', async () => {
    const OPENAPI_FILE = join(scratch, 'openapi.json');
    writeFileSync(OPENAPI_FILE, JSON.stringify(await openApiDocument()));
    await runPytest(python, undefined, ['python/tests/quick'], { OPENAPI_FILE });
  });
});
