/** Pipes, sockets and devices in the folders that the command reads. A read of one would block the process, so each runs in another. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { mkdirSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:net';
import { join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { after, test } from 'node:test';
import { copyIn } from '../../dist/cli/sandbox/copy.js';
import { imageArchive } from '../../dist/client/templates/archives.js';
import { planDockerfile } from '../../dist/client/templates/plan.js';
import { Child, coppiceCommand, runToEnd, scratchFolder } from '../support/processes.js';
import { writeSet } from '../support/task-sets.js';
import { timeScale } from '../support/wait.js';

const scratch = scratchFolder();
after(() => rmSync(scratch, { recursive: true }));

function makePipe(...parts) {
  const path = join(...parts);
  rmSync(path, { force: true });
  execFileSync('mkfifo', [path]);
  return path;
}

function folderWith(name, files) {
  mkdirSync(join(scratch, name));
  for (const [file, content] of Object.entries(files)) writeFileSync(join(scratch, name, file), content);
  return join(scratch, name);
}

const feed = (t, pipe, text) => {
  const writer = new Child(['sh', '-c', 'printf %s "$1" > "$0"', pipe, text]);
  t.after(() => writer.kill());
};
const check = (path) =>
  runToEnd([...coppiceCommand, 'tasks', 'check', path], {}, { timeout: 30_000 * timeScale, killSignal: 'SIGKILL' });

test('a task is refused, with the name of the file that is not a regular one', async (t) => {
  const pipes = [
    ...['instruction.md', 'task.toml', 'tests/test.sh', 'tests/.harborignore', 'solution/extra'],
    ...['Dockerfile', '.dockerignore', 'Dockerfile.dockerignore'].map((name) => `environment/${name}`),
  ];
  const copying = { 'environment/Dockerfile': 'FROM debian\nCOPY . /app\n' };
  const names = [...pipes.keys(), 'device', 'link', 'socket', 'sound'];
  const set = writeSet(join(scratch, 'set'), Object.fromEntries(names.map((name) => [name, copying])));
  for (const [at, file] of pipes.entries()) makePipe(set, String(at), file);
  for (const file of ['device/instruction.md', 'link/tests/test.sh']) rmSync(join(set, file));
  symlinkSync('/dev/null', join(set, 'device/instruction.md'));
  symlinkSync(makePipe(set, 'link/pipe'), join(set, 'link/tests/test.sh'));
  // What is only in the build's context is left out.
  makePipe(set, 'socket/environment/pipe');
  const server = createServer().listen(join(set, 'socket/environment/s'));
  t.after(() => server.close());
  await once(server, 'listening');

  const { status, stdout } = await check(set);
  const expected = [
    ...pipes.map((file) => `${file.split('/').at(-1)} is a pipe`),
    ...['instruction.md is a device', 'tests/test.sh is a pipe', `accepted 2 of ${names.length}`],
  ];
  const lines = stdout.split('\n');
  assert.equal(status, 1);
  for (const [at, words] of expected.entries()) assert.ok(lines[at].includes(words), `${words} in ${stdout}`);
});

test('a list of tasks and a Dockerfile may be pipes if the user names them', async (t) => {
  const lines = makePipe(scratch, 'tasks.jsonl');
  feed(t, lines, JSON.stringify({ id: 'a', instruction: 'Act.', verify: 'true' }));
  assert.equal((await check(lines)).stdout, 'accepted 1 of 1\n');

  const context = folderWith('context', { '.dockerignore': 'ignored', kept: '' });
  const file = makePipe(context, 'named');
  makePipe(context, 'ignored');
  feed(t, file, 'FROM debian\nCOPY . /app\n');
  assert.equal((await planDockerfile(context, { guest: 'sandbox', file })).from, 'debian');
});

test('an image is refused if it, or a part of its layout, is a pipe', async () => {
  await assert.rejects(imageArchive(makePipe(scratch, 'image.tar')), /image\.tar is a pipe/);
  const layout = folderWith('layout', { 'oci-layout': '{}', 'index.json': '{}' });
  mkdirSync(join(layout, 'blobs'));
  makePipe(layout, 'blobs/layer');
  await assert.rejects(imageArchive(layout), /blobs\/layer is a pipe/);
});

test('a copy into a sandbox sends the rest of a folder, and names its pipe', async (t) => {
  const folder = folderWith('copied', { kept: '' });
  makePipe(folder, 'pipe');
  const complain = t.mock.method(console, 'error', () => {});
  let archive;
  const guest = { run: async function* () {}, write: async (_path, content) => (archive = await buffer(content)) };
  await copyIn(guest, folder, '/to', (content) => content);
  assert.match(complain.mock.calls[0].arguments[0], /copied\/pipe" is a pipe/);
  assert.equal(execFileSync('tar', ['-t'], { input: archive, encoding: 'utf8' }), './\n./kept\n');
});
