/** What the server makes of an uploaded set of tasks, before anything is sent. */
import assert from 'node:assert/strict';
import { existsSync, mkdirSync, readdirSync, realpathSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { after, test } from 'node:test';
import { gunzipSync, gzipSync } from 'node:zlib';
import { linkTextOf } from '../../dist/client/links.js';
import { templateNameOf } from '../../dist/client/tasks/recipe.js';
import { readTasks } from '../../dist/client/tasks/tasks.js';
import { metadataBytes } from '../../dist/domain/rl/task-metadata.js';
import { addUnpacked } from '../../dist/workers/task-sets/add.js';
import { unpack } from '../../dist/workers/task-sets/unpack.js';
import { scratchFolder } from '../support/processes.js';
import { archiveOf, packSet } from '../support/set-archives.js';
import { writeSet } from '../support/task-sets.js';

const scratch = realpathSync(scratchFolder());
after(() => rmSync(scratch, { recursive: true }));

let made = 0;
const newPath = () => join(scratch, String(made++));
const outside = writeSet(newPath(), { task: {} });
const link = (linkpath, type = 'SymbolicLink') => ({ type, linkpath });
const requestOf = (task) => task.request({ template: templateNameOf, files: (folder) => folder.pack() });

async function unpacked(archive, limits) {
  const folder = newPath();
  mkdirSync(folder);
  await unpack(Readable.from([archive]), folder, limits);
  return folder;
}

test('a bad archive is refused by its cause, and writes nothing outside its folder', async () => {
  const whole = archiveOf([['source/a/file', 'x'.repeat(2000)]]);
  const cases = [
    [/may hold only/, archiveOf([[`${outside}/new`, 'x']])],
    [/may hold only/, archiveOf([['source/../../0/new', 'x']])],
    [/may hold only/, archiveOf([['source/a/twin', link('../0/task/task.toml', 'Link')]])],
    [
      /source\/a\/out is in the archive twice, or lies under/,
      archiveOf([
        ['source/a/out', link(outside)],
        ['source/a/out/new', 'x'],
      ]),
    ],
    [
      /source\/a\/out is in the archive twice, or lies under/,
      archiveOf([
        ['source/a/out', link(outside)],
        ['source/a/out/new', link('x')],
      ]),
    ],
    [
      /hard link to no earlier file/,
      archiveOf([
        ['source/a/out', link(outside)],
        ['source/a/b', link('source/a/out/task/task.toml', 'Link')],
      ]),
    ],
    [/source\/a is a SymbolicLink/, archiveOf([['source/a', link(outside)]])],
    [/options.json is a SymbolicLink/, archiveOf([['options.json', link(`${outside}/task/task.toml`)]])],
    [/source\/a\/b is a FIFO/, archiveOf([['source/a/b', { type: 'FIFO' }]])],
    [/at most 4 entries/, archiveOf(Array.from('abcde', (name) => [`source/a/${name}`, '']))],
    [/at most 100000 bytes/, gzipSync(archiveOf([['source/a', 'x'.repeat(100_001)]]))],
    [/at most 100000 bytes/, Buffer.concat([whole, Buffer.alloc(100_000)])],
    [/options.json may have at most 10 bytes/, archiveOf([['options.json', '{"nTasks": 1}']])],
    [/not a whole tar archive/, whole.subarray(0, 1024)],
    [/not a whole tar archive/, whole.subarray(0, -1024)],
    [/not a whole tar archive/, gzipSync(whole).subarray(0, 40)],
    [/not a whole tar archive/, Buffer.from('{"id": 1}\n'.repeat(100))],
    [/not a whole tar archive/, Buffer.of()],
  ];
  for (const [message, archive] of cases) {
    const limits = { bytes: 100_000, entries: 4, optionsBytes: 10 };
    await assert.rejects(unpacked(archive, limits), { type: 'BadRequest', message });
  }
  assert.deepEqual(readdirSync(outside), ['task']);
});

test('whatever links lead through whichever others, each keeps its text and none can be followed out', async () => {
  const parts = ['..', '.', 'a', 'b', 'd'];
  const texts = parts.flatMap((one) => [one, ...parts.flatMap((two) => [`${one}/${two}`, `${one}/${two}/..`])]);
  let followed = 0;
  for (const first of ['..', '.', '../..', 'b', '../b', '/', '%2F/%25/..']) {
    const links = [
      ['d/a', first],
      ['a', 'd/a'],
      ['b', '.'],
      ['d/b', '../a'],
      ...texts.flatMap((text, at) => [
        [`l${at}`, text],
        [`d/l${at}`, text],
      ]),
    ];
    const top = join(
      await unpacked(archiveOf(links.map(([path, text]) => [`source/set/${path}`, link(text)]))),
      'source/set',
    );
    for (const [path, text] of links) {
      assert.equal(linkTextOf(join(top, path)), text);
      if (!existsSync(join(top, path))) continue;
      followed++;
      assert.ok(
        `${realpathSync.native(join(top, path))}/`.startsWith(`${top}/`),
        `${path} -> ${text}, with d/a -> ${first}`,
      );
    }
  }
  assert.ok(followed > 100);
});

test('a task that needs a link that leaves the upload is refused, by the path that its caller knows', async () => {
  const needed = [
    '',
    'task.toml',
    'instruction.md',
    'environment',
    'environment/Dockerfile',
    'environment/.dockerignore',
    'environment/Dockerfile.dockerignore',
    'tests',
    'tests/test.sh',
    'tests/.harborignore',
    'solution',
  ];
  for (const name of needed) {
    const set = writeSet(newPath(), { task: {} });
    rmSync(join(set, 'task', name), { recursive: true, force: true });
    symlinkSync(join(outside, 'task', name), join(set, 'task', name));
    const folder = await unpacked(await packSet(set, { path: 'my/set' }));
    await assert.rejects(addUnpacked(undefined, folder), ({ type, message }) => {
      assert.equal(type, 'BadRequest');
      assert.match(message, /\n {2}my\/set\/task: .*link that leaves/, name);
      return !message.includes(scratch);
    });
  }
});

test("no image's name or COPY reaches the server's files", async () => {
  const sent = [];
  const api = {
    patiently: (call) => call(),
    async call(method, path, body) {
      if (path.includes('/aliases/')) return undefined;
      sent.push(JSON.stringify(body ?? ''));
      return { templateID: 't', buildID: 'b', names: [], tags: [], present: false, taskId: 'id' };
    },
    async upload(method, target, content) {
      sent.push(String(gunzipSync(await buffer(content))));
      return { id: 'id' };
    },
  };
  const secret = join(outside, 'task/instruction.md');
  const dockerfiles = [
    `FROM ${secret}`,
    `FROM a\nCOPY --from=${secret} a a`,
    `FROM a\nCOPY ${'../'.repeat(20)}${secret} out/task/instruction.md /`,
  ];
  const set = writeSet(newPath(), {
    image: { 'task.toml': `[environment]\ndocker_image = "${secret}"` },
    ...dockerfiles.map((text) => ({ 'environment/Dockerfile': text, 'instruction.md': 'Own.' })),
  });
  symlinkSync(outside, join(set, '2/environment/out'));
  const folder = await unpacked(await packSet(set, { skipInvalid: true, deferBuilds: true }));
  const { tasks, skipped } = await addUnpacked(api, folder);
  assert.equal(tasks.length, 3);
  assert.match(skipped[0].message, /Invalid image name/);
  assert.ok(
    sent.some((text) => text.includes(`${outside}\0`)),
    'the link is sent as a link',
  );
  assert.ok(!sent.some((text) => text.includes('Make /done.')));
});

test("variables are the caller's alone, and a bad option is named", async () => {
  const set = writeSet(newPath(), { task: { 'task.toml': '[verifier.env]\nA = "${PATH}"' } });
  const add = async (options) => addUnpacked(undefined, await unpacked(await packSet(set, options)));
  await assert.rejects(add({}), /verifier.env.A: set the variable PATH/);
  await assert.rejects(add({ nTasks: 0 }), /options.json: nTasks: /);
  await assert.rejects(add({ purpose: 'check' }), /options.json: .*purpose/);
});

test('an unpacked set gives the same requests, with links and long names, for either builder', async () => {
  const long = `environment/data/${'é'.repeat(100)}`;
  const dockerfile = 'FROM localhost/coppice/base\nCOPY data /data\n';
  const set = writeSet(join(newPath(), 'set'), { task: { 'environment/Dockerfile': dockerfile, [long]: 'x' } });
  symlinkSync('/usr/bin/python3', join(set, 'task/environment/data/python'));
  symlinkSync('../instruction.md', join(set, 'task/tests/instruction'));
  symlinkSync('task', join(set, 'again'));
  const copy = join(await unpacked(gzipSync(await packSet(set))), 'source/set');
  for (const builder of ['quick', 'buildkit']) {
    const requestsAt = async (path) => Promise.all((await readTasks(path, { builder })).map(requestOf));
    assert.deepEqual(await requestsAt(copy), await requestsAt(set));
  }
});

test('metadata is kept as plain JSON, and what does not fit is named', async () => {
  const odd = 'day = 2020-01-02\nbig = 9007199254740993\nfar = inf\n"a b" = [{c = 1.5}]\n__proto__ = 1';
  const set = writeSet(newPath(), {
    empty: { 'task.toml': '[metadata]' },
    large: { 'task.toml': `[metadata]\nkept = 1\npatch = "${'x'.repeat(metadataBytes)}"` },
    odd: { 'task.toml': `[metadata]\n${odd}` },
  });
  const file = newPath();
  const lines = ['text', [0], 'x'.repeat(metadataBytes)].map((metadata, id) => ({
    id,
    instruction: '',
    verify: 'true',
    metadata,
  }));
  writeFileSync(file, lines.map((line) => JSON.stringify(line)).join('\n'));
  const tasks = [...(await readTasks(set)), ...(await readTasks(file))];
  assert.deepEqual(await Promise.all(tasks.map(async (task) => (await requestOf(task)).metadata)), [
    undefined,
    { kept: 1 },
    { day: '2020-01-02', big: '9007199254740993', far: 'Infinity', 'a b': [{ c: 1.5 }] },
    'text',
    [0],
    undefined,
  ]);
  assert.deepEqual(
    tasks.flatMap(({ notes }) => notes),
    [
      'its metadata has more than 64 KiB, so these keys are left out: patch',
      'its metadata has more than 64 KiB, and is left out',
    ],
  );
});
