/** Hints that no call follows, or that are wrong. Each must cost only time. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { readdirSync } from 'node:fs';
import { createServer } from 'node:net';
import { availableParallelism } from 'node:os';
import { after, afterEach, before, test } from 'node:test';
import { childIdsOf } from '../../dist/domain/sandbox/sandbox.js';
import { sh } from '../support/client.js';
import { outsideAddress } from '../support/emulated-host.js';
import { callWithNoHint, forkWithNoHint, hostClientOf, resumeHintOf, sendHint, wasHinted } from '../support/hints.js';
import { requireIsolation } from '../support/isolate.js';
import { Local } from '../support/local.js';
import { signalIfAlive } from '../support/processes.js';
import { sleep, until } from '../support/wait.js';
import { reachable } from '../support/world.js';

const port = 8080;
const listener = `${outsideAddress}:${port}`;
let local;
let connections = 0;
before(async () => {
  requireIsolation();
  execFileSync('ip', ['address', 'add', outsideAddress, 'dev', 'lo']);
  const server = createServer((socket) => {
    connections++;
    socket
      .on('error', () => {})
      .unref()
      .pipe(socket);
  });
  await once(server.listen(port, '0.0.0.0').unref(), 'listening');
  local = await Local.start({ COPPICE_NETWORK_ALLOW: listener });
});
afterEach(async () => {
  await local.killAll();
  await noVmIsLeft();
});
after(() => local?.destroy());

const noVmIsLeft = () => until('no VM is left', () => local.vms().length === 0);

const resumeWithNoHint = (sandbox) => callWithNoHint(local, sandbox, 'connect');

/** Returns the fork's id, once its child has been loaded. */
async function hintFork({ sandboxId }) {
  const operationId = randomBytes(9).toString('hex');
  const count = local.vms().length;
  await sendHint(local, 'local-1', { kind: 'fork', sandboxId, childIds: childIdsOf(operationId, 1) });
  await until('its child is there', () => local.vms().length > count);
  return operationId;
}

async function pause(sandbox) {
  await sandbox.pause();
  await noVmIsLeft();
  return (await resumeHintOf(local, sandbox)).hint;
}

async function load(hint) {
  await sendHint(local, 'local-1', hint);
  return until('the hinted VM is there', () => local.vms().find(({ pid }) => pid));
}

test('a hinted VM runs nothing, is removed if nobody adopts it, and leaves the sandbox whole', async () => {
  const sandbox = await local.create();
  const calling = `for _ in $(seq 100000); do : </dev/tcp/${outsideAddress}/${port}; sleep 0.05; done`;
  await (await sandbox.commands.run(calling, { background: true, timeoutMs: 0 })).disconnect();
  await until('the guest calls out', () => connections > 2);
  const hint = await pause(sandbox);
  const before = connections;
  await load(hint);
  await noVmIsLeft();
  assert.equal(connections, before);
  assert.equal((await local.record(sandbox)).state, 'paused');
  await local.connect(sandbox.sandboxId);
  await until('the guest calls out again', () => connections > before + 2);
});

test('the VM of an earlier pause is not adopted', async () => {
  const sandbox = await local.create();
  await sh(sandbox, 'echo old > /tmp/note');
  // A name keeps the old snapshot, so that the hint can be acted on.
  const { snapshotId: name } = await sandbox.createSnapshot();
  const { snapshotId } = (await local.record(sandbox, 'durable')).checkpoint;
  await sh(sandbox, 'echo new > /tmp/note');
  await load({ ...(await pause(sandbox)), snapshotId });
  await resumeWithNoHint(sandbox);
  assert.equal(await sh(sandbox, 'cat /tmp/note'), 'new');
  await local.call('DELETE', `/templates/${name.split(':')[0]}`);
});

test("a hint's rules never take the place of the sandbox's", async () => {
  const sandbox = await local.create({ allowInternetAccess: false });
  await load(await pause(sandbox));
  await resumeWithNoHint(sandbox);
  assert.deepEqual([await wasHinted(local, sandbox), await reachable(sandbox, [listener])], [false, []]);
});

test('a hinted VM that has died, or whose worker has, is replaced', async () => {
  const sandbox = await local.create();
  await sh(sandbox, 'echo kept > /tmp/note');
  for (const harm of [({ pid }) => signalIfAlive(pid), () => local.killAndAwaitRestart('host-local-1')]) {
    const vm = await load(await pause(sandbox));
    await sleep(500);
    await harm(vm);
    await resumeWithNoHint(sandbox);
    assert.equal(await sh(sandbox, 'cat /tmp/note'), 'kept');
    assert.equal((await local.record(sandbox)).recoveries.length, 0);
    await until('only its own VM is left', () => local.vms().length === 1);
  }
});

test('a flood of hints, some for snapshots that do not exist, loads a bounded number of VMs', async () => {
  const sandbox = await local.create();
  const hint = await pause(sandbox);
  const limit = 16 * availableParallelism();
  let most = 0;
  const watch = setInterval(() => (most = Math.max(most, local.vms().length)), 20);
  await sendHint(local, 'local-1', { ...hint, sandboxId: 'ghost', snapshotId: 'missing' });
  for (let count = 0; count < 2 * limit; count++) await sendHint(local, 'local-1', { ...hint, sandboxId: `n${count}` });
  await until('some are loaded', () => most > 1);
  await noVmIsLeft().finally(() => clearInterval(watch));
  assert.ok(most <= limit, `${most} VMs`);
  assert.equal(await sh(await local.connect(sandbox.sandboxId), 'echo fine'), 'fine');
});

