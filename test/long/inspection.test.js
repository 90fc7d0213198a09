/** Kept episodes, through the CLI and the client. console.test.js does the same in a browser. */
import assert from 'node:assert/strict';
import { mkdirSync, readdirSync, statSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { after, afterEach, test } from 'node:test';
import { startModelFor, tinyAgent } from '../support/agent-scenario.js';
import { silence, startChatServer } from '../support/chat-server.js';
import { assertBranchAt, count, countingTask } from '../support/checkpoint-scenario.js';
import {
  askServer,
  commandLineOf,
  correctedTask,
  rollOutService,
  serviceTask,
} from '../support/inspection-scenario.js';
import { Local } from '../support/local.js';
import { Child, coppiceCommand, repository } from '../support/processes.js';
import { allResults, rlClient } from '../support/rl.js';
import { scoring, writeSet } from '../support/task-sets.js';
import { until } from '../support/wait.js';

const local = await Local.start({ COPPICE_GC_GRACE_SECONDS: '0' });
after(() => local.destroy());
afterEach(() => until('no sandbox is left', () => local.vms().every(({ sandboxId }) => !sandboxId)));
const client = rlClient(local);
const { run, coppice, refusal, json } = commandLineOf(local);

const stored = (folder) =>
  readdirSync(join(local.dataDir, 'store', folder)).map((name) => join(local.dataDir, 'store', folder, name));
const snapshotBytes = () =>
  ['manifests', 'tables', 'packs'].flatMap(stored).reduce((sum, path) => sum + statSync(path).size, 0);
const untilUploaded = () =>
  until('all is in the store', async () => (await local.call('GET', '/coppice/v1/hosts'))[0].snapshotsNotDurable === 0);
const openWorkflows = () =>
  local.withTemporal(async ({ workflow }) => {
    const types = [];
    for await (const { type } of workflow.list({ query: "ExecutionStatus = 'Running'" })) types.push(type);
    return types.filter((type) => !['watchHost', 'surveyFleet', 'fillIndexes', 'collectGarbageHourly'].includes(type));
  });

test('collection frees the checkpoints when their time ends, and `show` gives the bytes until then', async (t) => {
  await untilUploaded();
  await coppice('gc');
  const emptyBytes = snapshotBytes();
  const { rollout, results } = await rollOutService(t, local, { episode: { keep: 'all', keepSeconds: 75 } });
  const [{ episode: id, keptUntil }] = results;
  await untilUploaded();
  const { storage } = await until('only what is kept is left', async () => {
    await coppice('gc');
    const shown = await json('rollout', 'show', rollout.rolloutId);
    return assert.equal(shown.storage.checkpointBytes, snapshotBytes() - emptyBytes) ?? shown;
  });
  assert.ok(storage.checkpoints >= 9 && storage.checkpointBytes > 0 && storage.stepBytes > 0 && !storage.isEstimate);
  t.diagnostic(JSON.stringify(storage));
  assert.match(await coppice('rollout', 'show', rollout.rolloutId), /Holds +[\d.]+ [KM]iB in \d+ checkpoints/);
  assert.deepEqual(await openWorkflows(), []);

  await until('its time has ended', () => Date.now() > Date.parse(keptUntil), 100_000);
  for (const verb of ['shell', 'diff', 'grade', 'blame']) {
    assert.match(
      await refusal('episodes', verb, id),
      /was kept until \S+\. Its checkpoints have expired, and no step remains/,
    );
  }
  await assert.rejects((await client.episode(id)).branch(1, 3), { status: 409, message: /have expired/ });
  assert.match(await refusal('rollout', 'regrade', rollout.rolloutId), /have expired/);
  await until('they are freed', async () => (await coppice('gc')) && snapshotBytes() === emptyBytes);
  assert.equal((await json('rollout', 'show', rollout.rolloutId)).storage.checkpointBytes, 0);
  assert.match(await coppice('episodes', 'show', id), /Checkpoints +expired at[^]*Step 7/);
});

test('after a restart, blame, shell, diff and regrade explain and correct a reward', async (t) => {
  const { rollout, results, requests } = await rollOutService(t, local);
  const [{ episode: id, reward }] = results;
  assert.equal(reward, 0);
  await untilUploaded();
  await local.supervisor.kill('SIGINT');
  await local.up();
  await coppice('gc');

  const blamed = await coppice('episodes', 'blame', id);
  t.diagnostic(`\n${blamed}`);
  assert.deepEqual(blamed.match(/^Step.*/gm), ['Step 0: reward 0', 'Step 3: reward 0 → 1', 'Step 7: reward 1 → 0']);
  assert.match(blamed, /→ 0\n {2}\$ echo FIXED/);

  const shell = new Child(
    [
      'python3',
      join(repository, 'test/support/terminal.py'),
      ...coppiceCommand,
      'episodes',
      'shell',
      id,
      '--step',
      '6',
    ],
    local.variables,
    { stdio: 'pipe' },
  );
  t.after(() => shell.kill());
  const type = (keys) => shell.process.stdin.write(`${JSON.stringify(keys)}\n`);
  await shell.awaitOutput(/step 6 ~\/app \$ /);
  type(`false\recho "$note $(${askServer}) $(pgrep -cf 'http.serve[r]')"; rm status\r`);
  await shell.awaitOutput(/remembered fixed 1/, 60_000);
  type('exit 5\r');
  assert.equal((await shell.closed).status, 5);
  assert.equal(
    await coppice('episodes', 'shell', id, '--step', '6', '--', 'printf', '%s|', "it's", '$(id)'),
    "it's|$(id)|",
  );
  assert.equal((await run('episodes', 'shell', id, '--step', '1', askServer)).status, 7);

  assert.equal(
    await coppice('episodes', 'diff', id, '--step', '7'),
    'changed  /home/user/app/status\n  │ @@ -1,1 +1,1 @@\n  │ -fixed\n  │ +FIXED\n',
  );

  const tests = join(local.dataDir, 'corrected.jsonl');
  writeFileSync(tests, `\ufeff${JSON.stringify(correctedTask)}\r\n\r\n`);
  assert.equal((await json('episodes', 'grade', id, '--tests', tests)).reward, 1);
  assert.equal((await json('episodes', 'grade', id)).reward, 0);
  assert.equal((await json('episodes', 'show', id)).episode.grade.reward, 0);
  const asked = requests.length;
  assert.match(
    await coppice('rollout', 'regrade', rollout.rolloutId, '--tests', tests),
    /1 changed\. Mean reward 0\.000 → 1\.000/,
  );
  assert.equal(requests.length, asked);
  const [result] = await allResults(rollout);
  assert.deepEqual([result.reward, result.earlierRewards], [1, [0]]);
  const episode = await client.episode(id);
  const { extra } = await episode.trajectory();
  assert.deepEqual([extra.reward, extra.earlier_grades[0].reward, (await episode.sequences())[0].reward], [1, 0, 1]);
  assert.deepEqual(
    (await json('episodes', 'ls', '--task', 'service', '--reward', '1')).map((each) => each.episodeId),
    [id],
  );

  const shown = await coppice('episodes', 'show', id);
  t.diagnostic(`\n${shown}`);
  assert.match(
    shown,
    /Earlier grade, .* reward 0, completed\n[^]*\nGrade at step 8: reward 1, completed, by corrected tests\n {2}│ checking\n {2}│ FIXED\n$/,
  );
  assert.match(shown, /\n {2}│ green +<b>bold<\/b>\n {2}│ Step 99\n/);
  for (const text of [shown, await coppice('episodes', 'show', id, '--json')]) {
    assert.doesNotMatch(text, /(?!\n)\p{Cc}/u);
  }

  // The corrected tests are now the episode's, until the original ones are given back.
  assert.equal((await json('episodes', 'grade', id)).reward, 1);
  assert.deepEqual((await episode.blame({ from: 6, to: 7 })).changes, []);
  const [branch] = await episode.branch(1, 7);
  assert.equal((await branch.grade()).reward, 1);
  await branch.close();
  assert.equal((await allResults(await rollout.retry({ tasks: ['service'] })))[0].reward, 1);
  assert.equal((await rollout.regrade()).changed, 0);
  await rollout.regrade({ tests: { tasks: [serviceTask] } });
  const [restored] = await json('episodes', 'ls', '--rollout', rollout.rolloutId);
  assert.deepEqual([restored.earlierRewards, restored.correctedTaskId], [[0, 1, 1], undefined]);
  assert.equal((await rollout.describe()).progress.meanReward, 0);
});

test('a closed episode branches and grades as an open one does, with what was last done to its sandbox', async () => {
  const episode = await client.reset(countingTask, { keep: 'all', checkpointEvery: 4, idleSeconds: 0 });
  for (const number of [1, 2, 3, 4, 5]) await count(episode, number);
  const { episodeId, sandboxId } = await episode.describe();
  assert.equal(await coppice('episodes', 'shell', episodeId, '--step', '4', 'echo $counted'), '1 2 3 4\n');
  await (await local.connect(sandboxId)).files.write('last', 'word');
  assert.deepEqual((await episode.close()).checkpoints, [0, 4, 5]);

  await assertBranchAt(episode, 4);
  assert.equal(await coppice('episodes', 'shell', episodeId, 'cat last'), 'word');
  assert.deepEqual(
    [(await episode.grade()).reward, (await episode.grade(4, { command: 'grep 4 log' })).reward],
    [0, 1],
  );
  await assert.rejects(episode.grade(3), {
    status: 409,
    message: 'Step 3 has no checkpoint. The nearest step that has one is 4',
  });
  await assert.rejects(episode.fork({ step: 6 }), { status: 400, message: /its last is 5/ });
  await assert.rejects(episode.step('true'), { status: 409 });
  await assert.rejects(episode.grade(4, { tasks: [correctedTask] }), { status: 400, message: /is named counting/ });
  await assert.rejects(episode.grade(4, { files: { '../x': '' } }), { status: 400 });
  assert.deepEqual((await episode.blame({ tests: { command: 'grep 2 log' } })).changes, [
    { step: 4, since: 0, before: 0, after: 1 },
  ]);
  assert.equal((await client.episodes({ tasks: ['counting'] })).total, 2);

  const unkept = await client.reset(countingTask);
  await unkept.close();
  await assert.rejects(unkept.branch(), {
    status: 409,
    message: /has ended: It was closed\. Its checkpoints were not kept/,
  });
});

test('a diff tells each kind of change, whatever the names and the tools of the guest', async () => {
  const setup =
    'mkdir d; cd d; for f in same gone mode binary; do echo a > $f; done; ln -s same link; head -c 70000 /dev/zero > big';
  const episode = await client.reset({ id: 'files', instruction: '', setup, verify: 'true' }, { keep: 'failed' });
  await episode.step(
    String.raw`cd d; echo a > same; rm gone; chmod 755 mode; printf '\0\0' > binary; ln -sf mode link; echo >> big; mkfifo pipe
    mkdir new; echo b > $'new/two\nlines'; echo c > $'\xff'; sudo rm /usr/bin/find /usr/bin/stat`,
  );
  await episode.step('mkdir -p many/deep; (cd many/deep; seq 2100 | xargs touch); echo b > same');
  await episode.close();
  const { files } = await episode.diff({ to: 1, path: '/home/user/d/' });
  assert.deepEqual(
    files.map(({ path, change, patch }) => [
      path.replace('/home/user/d/', ''),
      change,
      patch?.split('\n').slice(1).join(' '),
    ]),
    [
      ['big', 'changed', undefined],
      ['binary', 'changed', undefined],
      ['gone', 'removed', '-a'],
      ['link', 'changed', '-/home/user/d/same +/home/user/d/mode'],
      ['mode', 'changed', undefined],
      ['new', 'added', undefined],
      ['new/two\nlines', 'added', '+b'],
      ['pipe', 'added', undefined],
      ['\ufffd', 'added', undefined],
    ],
  );
  const many = await episode.diff({ from: 1, path: '/home' });
  assert.deepEqual([many.files.length, many.omitted, many.files.at(-1).path], [2000, 103, '/home/user/d/same']);
  await assert.rejects(episode.diff({ path: '/nowhere' }), { status: 400, message: /nothing to compare at .nowhere/ });
  assert.deepEqual(
    (await episode.diff({ path: '/bin' })).files.map(({ path }) => path),
    ['/usr/bin/find', '/usr/bin/stat'],
  );
});

test("a verifier's long output is shown whole, and a corrected file lies over the tests that the guest has", async () => {
  const setup = 'sudo mkdir -p /tests/unit; echo 1 | sudo tee /tests/a /tests/unit/a';
  const task = { id: 'long', instruction: '', setup, verify: 'seq 5000; cat /tests/a /tests/unit/a' };
  const episode = await client.reset(task, { keep: 'all' });
  assert.ok((await episode.grade()).output.length <= 1500);
  await episode.close();
  assert.match(await coppice('episodes', 'show', episode.episodeId), /│ 2500\n/);

  const file = join(local.dataDir, 'tests/unit/a');
  mkdirSync(dirname(file), { recursive: true });
  writeFileSync(file, '2\n');
  const flags = [episode.episodeId, '--test-file', file];
  assert.match((await json('episodes', 'grade', ...flags)).output, /\n2500\n[^]*\n5000\n1\n2\n$/);
  assert.match(await refusal('episodes', 'grade', ...flags, '--test-file', file), /both be .tests.unit.a/);
});

test('Ctrl-C stops a blame, and frees its sandboxes', async () => {
  const episode = await client.reset(countingTask, { keep: 'all' });
  await episode.close();
  const blaming = new Child(
    [...coppiceCommand, 'episodes', 'blame', episode.episodeId, '--verify', 'sleep 500'],
    local.variables,
  );
  await until('it grades', () => local.vms().some(({ sandboxId }) => sandboxId));
  await assert.rejects(episode.blame(), { status: 409, message: /running with other arguments/ });
  blaming.process.kill('SIGINT');
  await blaming.awaitOutput(/Grading checkpoints was stopped/);
  assert.equal((await episode.blame()).grades.length, 1);
});

test("a Harbor task's tests are corrected by a file or by its folder, and its shell has the task's user and variables", async () => {
  const toml = '[environment]\nmemory_mb = 512\nworkdir = "/srv"\n[environment.env]\nWORD = "it\'s"\n';
  const set = writeSet(join(local.dataDir, 'set'), {
    good: {},
    wrong: { 'task.toml': toml, 'tests/test.sh': `pytest\n${scoring('false')}` },
  });
  const rolloutId = (
    await coppice('rollout', set, '--policy', 'oracle', '--keep', 'failed', '--keep-for', '2H', '--detach')
  ).trim();
  const [good, wrong] = await allResults(client.rollout(rolloutId));
  assert.equal(good.keptUntil, undefined);
  assert.ok(Math.abs(Date.parse(wrong.keptUntil) - Date.now() - 7200_000) < 600_000);
  assert.match(
    await coppice('episodes', 'ls', '--rollout', rolloutId, '--warned'),
    /\n\w+ +wrong +completed +0 +1 +yes +The verifier seems not/,
  );
  assert.equal(
    await coppice('episodes', 'shell', wrong.episode, 'echo $WORD $PWD $(whoami) /don?'),
    "it's /srv root /done\n",
  );

  const file = join(local.dataDir, 'test.sh');
  writeFileSync(file, `\ufeff${scoring('test -e /done').replaceAll('\n', '\r\n')}`);
  assert.equal((await json('episodes', 'grade', wrong.episode, '--test-file', file)).reward, 1);
  writeSet(set, { wrong: { 'task.toml': toml } });
  assert.deepEqual(await json('rollout', 'regrade', rolloutId, '--tests', set), {
    regraded: 1,
    changed: 1,
    skipped: 1,
    failed: 0,
  });
  assert.deepEqual(
    (await allResults(client.rollout(rolloutId))).map(({ reward, warning }) => [reward, warning]),
    Array(2).fill([1, null]),
  );
});

test("regrading a tree corrects its nodes' means", async (t) => {
  const model = await startChatServer(({ outputs }) => ['echo 1 >> log', 'echo 3 >> log'][outputs.length]);
  t.after(model.stop);
  const request = { tasks: [countingTask], policy: model.policy, groupSize: 2, tree: { branchAt: 'random' } };
  const rollout = await client.startRollout({ ...request, episode: { keep: 'all' } });
  const means = async () =>
    (await allResults(rollout)).flatMap(({ nodes }) => nodes.map(({ meanReward }) => meanReward));
  assert.deepEqual(await means(), [0, 0]);
  await rollout.regrade({ tests: { command: 'grep 3 log' } });
  assert.deepEqual(await means(), [1, 1]);
});

test('a branch of a kept agent goes on by itself', async (t) => {
  const { policy } = await startModelFor(
    t,
    local,
    tinyAgent,
    ({ outputs }) => ['echo 1 >> log', 'echo 2 >> log'][outputs.length],
  );
  const episode = await client.reset(countingTask, { policy, keep: 'all' });
  await episode.awaitEnd();
  const { entries } = await episode.transcript();
  assert.deepEqual(
    entries.flatMap(({ step, calls }) => (step ? [[step, calls[0]?.command]] : [])),
    [
      [1, 'echo 1 >> log'],
      [2, 'echo 2 >> log'],
      [3, undefined],
    ],
  );
  const [branch] = await episode.branch(1, 1);
  const { grade, nextIndex, parent } = await branch.awaitEnd();
  assert.deepEqual([grade.reward, nextIndex, parent.step], [1, 3, 1]);
});

test('retry runs only what is named, or what never ran, and compare shows what came of it', async (t) => {
  let turn = 0;
  let isMended = false;
  const model = await startChatServer(({ instruction, outputs }) => {
    if (outputs.length > 0) return undefined;
    if (isMended || instruction.includes('easy')) return 'touch done';
    if (instruction.includes('stuck')) return silence;
    return ++turn === 1 ? 'touch done' : { status: 401 };
  });
  t.after(model.stop);
  const tasks = ['easy', 'flaky', 'stuck'].map((id) => ({ id, instruction: id, verify: 'test -e done' }));
  const first = await client.startRollout({ tasks, policy: model.policy, groupSize: 2, concurrency: 1, attempts: 1 });
  const { rolloutId } = first;
  await until(
    'the last has begun',
    () => model.requests.some(({ messages }) => messages[1].content.includes('stuck')),
    300_000,
  );
  assert.match(await refusal('rollout', 'retry', rolloutId), /is running; wait for its end/);
  assert.deepEqual(
    (await json('episodes', 'ls', '--rollout', rolloutId, '--open')).map(({ task, state }) => [task, state]),
    [['stuck', 'running']],
  );
  await first.cancel();
  await allResults(first);
  isMended = true;

  const retried = async (...flags) => {
    const id = (await coppice('rollout', 'retry', rolloutId, ...flags, '--detach')).trim();
    return [id, (await allResults(client.rollout(id))).map(({ task, reward }) => `${task} ${reward}`)];
  };
  const [second, results] = await retried();
  assert.deepEqual(results, ['flaky 1', 'stuck 1', 'stuck 1']);
  const { state, retryOf, progress } = await client.rollout(second).describe();
  assert.deepEqual([state, retryOf, progress.total], ['completed', rolloutId, 3]);
  assert.deepEqual((await retried('--outcome', 'Infrastructure-Error', '--whole-groups'))[1], ['flaky 1', 'flaky 1']);
  assert.match(
    await refusal('rollout', 'retry', rolloutId, '--failed', '--outcome', 'truncated'),
    /No episode .* matches/,
  );
  assert.match(await refusal('rollout', 'retry', rolloutId, '--task', 'nope'), /has no task named nope/);
  assert.match(await refusal('rollout', 'retry', second), /No episode .* lacks a reward/);
  assert.match(await refusal('rollout', 'regrade', second), /were not kept/);
  assert.match(
    await coppice('rollout', 'compare', rolloutId, second),
    /\nflaky +1\.000 +1\.000 +0\.000 +2, 1\neasy +1\.000 +- +- +2, 0\nstuck +- +1\.000 +- +0, 2\n/,
  );
});

test('errors have real line ends, and a mistyped command is no path', async () => {
  const tasks = join(local.dataDir, 'broken.jsonl');
  writeFileSync(
    tasks,
    JSON.stringify({ id: 'broken', instruction: '', setup: 'echo one; echo two; exit 1', verify: 'true' }),
  );
  assert.match(await refusal('rollout', tasks, '--policy', 'noop', '--attempts', '1'), /one\n {4}two\n/);
  assert.match(
    await refusal('rollout', 'shwo', 'abc'),
    /'shwo' is no command of `coppice rollout`.* Did you mean show\?/,
  );
  assert.match(await refusal('rollout', 'status'), /'status' is no command .* The commands are run, /);
  assert.match(await refusal('episodes', 'ls', '--outcome', 'bad'), /It must be completed, /);
});
