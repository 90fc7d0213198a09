/**
 * Follows docs/getting-started.md: runs each `sh` block, and compares what it prints with the `text` block after it.
 *
 * `npm start` itself is run, on its default ports, which are free in the test's own network namespace. It differs from
 * a new user's in three ways: it is root already, `npm test` has done the set-up, and `base` may come from the seed.
 */
import assert from 'node:assert/strict';
import { mkdirSync, readFileSync, rmSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { test } from 'node:test';
import { readConfig } from '../../dist/domain/process/config.js';
import { requireIsolation } from '../support/isolate.js';
import { codeBlocksOf } from '../support/markdown.js';
import {
  Child,
  killEverythingIn,
  repository,
  runToEnd,
  scratchFolder,
  signalIfAlive,
  supervisedPid,
} from '../support/processes.js';
import { plantSeed } from '../support/seeds.js';
import { until } from '../support/wait.js';

requireIsolation();

/** Commands that have no `text` block must print nothing. A block of any other kind would go untested, so it fails. */
function stepsOf(page) {
  const steps = [];
  for (const { language, text } of codeBlocksOf(page)) {
    if (language === 'sh') {
      steps.push({ commands: text, output: '' });
    } else {
      assert.ok(language === 'text' && steps.at(-1)?.output === '', `No command prints this block:\n${text}`);
      steps.at(-1).output = text;
    }
  }
  return steps;
}

const progressLines = [
  /^> .*\n/gm, // npm names the script that it runs
  /^(running|completed): \d+\/\d+ episodes.*\n/gm,
  /^.* \(\d+ s\)\n/gm,
];

/** What differs between machines and runs. */
const masks = [
  [/e2b_[0-9a-f]{40}\b/g, '<key>'],
  [/\b[0-9a-f]{20}(?![0-9a-f])/g, '<rollout id>'],
  [/(qemu|firecracker)( with KVM|, emulating the processor), because .+/g, '<VMM>'],
  [/\S+(?=\/\.local\/share\/coppice)/g, '<home>'],
];

const withoutProgress = (text) => progressLines.reduce((rest, pattern) => rest.replace(pattern, ''), text);
const masked = (text) => masks.reduce((rest, [pattern, mask]) => rest.replace(pattern, mask), text).trim();

function assertPrints({ commands, output }, printed) {
  assert.deepEqual({ commands, output: masked(withoutProgress(printed)) }, { commands, output: masked(output) });
}

/** One shell runs all the steps, as one terminal would, and stops at the first command that fails. */
async function runInOneShell(steps, variables) {
  const script = ['set -euo pipefail', 'exec 2>&1', ...steps.map(({ commands }) => `${commands}printf '\\0'`)];
  const { status, stdout } = await runToEnd(['bash', '-c', script.join('\n')], variables, { cwd: repository });
  const printed = stdout.split('\0');
  assert.equal(status, 0, printed.join(''));
  return printed;
}

test('the commands of the guided page print what it shows, from `npm start` to Ctrl-C', async (t) => {
  const [start, ...steps] = stepsOf(readFileSync(join(repository, 'docs/getting-started.md'), 'utf8'));
  assert.equal(start.commands, 'npm start\n');
  assert.notEqual(steps.length, 0);

  const home = scratchFolder();
  const dataDir = join(home, '.local/share/coppice');
  const variables = {
    HOME: home,
    XDG_DATA_HOME: undefined,
    // sudo may have taken npm off the path.
    PATH: `${dirname(process.execPath)}:${process.env.PATH}`,
    COPPICE_CACHE_DIR: readConfig(process.env).cacheDir,
    // A user has spares, unlike other tests.
    COPPICE_SPARE_VMS: undefined,
    npm_config_cache: join(home, '.npm'),
    npm_config_update_notifier: 'false',
  };
  mkdirSync(dataDir, { recursive: true });
  const keepSeed = plantSeed(dataDir, {});
  // In a process group of its own, which a terminal's Ctrl-C would reach as a whole.
  const server = new Child(['bash', '-c', start.commands], variables, { cwd: repository, detached: true });
  const processGroup = -server.process.pid;
  t.after(async () => {
    signalIfAlive(processGroup, 'SIGKILL');
    await killEverythingIn(dataDir);
    rmSync(home, { recursive: true, force: true });
  });
  await server.awaitOutput(/Ctrl-C pauses/, 400_000);
  keepSeed();
  assertPrints(start, server.stdout);

  const printed = await runInOneShell(steps, variables);
  for (const [index, step] of steps.entries()) assertPrints(step, printed[index]);

  const isServing = () => ['api', 'temporal', 'storage-local-1'].some((name) => supervisedPid(dataDir, name));
  assert.ok(isServing());
  process.kill(processGroup, 'SIGINT');
  await until('Ctrl-C has stopped everything', () => server.hasExited && !isServing());
});
