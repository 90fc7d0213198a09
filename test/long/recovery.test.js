/** Hosts in separate network namespaces, sharing only Temporal and a real S3 server. */
import assert from 'node:assert/strict';
import { after, afterEach, before, describe, test } from 'node:test';
import { addToCounter, sh, startCounter } from '../support/client.js';
import { watchForLiveCopies } from '../support/copies.js';
import { Fleet } from '../support/fleet.js';
import { coppiceCommand, runToEnd } from '../support/processes.js';
import { findSeaweed, withoutSeaweed } from '../support/tools.js';
import { sleep, timeScale, until } from '../support/wait.js';

/** The default, unless time is stretched. */
const leaseSeconds = timeScale === 1 ? 8 : 2;
const leaseMs = 1000 * leaseSeconds * timeScale;

describe('a cluster', { skip: !findSeaweed() && withoutSeaweed }, () => {
  let fleet;
  let small;
  let large;
  before(async () => {
    fleet = await Fleet.start({ COPPICE_GC_GRACE_SECONDS: '0', COPPICE_LEASE_SECONDS: String(leaseSeconds) });
    // Room for six sandboxes.
    small = await fleet.addMachine({ COPPICE_HOST_MEMORY_MB: '3072', COPPICE_OVERCOMMIT: '1' });
    large = await fleet.addMachine();
  });
  afterEach(async () => {
    fleet.s3.mode = 'up';
    await fleet.killAll();
  });
  after(() => fleet?.destroy());

  const drainPath = ({ hostId }) => `/coppice/v1/hosts/${hostId}/drain`;

  /** Does `work` while the other host takes no sandboxes. */
  async function on(machine, work) {
    const other = machine === small ? large : small;
    await fleet.catalog.fleet.decide(other.hostId, { draining: true });
    await sleep(1400);
    return work().finally(() => {
      fleet.s3.mode = 'up';
      return fleet.call('DELETE', drainPath(other));
    });
  }

  // These come first, while the host that built the template still has all of its data.
  for (const outage of ['Temporal', 'S3']) {
    test(`${outage} being down for three leases rolls nothing back`, () =>
      on(small, async () => {
        const sandbox = await fleet.create();
        const pid = await startCounter(sandbox);
        await fleet.checkpoint(sandbox);
        if (outage === 'S3') fleet.s3.mode = 'down';
        else await fleet.children.temporal.kill();
        let sum = 0;
        for (const end = Date.now() + 3 * leaseMs; Date.now() < end; await sleep(1000)) {
          assert.equal(await addToCounter(sandbox, pid, 1), ++sum);
        }

        if (outage === 'S3') {
          await fleet.call('POST', `/sandboxes/${sandbox.sandboxId}/pause?wait=local`);
          await fleet.connect(sandbox.sandboxId);
          for (const other of [...(await fleet.fork(sandbox)), await fleet.create()]) {
            assert.equal(await sh(other, 'echo works'), 'works');
          }
          assert.equal((await fleet.record(sandbox, 'local')).checkpoint.level, 'local');
          fleet.s3.mode = 'flaky';
        } else {
          fleet.start('temporal');
          await sleep(leaseMs);
        }
        await until('it is durable', async () => (await fleet.record(sandbox)).checkpoint.level === 'durable');
        fleet.s3.mode = 'up';
        assert.deepEqual([await addToCounter(sandbox, pid, 0), (await fleet.record(sandbox)).recoveryCount], [sum, 0]);
        await until(
          'neither host was taken over',
          async () => assert.deepEqual(await fleet.hostStates(), { 'host-1': 'ready', 'host-2': 'draining' }) ?? true,
          5000,
        );
      }));
  }

  test('a tree of 12 survives the loss of the host that runs half of it, and of its disk', async (t) => {
    const [root, doomed] = await on(small, async () => {
      const unsaved = await fleet.create();
      return [await fleet.create(), unsaved];
    });
    await doomed.pause();
    const pid = await startCounter(root);
    const tree = [root, ...(await fleet.fork(root, 3))];
    tree.push(...(await fleet.fork(tree[1], 4)));
    tree.push(...(await fleet.fork(tree.at(-1), 4)));
    const hostsOf = async () =>
      (await Promise.all(tree.map((sandbox) => fleet.record(sandbox)))).map(({ hostId }) => hostId);
    const before = await hostsOf();
    assert.equal(
      before.filter((hostId) => hostId === small.hostId).length,
      6,
      'forks stay while there is room, then spill',
    );

    for (const [index, sandbox] of tree.entries()) {
      await addToCounter(sandbox, pid, index);
      await sandbox.files.write('mark', `saved ${index}`);
    }
    const checkpoints = await Promise.all(tree.map(async (sandbox) => (await fleet.checkpoint(sandbox)).checkpoint));
    assert.deepEqual(new Set(checkpoints.map(({ level }) => level)), new Set(['durable']));
    await root.files.write('mark', 'never saved');

    const lostAt = Date.now();
    await small.powerOff({ wipe: true });
    assert.equal((await fleet.replica.call('GET', '/v2/sandboxes')).length, 13, 'a dead host does not fail the list');
    const check = async (sandbox, index) =>
      assert.deepEqual(
        [await sandbox.files.read('mark'), await addToCounter(sandbox, pid, 0)],
        [`saved ${index}`, index],
      );
    await Promise.all(tree.map(check));
    t.diagnostic(`all 12 answered ${((Date.now() - lostAt) / 1000).toFixed(1)} s after the loss`);

    for (const [index, sandbox] of tree.entries()) {
      const { hostId, recoveries } = await fleet.record(sandbox);
      const expected =
        before[index] === small.hostId ? [[checkpoints[index].takenAt, 'The VM was lost: host host-1 was lost']] : [];
      assert.deepEqual(
        [hostId, recoveries.map(({ rolledBackTo, reason }) => [rolledBackTo, reason])],
        [large.hostId, expected],
      );
    }
    assert.equal(
      await sh(await fleet.replica.connect(doomed.sandboxId), 'echo resumed elsewhere'),
      'resumed elsewhere',
    );
    assert.deepEqual(await fleet.hostStates(), { 'host-1': 'lost', 'host-2': 'ready' });
    await small.start();
  });

  test('a host that is cut off stops its VMs before they start elsewhere; what was never saved fails with the reason', async () => {
    const [source, unsaved, paused] = await on(small, () => Promise.all([0, 1, 2].map(() => fleet.create())));
    await source.files.write('mark', 'at birth');
    const [child] = await fleet.fork(source);
    assert.equal((await fleet.record(child, 'durable')).hostId, small.hostId);
    await child.files.write('mark', 'after birth');
    const stopWatching = watchForLiveCopies(fleet.machines);
    await paused.pause();
    await small.setConnected(false);
    try {
      const resuming = fleet.request('POST', `/v2/sandboxes/${paused.sandboxId}/connect`);
      const created = await fleet.create();
      assert.equal((await fleet.record(created)).hostId, large.hostId, 'creates go on');
      assert.equal(await child.files.read('mark'), 'at birth');
      assert.ok((await small.vms()).length >= 3);
      assert.deepEqual(await small.liveVms(), []);
      assert.match(
        await until('it has failed', async () => (await fleet.record(unsaved)).reason),
        /host host-1 was lost, and the sandbox has no saved checkpoint/,
      );
      const { status, body } = await resuming;
      assert.deepEqual(
        [status, /lost before uploading it, and the sandbox has no saved checkpoint/.test(body.message)],
        [410, true],
        body.message,
      );
    } finally {
      await small.setConnected(true);
    }
    await until(
      'it has rejoined, empty',
      async () => (await fleet.hostStates())['host-1'] === 'ready' && (await small.vms()).length === 0,
    );
    assert.deepEqual(stopWatching(), []);
  });

  test('ten rounds of unsynced write, pause and resume on the other host keep every file, beside a collector', async () => {
    let sandbox = await fleet.create();
    let digests = '';
    const hosts = [];
    for (let round = 0; round < 10; round++) {
      const { hostId } = await fleet.record(sandbox);
      hosts.push(hostId);
      const drained = fleet.catalog.fleet.decide(hostId, { draining: true }).then(() => sleep(1400));
      digests += `${await sh(sandbox, `head -c 256K /dev/urandom > f${round}; md5sum f${round}`)}\n`;
      await Promise.all([sandbox.pause(), drained, fleet.call('POST', '/coppice/v1/gc')]);
      sandbox = await (round % 2 ? fleet : fleet.replica).connect(sandbox.sandboxId);
      await fleet.call('DELETE', drainPath({ hostId }));
    }
    assert.ok(hosts.every((hostId, round) => hostId !== hosts[round + 1]));
    assert.equal(await sh(sandbox, 'sudo sh -c "sync; echo 3 > /proc/sys/vm/drop_caches"; md5sum f?'), digests.trim());
  });

  test('of two sandboxes that are moved into room for one, the other runs on where it was', async () => {
    await on(small, () => Promise.all(Array.from({ length: 5 }, () => fleet.create())));
    const movers = await on(large, () => Promise.all([fleet.create(), fleet.create()]));
    const pids = await Promise.all(movers.map((sandbox) => startCounter(sandbox)));
    await Promise.all(movers.map((sandbox, at) => addToCounter(sandbox, pids[at], 3)));
    await until('both take sandboxes', async () => (await fleet.hostStates())[small.hostId] === 'ready');

    // The API finds room for each, so it is the host that refuses.
    const outcomes = await Promise.all(
      movers.map(async (sandbox, at) => {
        const { sandboxId } = sandbox;
        const { status, body } = await fleet.request('POST', `/coppice/v1/hosts/${small.hostId}/sandboxes`, {
          sandboxId,
        });
        const { state, hostId, recoveryCount } = await fleet.record(sandbox);
        assert.deepEqual([state, recoveryCount, await addToCounter(sandbox, pids[at], 0)], ['running', 0, 3]);
        return { status, hostId, message: body.message };
      }),
    );
    const [moved, refused] = outcomes.sort((a, b) => a.status - b.status);
    assert.deepEqual(
      [moved.status, moved.hostId, refused.status, refused.hostId],
      [200, small.hostId, 503, large.hostId],
    );
    assert.match(refused.message, /^No host can take the sandbox\. host-1: /);
  });

  test('a capture with no disk space to reserve fails with the cause, and the sandbox runs on', async () => {
    const sandbox = await fleet.create();
    const pid = await startCounter(sandbox);
    await sh(sandbox, 'yes | head -c 32M > /dev/shm/dirty; sync');
    const machine = fleet.machine((await fleet.record(sandbox)).hostId);
    await machine.setDiskFull(true);
    try {
      const { status, body } = await fleet.request('POST', `/sandboxes/${sandbox.sandboxId}/pause`);
      assert.deepEqual([status, /reserve disk space/.test(body.message)], [507, true], body.message);
      assert.deepEqual([(await sandbox.getInfo()).state, await addToCounter(sandbox, pid, 2)], ['running', 2]);
    } finally {
      await machine.setDiskFull(false);
    }
    assert.equal(await addToCounter((await fleet.fork(sandbox))[0], pid, 0), 2);
  });

  test('a host that was restarted with a longer lease, and then hangs, stops its VMs before they start elsewhere', async () => {
    const sandbox = await on(small, () => fleet.create());
    const pid = await startCounter(sandbox);
    await addToCounter(sandbox, pid, 3);
    await fleet.checkpoint(sandbox);
    await small.restartWith({ COPPICE_LEASE_SECONDS: String(4 * leaseSeconds) });
    await sleep(leaseMs);
    const stopWatching = watchForLiveCopies(fleet.machines);
    const worker = await small.pidOf('host');
    await small.signal(worker, 'SIGSTOP');
    try {
      await until('it has moved', async () => (await fleet.record(sandbox)).hostId === large.hostId, 180_000);
      assert.equal(await addToCounter(sandbox, pid, 0), 3);
      assert.deepEqual(stopWatching(), []);
    } finally {
      await small.signal(worker);
      await small.restartWith({ COPPICE_LEASE_SECONDS: String(leaseSeconds) });
    }
  });

  // Last, since it leaves one host.
  test('`hosts remove` retires dead hosts with no heir, collection runs, and a new host takes their sandbox', async () => {
    const coppice = (...args) => runToEnd([...coppiceCommand, ...args], fleet.variables);
    const sandbox = await fleet.create();
    const garbage = await fleet.create();
    const pid = await startCounter(sandbox);
    await addToCounter(sandbox, pid, 4);
    await Promise.all([fleet.checkpoint(sandbox), fleet.checkpoint(garbage)]);
    await garbage.kill();
    await sleep(leaseMs);
    await Promise.all(fleet.machines.map((machine) => machine.powerOff({ wipe: true })));
    assert.match((await coppice('gc')).stderr, /Nothing was deleted.*coppice hosts remove/);

    for (const removal of await Promise.all([small, large].map(({ hostId }) => coppice('hosts', 'remove', hostId)))) {
      assert.match(removal.stdout, /Removed host-/, removal.stderr);
    }
    assert.deepEqual(await fleet.hostStates(), {});
    assert.match((await coppice('gc')).stdout, /Deleted [1-9]/);
    await fleet.addMachine();
    await until('the sandbox is back', async () => (await fleet.record(sandbox)).state === 'running', 120_000);
    assert.equal(await addToCounter(sandbox, pid, 0), 4);
  });
});