test("a fork's hint that no call follows changes no checkpoint, and leaves nothing", async () => {
  const sandbox = await local.create();
  await sh(sandbox, 'echo saved > /tmp/note');
  const { checkpoint } = await local.checkpoint(sandbox);
  await sh(sandbox, 'echo later > /tmp/note');
  await hintFork(sandbox);
  await until('the child has gone', () => local.vms().length === 1);
  await until('the snapshot has gone', () => !readdirSync(local.paths.pins).some((name) => name.startsWith('hinted')));
  assert.equal(await sh(sandbox, 'cat /tmp/note'), 'later');
  assert.deepEqual((await local.record(sandbox, 'durable')).checkpoint, { ...checkpoint, level: 'durable' });
  await until('nothing awaits an upload', async () => {
    const [host] = await local.call('GET', '/coppice/v1/hosts');
    return host.snapshotsNotDurable === 0;
  });
});

test("a fork's hint leaves a source that has much dirty in its VMM, and the fork then moves it", async () => {
  const sandbox = await local.create();
  await sh(sandbox, 'dd if=/dev/zero of=/dev/shm/dirty bs=1M count=140');
  const before = local.vms();
  await sendHint(local, 'local-1', { kind: 'fork', sandboxId: sandbox.sandboxId, childIds: ['nobody00'] });
  await sleep(1500);
  assert.deepEqual([await sh(sandbox, 'echo fine'), local.vms()], ['fine', before]);
  const [child] = await local.fork(sandbox);
  for (const each of [sandbox, child]) assert.equal(await sh(each, 'wc -c < /dev/shm/dirty'), `${140 << 20}`);
  await until('its first VMM has gone', () => local.vms().every(({ vmId }) => vmId !== before[0].vmId));
});

test("a fork does not adopt its hint's snapshot once the source has been rolled back", async () => {
  const sandbox = await local.create();
  await sh(sandbox, 'echo saved > /tmp/note');
  await local.checkpoint(sandbox, 'local');
  await sh(sandbox, 'echo lost > /tmp/note');
  const operationId = await hintFork(sandbox);
  signalIfAlive(local.vms().find(({ sandboxId }) => sandboxId === sandbox.sandboxId).pid);
  await until('it is recovered', async () => (await local.record(sandbox)).recoveryCount === 1);
  const [child] = await forkWithNoHint(local, sandbox, 1, operationId);
  assert.equal(await sh(child, 'cat /tmp/note'), 'saved');
});

test("a fork adopts its own hint's snapshot, but not another's, nor one that a checkpoint or a restore has overtaken", async () => {
  const sandbox = await local.create();
  const cases = [
    ['before', (operationId) => operationId],
    ['after', () => 'anotherfork'],
    ['after', (operationId) => local.checkpoint(sandbox, 'held').then(() => operationId)],
    ['after', (operationId) => sandbox.pause().then(() => resumeWithNoHint(sandbox).then(() => operationId))],
  ];
  for (const [expected, meanwhile] of cases) {
    await sh(sandbox, 'echo before > /tmp/note');
    const hintedId = await hintFork(sandbox);
    await sh(sandbox, 'echo after > /tmp/note');
    const [child] = await forkWithNoHint(local, sandbox, 1, await meanwhile(hintedId));
    assert.deepEqual(
      [await sh(child, 'cat /tmp/note'), await wasHinted(local, child)],
      [expected, expected === 'before'],
    );
    assert.equal(await sh(sandbox, 'cat /tmp/note'), 'after');
    assert.equal((await local.record(child, 'durable')).checkpoint.level, 'durable');
    await child.kill();
    await until('only the source is left', () => local.vms().length === 1);
  }
});

test("a worker that dies as a fork adopts its hint's snapshot finishes that fork", async () => {
  const sandbox = await local.create();
  await sh(sandbox, 'echo before > /tmp/note');
  const operationId = await hintFork(sandbox);
  await sh(sandbox, 'echo after > /tmp/note');
  local.crashAt('capture-begun');
  const [child] = await forkWithNoHint(local, sandbox, 1, operationId);
  assert.deepEqual(local.pendingCrashes, []);
  assert.deepEqual([await sh(child, 'cat /tmp/note'), await sh(sandbox, 'cat /tmp/note')], ['before', 'after']);
  assert.equal((await local.record(sandbox)).recoveries.length, 0);
});

test("a host names a child's source, and an id that is only shaped like a child's is not found", async () => {
  const source = await local.create();
  const [child] = await local.fork(source);
  assert.equal(await hostClientOf(local).query('local-1', `/parent/${child.sandboxId}`), source.sandboxId);
  const { status } = await local.request('GET', `/sandboxes/${child.sandboxId.slice(0, -2)}99`);
  assert.equal(status, 404);
});
