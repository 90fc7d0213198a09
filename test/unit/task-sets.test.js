/** Sets of tasks, as far as they need no server. */
import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { chmodSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, test } from 'node:test';
import { gunzipSync } from 'node:zlib';
import { Parser } from 'tar';
import { rolloutActivities } from '../../dist/activities/rl/rollouts.js';
import { judgeTask } from '../../dist/cli/task-verdicts.js';
import { templateNameOf } from '../../dist/client/tasks/recipe.js';
import { checkTasks, readTasks } from '../../dist/client/tasks/tasks.js';
import { dayMs } from '../../dist/domain/templates/build.js';
import { firstRolloutView, withEveryCounter } from '../../dist/domain/rl/rollout-view.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';
import { targetOfName } from '../../dist/storage/catalog/templates.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { coppiceCommand, runToEnd, scratchFolder } from '../support/processes.js';
import { writeSet } from '../support/task-sets.js';
import { collectGarbage } from '../../dist/storage/collection/collector.js';

const scratch = scratchFolder();
after(() => rmSync(scratch, { recursive: true }));

let made = 0;
const newPath = () => join(scratch, String(made++));
const setOf = (tasks) => writeSet(newPath(), tasks);
const namesOf = async (path, options) => (await readTasks(path, options)).map(({ name }) => name);
const needsGpu = { 'task.toml': '[environment]\ngpus = 1' };

function unpack(folder) {
  const entries = {};
  const onReadEntry = (entry) => {
    entries[entry.path] = entry.linkpath ? `-> ${entry.linkpath}` : `${entry.mode.toString(8)} `;
    entry.on('data', (data) => (entries[entry.path] += String(data)));
  };
  new Parser({ onReadEntry }).end(gunzipSync(folder.pack()));
  return entries;
}
const requestOf = (task) => task.request({ template: (recipe) => recipe, files: unpack });

test('globs include, then exclude, and then the first are kept, by the names of folders and the ids of lines', async () => {
  const renamed = { 'task.toml': '[task]\nname = "org/other"' };
  const set = setOf({ a1: needsGpu, a2: {}, a3: renamed, a4: {}, 'deep/er/and/deeper/b1': {}, '.c': {} });
  symlinkSync('..', join(set, 'deep/loop'));
  assert.deepEqual(await namesOf(set, { excludeTaskName: ['a*'] }), ['.c', 'b1']);
  assert.deepEqual(await namesOf(set, { includeTaskName: ['a[!1]', '?c'], excludeTaskName: ['*2'], nTasks: 2 }), [
    '.c',
    'org/other',
  ]);
  await assert.rejects(namesOf(set, { includeTaskName: ['a*'], nTasks: 2 }), /1 of 2 task.*\n.*a1: .*GPUs/);
  assert.deepEqual(await namesOf(set, { includeTaskName: ['a*'], nTasks: 2, skipInvalid: true }), ['a2', 'org/other']);
  await assert.rejects(namesOf(set, { includeTaskName: ['a1'], skipInvalid: true }), /1 of 1 task/);
  await assert.rejects(namesOf(set, { includeTaskName: ['org/*'] }), /None of 6 task\(s\) matches org/);
  await assert.rejects(namesOf(set, { excludeTaskName: ['*'] }), /Every task is excluded/);
  await assert.rejects(namesOf(set, { nTask: 1 }), /nTask/);

  const lines = newPath();
  const line = (id) => JSON.stringify({ id, instruction: '', verify: 'true' });
  writeFileSync(lines, ['x/1', 'y/1', 7].map(line).join('\n'));
  assert.deepEqual(await namesOf(lines, { includeTaskName: ['x*', '7'] }), ['x/1', '7']);
  assert.deepEqual(await namesOf(setOf({ 'a/t': {}, 'b/t': {}, u: {} })), ['t (a/t)', 't (b/t)', 'u']);
});

