/** What a VMM needs of its surroundings lasts without the worker. Small programs stand in for the VMM, in the real jail. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { createReadStream, existsSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { constants } from 'node:os';
import { join } from 'node:path';
import { test } from 'node:test';
import { statOf } from '../../dist/domain/process/stat.js';
import { within } from '../../dist/domain/async.js';
import { isGuestsDoing } from '../../dist/domain/sandbox/faults.js';
import { findOnPath } from '../../dist/host/find-on-path.js';
import { connectTo } from '../../dist/host/vmm/jail.js';
import { lastWordsOf, startVmm } from '../../dist/host/vmm/process.js';
import { qemuProgram } from '../../dist/host/vmm/qemu.js';
import { withQmp } from '../../dist/host/vmm/qmp.js';
import { nativeBuildDirectory } from '../../dist/native/addon.js';
import { pidOfVm, signalVm } from '../../dist/storage/vm-process.js';
import { repository, runToEnd, scratchFolder } from '../support/processes.js';
import { sleep, timeScale, until } from '../support/wait.js';

const jailed = (...command) => [join(nativeBuildDirectory, 'jail'), 'run', ...command];
const onceTold = (script) =>
  jailed('/bin/sh', '-c', `for _ in $(seq 6000); do [ -e go ] && break; sleep 0.02; done; ${script}`);
const tell = (folder) => writeFileSync(join(folder, 'go'), '');

function vmFolder(t) {
  const folder = scratchFolder();
  t.after(() => {
    signalVm(folder, 'SIGKILL');
    rmSync(folder, { recursive: true, maxRetries: 3 });
  });
  return folder;
}

/** The worker has a descriptor that its children would inherit. */
async function startAndDie(folder, command) {
  const worker = `const { startVmm } = await import(process.argv[1]);
    await startVmm(process.argv[2], JSON.parse(process.argv[3]));
    process.kill(process.pid, 'SIGKILL');`;
  const node = [process.execPath, '--input-type=module', '-e', worker, join(repository, 'dist/host/vmm/process.js')];
  await runToEnd(['sh', '-c', 'exec "$@" 99</dev/null', 'sh', ...node, folder, JSON.stringify(command)]);
  return until('the VMM runs', () => pidOfVm(folder));
}

async function wordsAtExit(folder) {
  await until('the VMM has exited', () => existsSync(join(folder, 'pid')) && !pidOfVm(folder));
  return lastWordsOf(folder);
}

test('after its worker is killed, a VMM can still write, and its last words and its status are kept', async (t) => {
  const folder = vmFolder(t);
  await startAndDie(folder, onceTold('echo out; echo error >&2; exit 3'));
  tell(folder);
  assert.equal(await wordsAtExit(folder), 'out\nerror\nThe VMM exited with 3.');
});

test("with no worker, a guest's own end is still told from a VMM that was killed", async (t) => {
  for (const [script, words, isGuests] of [
    ['echo terminating on signal', /panicked\.$/, true],
    ['echo terminating on signal 15 >&2', /ended by a signal\.$/, false],
    ['kill -KILL $$', /ended by SIGKILL\.$/, false],
  ]) {
    const folder = vmFolder(t);
    await startAndDie(folder, onceTold(script));
    tell(folder);
    const said = await wordsAtExit(folder);
    assert.match(said, words);
    assert.equal(isGuestsDoing(said), isGuests);
  }
});

test("a VMM has none of its worker's descriptors, and is not in its session", async (t) => {
  const folder = vmFolder(t);
  const pid = await startAndDie(folder, jailed('/bin/sleep', '120'));
  await until(
    'it has started',
    () => statOf(pid)[0] === 'S' && readFileSync(`/proc/${pid}/comm`, 'utf8') === 'sleep\n',
  );
  assert.deepEqual(readdirSync(`/proc/${pid}/fd`), ['0', '1', '2']);
  assert.notEqual(statOf(pid)[3], statOf(process.pid)[3]);
});

test('a VMM that never stops talking fills no disk, and is heard to the end', async (t) => {
  const folder = vmFolder(t);
  const flood = `const say = (data) => { try { return fs.writeSync(1, data); } catch (e) { if (e.code !== 'EAGAIN') throw e; return 0; } };
    const noise = Buffer.alloc(1 << 16, 'x');
    for (let said = 0; said < 18 << 20;) said += say(noise);
    while (!say('the end'));`;
  await startVmm(folder, jailed(process.execPath, '-e', flood));
  assert.match(await wordsAtExit(folder), /^x{1000,}the endThe guest shut down/);
  for (const name of readdirSync(folder)) assert.ok(statSync(join(folder, name)).size <= 4096, name);
});

test('with nobody at all to read it, output neither ends a VMM nor makes it wait', async (t) => {
  const folder = vmFolder(t);
  const witness = await startVmm(
    folder,
    onceTold('for _ in $(seq 50000); do echo noise; echo noise >&2; done; : > done'),
  );
  await until('the VMM runs', () => pidOfVm(folder));
  process.kill(witness.pid, 'SIGKILL');
  assert.equal(await within(30_000 * timeScale, 'Its exit', witness.exit), constants.signals.SIGKILL);
  tell(folder);
  await until('it has said everything', () => existsSync(join(folder, 'done')), 10_000);
});

const withoutQemu = !findOnPath(qemuProgram) && 'SKIPPED: QEMU is not installed';

test("QEMU's answer to a dead worker is not taken for the next one's", { skip: withoutQemu }, async (t) => {
  const folder = vmFolder(t);
  const [control, slow] = ['control', 'slow'].map((name) => join(folder, name));
  execFileSync('mkfifo', [slow]);
  const options = ['-M', 'none', '-nodefaults', '-display', 'none', '-S', '-qmp', 'unix:control,server=on,wait=off'];
  await startVmm(folder, jailed(findOnPath(qemuProgram), ...options));
  const waitMs = 30_000 * timeScale;

  const first = await until('QEMU listens', () => connectTo(control));
  await withQmp(first, waitMs, async (qmp) => {
    qmp('pmemsave', { val: 0, size: 0, filename: 'slow' }).catch(() => {});
    await until('it waits for the FIFO', () => /partner|fifo/.test(readFileSync(`/proc/${pidOfVm(folder)}/wchan`)));
    await new Promise((resolve) => first.write('{"execute": "half a comm', resolve));
  });

  const status = withQmp(await connectTo(control), waitMs, (qmp) => qmp('query-status'));
  await sleep(300);
  createReadStream(slow).resume();
  assert.equal((await status).running, false);
});
