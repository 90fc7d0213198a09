/** POST /coppice/v1/task-sets on a real cluster. test/unit/uploaded-sets.test.js has the archives that it refuses. */
import assert from 'node:assert/strict';
import { chmodSync, linkSync, mkdirSync, readdirSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { request } from 'node:http';
import { join } from 'node:path';
import { after, before, test } from 'node:test';
import { Local } from '../support/local.js';
import { scratchFolder } from '../support/processes.js';
import { rlClient } from '../support/rl.js';
import { packSet } from '../support/set-archives.js';
import { scoring, writeSet } from '../support/task-sets.js';
import { until } from '../support/wait.js';

const temporary = scratchFolder();
let local;
let coppice;
before(async () => {
  local = await Local.start({ TMPDIR: temporary, OF_THE_SERVER: 'secret' });
  coppice = rlClient(local);
});
after(async () => {
  await local?.destroy();
  rmSync(temporary, { recursive: true });
});

const setOf = (name, tasks) => writeSet(join(local.dataDir, 'sets', name), tasks);
const leftOver = () => readdirSync(temporary).filter((name) => name.startsWith('coppice-task-set-'));
const route = () => `${local.url}/coppice/v1/task-sets`;
const posting = () => ({ method: 'POST', headers: { 'x-api-key': local.options.apiKey } });

async function upload(path, options) {
  const response = await fetch(route(), { ...posting(), body: await packSet(path, options) });
  const answer = { status: response.status, ...(await response.json()) };
  assert.deepEqual(leftOver(), []);
  return answer;
}

const idsOf = (tasks) => tasks.map(({ taskId, name }) => ({ taskId, name }));

test('an uploaded set is built, runs as written, and has the ids that the client gives it', async () => {
  const intact = ['test "$(readlink /data/shell)" = /bin/sh', 'test "$GIVEN/$OTHER" = mine/none', 'test -e /data/twin'];
  const set = setOf('good', {
    one: {
      'task.toml': [
        '[metadata]\nday = 2020-01-02\n[environment]\nmemory_mb = 512',
        '[verifier.env]\nGIVEN = "${OF_THE_CALLER}"\nOTHER = "${OF_THE_SERVER:-none}"',
      ].join('\n'),
      'environment/Dockerfile': 'FROM localhost/coppice/base\nUSER root\nCOPY data /data\n',
      'environment/data/file': 'x',
      'tests/test.sh': scoring(intact.join(' && ')).replaceAll('\n', '\r\n'),
    },
    refused: { 'task.toml': '[environment]\ngpus = 1' },
  });
  const data = join(set, 'one/environment/data');
  symlinkSync('/bin/sh', join(data, 'shell'));
  linkSync(join(data, 'file'), join(data, 'twin'));
  chmodSync(data, 0o555);

  const options = { path: 'my/set', skipInvalid: true, variables: { OF_THE_CALLER: 'mine' } };
  const answer = await upload(set, options);
  assert.equal(answer.status, 200, answer.message);
  assert.equal(answer.tasks[0].instruction, 'Make /done.\n');
  assert.match(JSON.stringify(answer.skipped), /^\[{"where":"my\/set\/refused","message":".*GPUs"}\]$/);
  assert.match(JSON.stringify(answer.notes), /^\[{"where":"my\/set\/one","message":".*Windows/);

  const episode = await coppice.reset(answer.tasks[0].taskId);
  assert.equal((await episode.grade()).reward, 1);
  await episode.close();

  assert.deepEqual(await upload(set, options), answer);
  process.env.OF_THE_CALLER = 'mine';
  assert.deepEqual(await coppice.addTasks(set, { skipInvalid: true }), idsOf(answer.tasks));
});

test('a JSON Lines file has the ids that the client gives it, whatever its metadata', async () => {
  const file = join(local.dataDir, 'light.jsonl');
  const metadata = ['{"a": 1}', `{"big": "${'x'.repeat(3 << 20)}", "a": 1}`, '{"__proto__": 1, "\\ud800": "\\ud800"}'];
  const lines = metadata.map((text, id) => `{"id": ${id}, "instruction": "x", "verify": "true", "metadata": ${text}}`);
  writeFileSync(file, `\ufeff${lines.join('\r\n\r\n')}`);
  const { tasks, notes, message } = await upload(file);
  assert.equal(tasks?.length, 3, message);
  assert.deepEqual(idsOf(tasks), await coppice.addTasks(file));
  assert.match(`${notes[0].where}: ${notes[0].message}`, /^light.jsonl, line 3: .* left out: big$/);
});

test('a failed build gives its cause, unless it is deferred', async () => {
  const set = setOf('bad', { a: { 'environment/Dockerfile': 'FROM localhost/coppice/base\nRUN echo why; exit 3\n' } });
  const { status, message } = await upload(set, { path: '.' });
  assert.equal(status, 400);
  assert.match(message, /^1 of 1 task\(s\) could not be added:\n {2}a: [^]*why/);
  assert.equal((await upload(set, { deferBuilds: true })).tasks.length, 1);
});

test('nothing is left of an upload whose caller has gone, or whose server has died', async () => {
  const body = await packSet(setOf('cut', { a: {} }));
  for (const interrupt of [(call) => call.destroy(), () => local.killAndAwaitRestart('api')]) {
    const call = request(route(), posting()).on('error', () => {});
    call.write(body.subarray(0, 4096));
    await until('it is being unpacked', () => leftOver().some((name) => readdirSync(join(temporary, name)).length > 0));
    await interrupt(call);
    await until('its folder is gone', () => leftOver().length === 0);
  }
  mkdirSync(join(temporary, `coppice-task-set-${local.pidOf('api')}-killed/source`), { recursive: true });
  await local.killAndAwaitRestart('api');
  await until('the next server has removed it', () => leftOver().length === 0, 120_000);
});