test("overrides reach a separate verifier too, and a phase's multiplier takes the place of the general one", async () => {
  const toml = `[environment]\nmemory = "2G"\nstorage = "1G"\nbuild_timeout_sec = 10\n[agent]\ntimeout_sec = "2e1"
[verifier]\ntimeout_sec = 30\n[verifier.environment]\ncpus = 8\nbuild_timeout_sec = inf`;
  const set = setOf({ task: { 'task.toml': toml } });
  const read = async (options) => requestOf((await readTasks(set, options))[0]);
  const sizes = { overrideCpus: 2, overrideMemoryMb: 256, overrideStorageMb: 5 };
  const { environment, agent, verifier } = await read({ ...sizes, timeoutMultiplier: 3, agentTimeoutMultiplier: 0.5 });
  assert.deepEqual([environment.buildTimeoutSeconds, agent.timeoutSeconds, verifier.timeoutSeconds], [30, 10, 90]);
  assert.equal(verifier.environment.buildTimeoutSeconds, 30 * 86400);
  const [asWritten] = await readTasks(
    setOf({ task: { 'task.toml': '[environment]\ncpus = 2\nmemory_mb = 256\nstorage_mb = 5' } }),
  );
  const expected = templateNameOf((await requestOf(asWritten)).environment.template);
  for (const { template } of [environment, verifier.environment]) assert.equal(templateNameOf(template), expected);
  assert.notEqual(templateNameOf((await read({})).environment.template), expected);
});

test("tests keep their bytes, modes and links, and the solution gets the variable of Harbor's oracle", async () => {
  const files = {
    'tests/test.sh': null,
    'tests/run.sh': 'a\nb\r\n',
    'tests/sample.sh': '\ufeffecho\r\n',
    'tests/keys/id': 'k',
    'tests/.harborignore': 'left',
    'tests/left': 'out',
  };
  const task = join(setOf({ task: files }), 'task');
  const long = `${'./'.repeat(60)}keys`;
  const links = { 'test.sh': 'run.sh', folder: long, nowhere: 'nothing', up: '../instruction.md', hidden: 'left' };
  for (const [name, target] of Object.entries(links)) symlinkSync(target, join(task, 'tests', name));
  for (const [name, mode] of Object.entries({ 'run.sh': 0o640, 'sample.sh': 0o444, keys: 0o1770, 'keys/id': 0o600 })) {
    chmodSync(join(task, 'tests', name), mode);
  }
  const [read] = await readTasks(task);
  const { verifier, solution } = await requestOf(read);
  assert.deepEqual(verifier.files, {
    folder: `-> ${long}`,
    keys: '1770 ',
    'keys/id': '600 k',
    nowhere: '-> nothing',
    'run.sh': '751 a\nb\r\n',
    'sample.sh': '444 \ufeffecho\r\n',
    'test.sh': '-> run.sh',
    up: '-> ../instruction.md',
  });
  assert.deepEqual(read.notes, ['tests/up is sent as a link, without ../instruction.md']);
  assert.deepEqual(solution.env, { DEBIAN_FRONTEND: 'noninteractive' });
});

test('a variable that is not set is needed only by what uses it', async () => {
  const set = setOf({ task: { 'task.toml': '[solution.env]\nKEY = "${NOT_SET_ANYWHERE}"' } });
  assert.deepEqual((await checkTasks(set, { purpose: 'agent' })).refused, []);
  await assert.rejects(readTasks(set, { purpose: 'oracle' }), /solution.env.KEY: set the variable NOT_SET_ANYWHERE/);
});

test('`tasks check` needs no server, and prints a line for each refused task and a count', async () => {
  const set = setOf({
    gpu: needsGpu,
    judged: { 'task.toml': '[verifier.env]\nKEY = "${NOT_SET_ANYWHERE}"' },
    windows: { 'tests/test.sh': '#!/bin/bash\r\ntrue\r\n' },
  });
  const check = (...flags) => runToEnd([...coppiceCommand, 'tasks', 'check', set, ...flags]);
  const [all, some] = await Promise.all([check(), check('-x', 'g*')]);
  assert.deepEqual(
    [all.status, all.stdout],
    [1, `${set}/gpu: environment.gpus: Coppice does not support GPUs\naccepted 2 of 3\n`],
  );
  assert.match(all.stderr, /judged: it needs the variable NOT_SET_ANYWHERE.*\n.*windows: tests\/test.sh was saved/);
  assert.deepEqual([some.status, some.stdout], [0, 'accepted 2 of 2\n']);
});

test('a task is judged by the rewards of the oracle and the no-op', () => {
  const runs = (rewards) => rewards.map((reward) => ({ reward, outcome: 'completed', error: null, warning: null }));
  for (const [verdict, oracle, noop] of [
    ['valid', [1, 1], [0.2, 0.2]],
    ['broken', [0.5, 0], [0, 0]],
    ['broken', [null, null], []],
    ['broken', [1, 1], [null, null]],
    ['trivial', [1, 1], [1, 1]],
    ['flaky', [1, null], [0, 0]],
    ['flaky', [1, 1], [1, 0]],
    ['no solution', [], [0, 0]],
  ]) {
    assert.equal(judgeTask(runs(oracle), runs(noop)).verdict, verdict, JSON.stringify([oracle, noop]));
  }
});

