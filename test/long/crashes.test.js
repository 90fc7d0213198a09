import assert from 'node:assert/strict';
import { after, afterEach, before, test } from 'node:test';
import { crashPointNames } from '../../dist/host/crash-points.js';
import { addToCounter, sh, startCounter } from '../support/client.js';
import { areHostsEmulated } from '../support/fleet.js';
import { forkWithNoHint } from '../support/hints.js';
import { startOneHost } from '../support/one-host.js';
import { coppiceCommand, runToEnd } from '../support/processes.js';
import { until } from '../support/wait.js';

const needsUp = { skip: areHostsEmulated && 'SKIPPED: `coppice up` would have Temporal inside the emulated machine.' };

let local;
before(async () => (local = await startOneHost()));
afterEach(() => local.killAll());
after(() => local?.destroy());

async function countingSandbox(sum) {
  const sandbox = await local.create();
  const pid = await startCounter(sandbox);
  await addToCounter(sandbox, pid, sum);
  return { sandbox, pid };
}

test('SIGKILL of the API, either worker or Temporal loses no sandbox, and a command can be reattached', async () => {
  const { sandbox, pid } = await countingSandbox(0);
  for (const [index, name] of ['api', 'worker', 'host-local-1', 'temporal'].entries()) {
    await local.killAndAwaitRestart(name);
    await until('the API answers', () => local.call('GET', '/health').then(() => true));
    assert.equal(await addToCounter(await local.connect(sandbox.sandboxId), pid, 1), index + 1);
    assert.equal(await addToCounter((await local.fork(sandbox))[0], pid, 0), index + 1);
  }
  assert.deepEqual(
    [(await local.record(sandbox)).recoveryCount, (await local.call('GET', '/v2/sandboxes')).length],
    [0, 5],
  );
});

test('commands keep working while Temporal is down, even through an API that has just started', async () => {
  const { sandbox, pid } = await countingSandbox(1);
  // Stopped rather than killed, or the supervisor would have it back at once.
  const temporal = local.pidOf('temporal');
  process.kill(temporal, 'SIGSTOP');
  try {
    assert.equal(await addToCounter(sandbox, pid, 1), 2);
    await local.killAndAwaitRestart('api');
    await until('the API answers', () => local.call('GET', '/health').then(() => true));
    await sandbox.files.write('note', 'written');
    assert.equal(await sh(sandbox, 'cat note'), 'written');
  } finally {
    process.kill(temporal, 'SIGCONT');
  }
});

async function forkThroughCrashes(cluster, staysInPlace, fork = (sandbox) => cluster.fork(sandbox, 2)) {
  const sandbox = await cluster.create();
  // Two VMs never log the same microsecond, so a child's log leaves its source's at the instant of its birth.
  const ticker = 'mkfifo never; while :; do echo $EPOCHREALTIME >> /dev/shm/ticks; read -t 0.2 <> never; done';
  const ticksOf = async (each) => (await each.files.read('/dev/shm/ticks')).trim().split('\n');
  await (await sandbox.commands.run(ticker, { background: true, timeoutMs: 0 })).disconnect();
  await until('it ticks', () => sandbox.files.exists('/dev/shm/ticks'));
  const runningIds = async () => (await cluster.vms()).map(({ sandboxId }) => sandboxId).sort();
  const sourceVm = async () => (await cluster.vms()).find(({ sandboxId }) => sandboxId === sandbox.sandboxId);
  for (const point of crashPointNames) {
    const { vmId } = await sourceVm();
    await cluster.crashAt(point);
    const children = await fork(sandbox);
    assert.deepEqual(await cluster.pendingCrashes, [], `${point} was never reached`);
    const [first, second] = await Promise.all(children.map((child) => cluster.record(child)));
    const source = await cluster.record(sandbox);
    assert.deepEqual(
      [first.bornFrom, second.bornFrom, source.recoveryCount],
      [source.checkpoint.snapshotId, source.checkpoint.snapshotId, 0],
    );
    const logs = await Promise.all(children.map(ticksOf));
    const own = await until('the source runs on', async () => {
      const ticks = await ticksOf(sandbox);
      return logs.every((log) => !log.includes(ticks.at(-1))) && new Set(ticks);
    });
    const shared = logs.map((log) => log.filter((tick) => own.has(tick)).length);
    // One tick may have been read and not yet written.
    assert.ok(shared[0] > 0 && Math.abs(shared[0] - shared[1]) <= 1, `the children left after ${shared} ticks`);
    const expected = [sandbox, ...children].map(({ sandboxId }) => sandboxId).sort();
    await until('just these have VMs', async () => assert.deepEqual(await runningIds(), expected) ?? true);
    assert.equal((await sourceVm()).vmId === vmId, staysInPlace);
    const restored = (await cluster.vms()).filter((vm) => vm.vmId !== vmId);
    assert.deepEqual(new Set(restored.map(({ snapshotId }) => snapshotId)), new Set([first.bornFrom]));
    assert.deepEqual((await cluster.call('GET', '/v2/sandboxes')).map(({ sandboxID }) => sandboxID).sort(), expected);
    await Promise.all(children.map((child) => child.kill()));
  }
}

test('with the host worker killed at each phase of a fork, the call ends with exactly N children of one instant', () =>
  forkThroughCrashes(local, true));

