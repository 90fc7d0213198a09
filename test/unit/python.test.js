/** The Python package with no cluster: its linter, its types, and its quick tests. */
import { rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, describe, test } from 'node:test';
import { scratchFolder } from '../support/processes.js';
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

  test('its source and examples pass strict mypy', async () => {
    const sources = [
      'python/src',
      'examples/train-grpo',
      'examples/trainer_loop.py',
      'examples/stacks',
      'bench/gateway_agent.py',
      'cli/selftest/busy_guest.py',
    ];
    await runMypy('without-frameworks', ['--config-file=python/mypy-without-frameworks.ini', ...sources]);
  });

  test('its quick tests pass, and its types agree with the OpenAPI document', async () => {
    const OPENAPI_FILE = join(scratch, 'openapi.json');
    writeFileSync(OPENAPI_FILE, JSON.stringify(await openApiDocument()));
    await runPytest(python, undefined, ['python/tests/quick'], { OPENAPI_FILE });
  });
});
