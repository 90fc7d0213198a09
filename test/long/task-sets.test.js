/** Sets of tasks on real VMs: builds that fail, hang and are shared, and the commands that run them. */
import assert from 'node:assert/strict';
import { chmodSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, before, test } from 'node:test';
import { Local } from '../support/local.js';
import { coppiceCommand, runToEnd } from '../support/processes.js';
import { allResults, byTask, rlClient } from '../support/rl.js';
import { scoring, writeSet } from '../support/task-sets.js';
import { until } from '../support/wait.js';

let local;
let coppice;
before(async () => {
  local = await Local.start({ COPPICE_IMAGE_MAP: 'nonesuch=template:absent' });
  coppice = rlClient(local);
});
after(() => local?.destroy());

const run = (...words) => runToEnd([...coppiceCommand, ...words], local.variables);
const setOf = (name, tasks) => writeSet(join(local.dataDir, 'sets', name), tasks);
const running = (command) => ({ 'environment/Dockerfile': `FROM localhost/coppice/base\nUSER root\nRUN ${command}\n` });

async function buildsOf(status) {
  const templates = (await local.call('GET', '/templates')).filter(({ names }) => names[0]?.startsWith('task-'));
  const lists = await Promise.all(
    templates.map(({ templateID }) => local.call('GET', `/templates/${templateID}/builds`)),
  );
  return lists.flat().filter((build) => build.status === status);
}

const noVms = () => until('every VM is gone', () => local.vms().length === 0, 120_000);

test('with its client gone, a rollout builds each template once, and a bad build fails only its own tasks', async () => {
  const broken = running('echo the-cause; exit 3');
  const intact = [
    'test -e /done',
    'test "$(readlink /tests/link)" = data.sh',
    'test "$(stat -c %a.%s /tests/data.sh)" = 600.3',
  ];
  const set = setOf('mixed', {
    'a-endless': { ...running('sleep 9000'), 'task.toml': '[environment]\nmemory_mb = 512\nbuild_timeout_sec = 9000' },
    'b-broken': broken,
    'c-broken-too': broken,
    'd-good': { 'tests/test.sh': scoring(intact.join(' && ')), 'tests/data.sh': 'a\r\n' },
    'e-good-too': {},
    'f-refused': { 'task.toml': '[environment]\ngpus = 1' },
    'g-unknown-image': { 'environment/Dockerfile': 'FROM nonesuch\n' },
  });
  symlinkSync('data.sh', join(set, 'd-good/tests/link'));
  chmodSync(join(set, 'd-good/tests/data.sh'), 0o600);

  const flags = ['--policy', 'oracle', '--concurrency', '1', '--build-concurrency', '2', '--detach'];
  const { status, stdout, stderr } = await run('rollout', set, ...flags, '--skip-invalid');
  assert.equal(status, 0, stderr);
  assert.match(stderr, /Skipped .*f-refused: .*GPUs[^]*Skipped .*g-unknown-image: /);

  const rollout = coppice.rollout(stdout.trim());
  const results = [];
  for await (const group of rollout.groups()) if (results.push(...group) === 4) break;
  assert.deepEqual(
    byTask(results, ({ reward }) => reward),
    { 'b-broken': null, 'c-broken-too': null, 'd-good': 1, 'e-good-too': 1 },
  );
  for (const { outcome, error } of results.filter(({ reward }) => reward === null)) {
    assert.match(`${outcome}: ${error}`, /^infrastructure_error: The build of task-\w+ failed: [^]*the-cause/);
  }
  assert.equal((await rollout.describe()).progress.building, 1);
  for (const state of ['ready', 'error', 'building']) assert.equal((await buildsOf(state)).length, 1, state);

  // This one waits for the other's build, and starts its own once that is cancelled.
  const hasty = { includeTaskName: ['a-*'], environmentBuildTimeoutMultiplier: 0.001, deferBuilds: true };
  const second = await coppice.startRollout({ tasks: await coppice.addTasks(set, hasty), policy: { type: 'noop' } });
  await until('it has a build to wait for', async () => (await second.describe()).progress.building === 1);
  await rollout.cancel();
  assert.equal((await allResults(rollout)).length, 4);
  assert.equal((await rollout.describe()).state, 'cancelled');

  const attached = await run('rollout', 'attach', second.rolloutId);
  assert.equal(attached.status, 1);
  assert.match(attached.stderr, /a-endless: .*more than 9 s \(build_timeout_sec\)\n.*None of the 1 episode/);
  assert.deepEqual(await buildsOf('building'), []);
  await noVms();
});

test('`tasks add` prints the ids of the tasks that it could add, and cancels a build that is late', async () => {
  const set = setOf('added', {
    good: {},
    late: { ...running('sleep 9001'), 'task.toml': '[environment]\nmemory_mb = 512\nbuild_timeout_sec = 3' },
  });
  const { status, stdout, stderr } = await run('tasks', 'add', set);
  assert.match(stderr, /1 of 2 task.*\n.*late: The build took more than 3 s/);
  assert.match(stdout, /^[0-9a-f]{20} {2}good\n$/);
  assert.equal(status, 1);
  await noVms();
  const episode = await coppice.reset(stdout.slice(0, 20));
  assert.equal(episode.instruction, 'Make /done.\n');
  await episode.close();
});

test('`tasks validate` lists the tasks that are not valid', async () => {
  const file = join(local.dataDir, 'light.jsonl');
  const lines = [
    { id: 'valid', solution: 'touch f', verify: 'test -e f' },
    { id: 'wrong', solution: 'true', verify: 'test -e f' },
    { id: 'free', solution: 'true', verify: 'true' },
    { id: 'unready', solution: 'true', setup: 'echo no-way; false', verify: 'true' },
  ];
  writeFileSync(file, lines.map((line) => JSON.stringify({ instruction: 'Act.', ...line })).join('\n'));
  const { status, stdout, stderr } = await run('tasks', 'validate', file, '--group', '1', '--attempts', '1');
  assert.match(
    stdout,
    /^TASK .*\nwrong +broken +0 +0\nfree +trivial +1 +1\nunready +broken +null +- .*no-way.*\nvalid 1 of 4\n$/,
    stdout + stderr,
  );
  assert.equal(status, 1);
});