test('views and results from before agent_error, building and warning read whole', async () => {
  const { rl } = new Catalog(new FolderStore(newPath()));
  const view = firstRolloutView('old', {
    tasks: ['a'],
    groupSize: 1,
    concurrency: 1,
    policy: { type: 'noop' },
    episode: {},
  });
  view.progress.outcomes.completed = 1;
  const old = structuredClone(view);
  delete old.progress.outcomes.agent_error;
  delete old.progress.building;
  await rl.rollouts.put('old', old);
  assert.deepEqual(await rl.rollouts.get('old'), view);
  assert.equal(JSON.stringify(withEveryCounter(old)), JSON.stringify(view));

  const grade = { outcome: 'completed', reward: 0, rewards: { reward: 0 }, error: null, warning: 'No test ran' };
  rl.tasks.get = async () => ({ name: 'task' });
  rl.episodes.get = async () => ({ view: { reason: null, grade } });
  const members = [{ member: 0, episodeId: 'e', attempts: 1 }];
  await rolloutActivities(rl).publishGroups('old', 0, [{ group: 0, taskId: 'a', preparedId: 'p', members }]);
  const [{ warning, ...oldResult }] = await rl.groups.get('old/0');
  assert.equal(warning, 'No test ran');
  await rl.groups.put('old/0', [oldResult]);
  assert.deepEqual(await rl.groups.get('old/0'), [{ ...oldResult, warning: null }]);
});

async function catalogWithRecipe() {
  const catalog = new Catalog(new FolderStore(newPath()));
  const target = targetOfName('wanted');
  await catalog.templates.reserve(target);
  await catalog.uploads.put(target.templateId, 'context', [Buffer.from('files')]);
  const size = { cpuCount: 1, memoryMb: 512, minFreeDiskMb: 0 };
  const asked = { ...target, ...size, buildId: randomUUID(), status: 'waiting', createdAt: 0, updatedAt: 0 };
  await catalog.builds.defer(asked, { steps: [] }, ['context']);
  const claim = (round, owner) =>
    catalog.rl.tasks.builds.claim({ template: 'wanted', timeoutSeconds: 600 }, { round, owner });
  return { catalog, claim, templateId: target.templateId };
}

test('one claimant builds a template at a time, and its failure binds only its own rollout', async (t) => {
  const { catalog, claim } = await catalogWithRecipe();
  const rounds = ['a', 'b', 'c'];
  const turns = await Promise.all(rounds.map((round) => claim(round, round)));
  assert.deepEqual(turns.map(({ state }) => state).sort(), ['busy', 'busy', 'claimed']);
  const at = turns.findIndex(({ state }) => state === 'claimed');
  const [winner] = rounds.splice(at, 1);
  assert.deepEqual(await claim(winner, winner), turns[at]);
  assert.equal((await claim(winner, 'sibling')).state, 'busy');

  await catalog.rl.tasks.builds.giveUp(turns[at].input, 'the cause');
  assert.equal((await claim(rounds[0], 'next')).state, 'claimed');
  assert.match(
    await catalog.rl.tasks.builds.causeOf((await claim(winner, 'sibling')).build),
    /wanted failed: the cause/,
  );

  assert.equal((await claim(rounds[1], 'last')).state, 'busy');
  t.mock.timers.enable({ apis: ['Date'], now: Date.now() + 700_000 });
  assert.equal((await claim(rounds[1], 'last')).state, 'claimed', 'a builder that vanished is waited for for ever');
});

test('a recipe and its uploads last while a rollout keeps them, and then expire with a clear cause', async (t) => {
  const { catalog, claim, templateId } = await catalogWithRecipe();
  t.mock.timers.enable({ apis: ['Date'], now: Date.now() });
  const pass = async (days) => {
    t.mock.timers.tick(days * dayMs);
    await collectGarbage(catalog, { graceMs: 0 });
    return (await catalog.store.list('uploads/parts/')).length;
  };
  for (let round = 0; round < 3; round++) {
    assert.equal(await pass(5), 1);
    await catalog.rl.tasks.builds.keep('wanted');
  }
  assert.equal((await claim('a', 'a')).state, 'claimed');
  assert.equal(await pass(9), 0);
  assert.equal(await catalog.builds.deferred.get(templateId), undefined);
  await assert.rejects(claim('b', 'b'), /unused for 7 days. Add the task again/);
});
