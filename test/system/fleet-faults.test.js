/** Dead hosts, changed settings and damaged records. `long/recovery` has the same on real VMs. */
import assert from 'node:assert/strict';
import { after, afterEach, before, describe, test } from 'node:test';
import { CoppiceError } from '../../dist/domain/errors.js';
import { controlQueue } from '../../dist/domain/temporal/names.js';
import { monotonicMs } from '../../dist/storage/daemon/protocol.js';
import { packKey } from '../../dist/storage/remote/pack.js';
import { coppiceCommand, runToEnd } from '../support/processes.js';
import { StandInFleet } from '../support/stand-in-fleet.js';
import { findSeaweed, withoutSeaweed } from '../support/tools.js';
import { sleep, until } from '../support/wait.js';

const damages = { damaged: '{"format":1,"val', newer: '{"format":2,"value":{}}' };

describe('a fleet', { skip: !findSeaweed() && withoutSeaweed }, () => {
  let fleet;
  let store;
  before(async () => {
    fleet = await StandInFleet.start(undefined, { COPPICE_GC_GRACE_SECONDS: '0', COPPICE_QUEUE_SECONDS: '1' });
    store = fleet.catalog.store;
  });
  afterEach(async () => {
    if (fleet.children.worker.hasExited) await fleet.restartWorker();
    await fleet.killAll();
    await fleet.forgetHosts();
  });
  after(() => fleet?.destroy());

  const coppice = (...args) => runToEnd([...coppiceCommand, ...args], fleet.variables);
  const orphan = packKey('0'.repeat(32));
  const leaveOrphan = () => store.put(orphan, Buffer.from('unused'));
  const hasOrphan = async () => (await store.get(orphan)) !== undefined;
  const awaitTakeover = ({ hostId }) =>
    until('it is taken over', async () => (await fleet.catalog.fleet.standing(hostId)).lostGeneration > 0);

  test('collects hourly with the grace that is set now', async () => {
    await fleet.children.worker.kill();
    await leaveOrphan();
    const { workflowService, options } = fleet.temporal;
    const hourly = await fleet.temporal.workflow.start('collectGarbageHourly', {
      workflowId: 'set-long-ago',
      taskQueue: controlQueue,
      args: [3600_000],
    });
    // Answers the first task as a worker would, but with a shorter hour. A replay does not compare durations.
    const queue = { namespace: options.namespace, taskQueue: { name: controlQueue } };
    const { taskToken } = await until('its first task comes', async () => {
      const poll = () => workflowService.pollWorkflowTaskQueue(queue);
      const task = await fleet.temporal.withDeadline(Date.now() + 10_000, poll);
      return task.workflowExecution?.workflowId === hourly.workflowId && task;
    });
    const timer = { commandType: 3, startTimerCommandAttributes: { timerId: '1', startToFireTimeout: { nanos: 1e6 } } };
    await workflowService.respondWorkflowTaskCompleted({ ...queue, taskToken, commands: [timer] });
    await fleet.restartWorker();
    await until('the orphan is collected', async () => !(await hasOrphan()), 30_000);
    await hourly.terminate();
  });

  test('removes its last host once that is dead, and then collects', async () => {
    const host = await fleet.addHost('last');
    const sandboxId = await fleet.createOne();
    assert.match((await coppice('hosts', 'remove', 'last')).stderr, /is alive/);
    assert.match((await coppice('hosts', 'remove', 'other')).stderr, /not in the fleet/);
    await host.stop();
    await leaveOrphan();
    assert.match((await coppice('gc')).stderr, /Nothing was deleted.*coppice hosts remove last/);

    const removal = await coppice('hosts', 'remove', 'last');
    assert.match(removal.stdout, /Removed last/, removal.stderr);
    assert.ok(monotonicMs() > host.mayRunUntilMs);
    assert.deepEqual(await fleet.call('GET', '/coppice/v1/hosts'), []);
    assert.match(await until('it fails', async () => (await fleet.record({ sandboxId })).reason), /last was lost/);
    assert.deepEqual([(await coppice('gc')).status, await hasOrphan()], [0, false]);

    await assert.rejects(fleet.addHost('last'), /revoked/, 'what it still ran must end');
  });

  test('takes over neither of two hosts that go silent together', async () => {
    const leaseMs = 6000;
    const pair = await Promise.all(['left', 'right'].map((hostId) => fleet.addHost(hostId, { leaseMs })));
    await Promise.all(pair.map((host) => host.lease.report()));
    await Promise.all(pair.map((host) => host.stop()));
    await sleep(2 * leaseMs);
    const states = (await fleet.call('GET', '/coppice/v1/hosts')).map(({ state }) => state);
    assert.deepEqual(states, ['silent', 'silent']);
  });

  for (const [change, [firstMs, thenMs]] of Object.entries({ raised: [2000, 8000], lowered: [8000, 2000] })) {
    test(`takes a host over only after its VMs have stopped, when its lease was ${change}`, async () => {
      await fleet.addHost('heir');
      const first = await fleet.addHost(change, { leaseMs: firstMs });
      const awaitWholeLease = (host) =>
        until('it has its whole lease', () => host.mayRunUntilMs > monotonicMs() + 0.75 * host.leaseMs);
      await awaitWholeLease(first);
      await first.stop();
      const restarted = await fleet.addHost(change, { leaseMs: thenMs });
      await awaitWholeLease(restarted);
      await restarted.stop();
      await awaitTakeover(restarted);
      assert.ok(monotonicMs() > Math.max(first.mayRunUntilMs, restarted.mayRunUntilMs));
    });
  }

  test('lets a host have no more than the old lease until its watch has heard of the new one', async () => {
    const first = await fleet.addHost('early', { leaseMs: 2000 });
    await fleet.children.worker.kill();
    await first.stop();
    const restarted = await fleet.addHost('early', { leaseMs: 60_000 });
    await sleep(1500);
    const grantedMs = restarted.mayRunUntilMs - monotonicMs();
    await fleet.restartWorker();
    assert.ok(grantedMs <= 2000, `${grantedMs} ms`);
    await until('it has the new one', () => restarted.mayRunUntilMs > monotonicMs() + 30_000);
  });

  for (const [damage, text] of Object.entries(damages)) {
    test(`goes on past a ${damage} report, which is shown, and collects once that host is removed`, async (t) => {
      t.after(() => store.delete('hosts/reports/bad'));
      await store.put('hosts/reports/bad', Buffer.from(text));
      const metrics = await fleet.restartWorker();
      const doomed = await fleet.addHost(`doomed-${damage}`);
      await fleet.addHost(`heir-${damage}`);
      await fleet.call('DELETE', `/sandboxes/${await fleet.createOne()}`);
      await doomed.stop();
      await awaitTakeover(doomed);

      assert.match((await coppice('hosts')).stderr, /bad takes no sandboxes.*hosts\/reports\/bad is/);
      assert.match(await metrics(), /coppice_unreadable_records_total\{kind="hosts\/reports\/".*\} [1-9]/);
      assert.match(fleet.children.worker.stderr, /hosts\/reports\/bad/);
      await leaveOrphan();
      assert.match((await coppice('gc')).stderr, /hosts\/reports\/bad is/);
      assert.ok(await hasOrphan());
      assert.equal((await coppice('hosts', 'remove', 'bad')).status, 0);
      assert.deepEqual([(await coppice('gc')).status, await hasOrphan()], [0, false]);
    });
  }

  test('places nothing on a host whose verdict is damaged, lets it run on, and takes it over when it dies', async () => {
    const marked = await fleet.addHost('marked');
    const sound = await fleet.addHost('sound', { room: 8 });
    await store.put('hosts/verdicts/marked', Buffer.from(damages.damaged));
    await sleep(3 * marked.leaseMs);
    for (let count = 0; count < 6; count++) await fleet.createOne();
    assert.deepEqual([marked.sandboxes.size, sound.sandboxes.size], [0, 6]);
    await until('it has a lease', () => marked.lease.isValid);
    assert.match((await coppice('hosts', 'drain', 'marked')).stdout, /Moved 0/);
    await marked.stop();
    await awaitTakeover(marked);
  });

  test('takes over a dead host whose report and verdict are both damaged', async () => {
    const dead = await fleet.addHost('twice-damaged');
    await fleet.addHost('its-heir');
    await dead.stop();
    for (const kind of ['reports', 'verdicts']) {
      await store.put(`hosts/${kind}/${dead.hostId}`, Buffer.from(damages.damaged));
    }
    await awaitTakeover(dead);
  });

  test('passes over a host that the store refuses', async () => {
    const refused = await fleet.addHost('refused', { room: 1000 });
    refused.before.startSandbox = () => Promise.reject(new CoppiceError('StoreRefused', 'Access Denied'));
    // Until then the API's choice of a host may be one that the last test stopped.
    await sleep(1400);
    await until('it is tried', async () => /refused: Access Denied/.test((await fleet.tryCreate()).body.message), 5000);
    await fleet.addHost('allowed', { room: 5 });
    await fleet.createOne();
    for (let count = 0; count < 4; count++) assert.equal((await fleet.tryCreate()).status, 201);
  });

  test('collects past a damaged entry of the build cache', async () => {
    await Promise.all([leaveOrphan(), store.put('builds/steps/damaged', Buffer.from(damages.damaged))]);
    assert.deepEqual([(await coppice('gc')).status, await hasOrphan()], [0, false]);
  });

  test("counts a sandbox's chore that keeps failing, backs off, and is prompt again for a new timeout", async () => {
    const metrics = await fleet.restartWorker();
    const host = await fleet.addHost('full');
    host.before.captureSandbox = () => Promise.reject(new CoppiceError('NoDiskSpace', 'no room'));
    const sandboxId = await fleet.createOne({ metadata: { 'coppice.checkpointSeconds': '1' } });
    const timers = async () =>
      (await fleet.temporal.workflow.getHandle(`sandbox-${sandboxId}`).fetchHistory()).events
        .flatMap((event) => event.timerStartedEventAttributes?.startToFireTimeout ?? [])
        .map(({ seconds }) => Number(seconds));
    await until('it rests longer', async () => (await timers()).at(-1) >= 5);
    await fleet.call('POST', `/sandboxes/${sandboxId}/timeout`, { timeout: 1 });
    await until('it times out', async () => (await fleet.record({ sandboxId })).reason === 'it timed out');
    assert.ok((await timers()).at(-1) <= 3);
    assert.match(await metrics(), /coppice_retries_total\{work="sandboxChore",cause="NoDiskSpace".*\} [1-9]/);
  });
});