// With a hint, most of those deaths come during the hint's capture.
test('the same holds when the hint is lost', () =>
  forkThroughCrashes(local, true, (sandbox) => forkWithNoHint(local, sandbox, 2)));

test('a source that ran on after a fork, and died with the worker, is reported as rolled back', async () => {
  const { sandbox, pid } = await countingSandbox(5);
  const [source] = await local.vms();
  await local.crashAt('capture-restored');
  const forking = forkWithNoHint(local, sandbox, 1);
  await until('the worker has died', async () => (await local.pendingCrashes).length === 0);
  await local.killVmm(source);
  const [child] = await forking;
  await until('it is recovered', async () => (await local.record(sandbox)).recoveryCount === 1);
  assert.deepEqual([await addToCounter(sandbox, pid, 0), await addToCounter(child, pid, 0)], [5, 5]);
});

test('a fork whose source moves to a new VMM ends with exactly N children too, at whichever phase the worker dies', async (t) => {
  const moving = await startOneHost({ COPPICE_IN_PLACE_MB: '0' });
  t.after(() => moving.destroy());
  await forkThroughCrashes(moving, false, (sandbox) => forkWithNoHint(moving, sandbox, 2));
});

test('a crash at any step of a resume keeps the snapshot, and the resume finishes', async () => {
  const { sandbox, pid } = await countingSandbox(7);
  for (const victim of ['vm-attached', 'vm-loaded', 'storage-local-1', 'worker']) {
    await local.call('POST', `/sandboxes/${sandbox.sandboxId}/pause?wait=local`);
    if (victim.startsWith('vm-')) await local.crashAt(victim);
    const resuming = local.request('POST', `/v2/sandboxes/${sandbox.sandboxId}/connect`);
    if (!victim.startsWith('vm-')) {
      await until('its VMM is starting', async () => (await local.vms()).length > 0);
      await local.killAndAwaitRestart(victim);
    }
    assert.equal((await resuming).status, 201);
    assert.equal(await addToCounter(sandbox, pid, 0), 7);
  }
});

test('killing the storage daemon loses no local snapshot, and its VMs are reported as lost', async () => {
  const paused = await countingSandbox(1);
  const saved = await countingSandbox(2);
  const unsaved = await countingSandbox(3);
  await local.call('POST', `/sandboxes/${paused.sandbox.sandboxId}/pause?wait=local`);
  const { snapshotID } = await local.call('POST', `/sandboxes/${saved.sandbox.sandboxId}/snapshots?wait=local`);
  const { checkpoint } = await local.record(saved.sandbox);
  await local.killAndAwaitRestart('storage-local-1');

  const failed = await until('it has failed', async () => (await local.record(unsaved.sandbox)).reason);
  assert.match(failed, /VM was lost: its VMM or the storage daemon died, and the sandbox has no saved checkpoint/);
  await assert.rejects(unsaved.sandbox.getInfo(), /not found/);
  assert.equal(await addToCounter(saved.sandbox, saved.pid, 0), 2);
  const [recovery] = (await local.record(saved.sandbox)).recoveries;
  assert.deepEqual([recovery.rolledBackTo, /VM was lost/.test(recovery.reason)], [checkpoint.takenAt, true]);
  assert.equal(await addToCounter(await local.connect(paused.sandbox.sandboxId), paused.pid, 0), 1);
  assert.equal(await addToCounter(await local.create({}, snapshotID), saved.pid, 0), 2);
});

test('a VMM that dies takes its sandbox back to its checkpoint', async () => {
  const { sandbox, pid } = await countingSandbox(1);
  await local.checkpoint(sandbox, 'local');
  await addToCounter(sandbox, pid, 1);
  for (const vm of await local.vms()) await local.killVmm(vm);
  await until('it is recovered', async () => (await local.record(sandbox)).recoveryCount === 1);
  assert.equal(await addToCounter(sandbox, pid, 0), 1);
});

test(
  'Ctrl-C pauses running sandboxes to disk and leaves no process, and the next start has them',
  needsUp,
  async () => {
    const { sandbox, pid } = await countingSandbox(9);
    const second = await runToEnd([...coppiceCommand, 'up', '--data-dir', local.dataDir, '--port', local.port + 20]);
    assert.deepEqual([second.status, /already running/.test(second.stderr)], [1, true]);
    const pids = ['api', 'worker', 'temporal', 'host-local-1', 'storage-local-1'].map((name) => local.pidOf(name));
    pids.push(...local.vms().map((vm) => vm.pid));
    assert.equal((await local.supervisor.kill('SIGINT')).status, 0);
    for (const gone of pids) {
      await until('the process is gone', () => assert.throws(() => process.kill(gone, 0)) ?? true, 5000);
    }

    const { stdout } = await runToEnd([...coppiceCommand, 'env', '--data-dir', local.dataDir]);
    assert.ok(local.supervisor.stdout.includes(stdout) && stdout.includes(`E2B_API_URL=${local.url}\n`));
    await local.up();
    assert.equal((await sandbox.getInfo()).state, 'paused');
    assert.equal(await addToCounter(await local.connect(sandbox.sandboxId), pid, 0), 9);
  },
);

test('if `up` itself is killed, the next one adopts the running VMs', needsUp, async () => {
  const { sandbox, pid } = await countingSandbox(4);
  const [before] = local.vms();
  await local.supervisor.kill();
  await local.up();
  assert.deepEqual([await addToCounter(sandbox, pid, 0), local.vms()], [4, [before]]);
});
