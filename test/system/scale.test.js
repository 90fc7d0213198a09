/** What must not grow with the fleet, on ten simulated hosts. `npm run bench -- fleet` counts the same on 1,000. */
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { monotonicMs } from '../../dist/storage/daemon/protocol.js';
import { startChatServer } from '../support/chat-server.js';
import { costOfHostLoss, costOfStep, eventsOfChatTurn, simulatedTask } from '../support/fleet-costs.js';
import { coppiceCommand, runToEnd } from '../support/processes.js';
import { allResults, rlClient } from '../support/rl.js';
import { SimulatedFleet } from '../support/simulated-fleet.js';
import { findSeaweed, withoutSeaweed } from '../support/tools.js';
import { sleep, until } from '../support/wait.js';

describe('a fleet of ten', { skip: !findSeaweed() && withoutSeaweed }, () => {
  let fleet;
  let coppice;
  before(async () => {
    fleet = await SimulatedFleet.start('127.0.0.1', { COPPICE_CHAT_ON_HOSTS: 'true', COPPICE_GC_GRACE_SECONDS: '0' });
    coppice = rlClient(fleet);
    await fleet.growTo(10);
  });
  after(async () => {
    await fleet?.destroy();
    // The SDK never lets go of a worker that was stopped in the middle of a call, as dead hosts are here.
    setTimeout(() => process.exit(), 2000).unref();
  });

  const cli = (...args) => runToEnd([...coppiceCommand, ...args], fleet.variables);
  const hostOf = (sandboxId) => fleet.liveHosts.find((host) => host.sandboxes.has(sandboxId));
  const timersOf = async (host) =>
    (await fleet.watchOf(host).fetchHistory()).events
      .flatMap((event) => event.timerStartedEventAttributes ?? [])
      .map(({ startToFireTimeout: { seconds, nanos } }) => 1000 * Number(seconds) + nanos / 1e6);
  const wholeWaitMs = () => Math.round(1.1 * fleet.leaseMs);

  test('writes no event while idle, and is read in one request', async () => {
    // A watch probes until its host has reported twice, and on a busy machine a report can be late.
    await until('half a lease passes with no event', async () => {
      const { events } = await fleet.historyOf(fleet.standingWorkflowIds);
      await sleep(fleet.leaseMs / 2);
      return (await fleet.historyOf(fleet.standingWorkflowIds)).events === events;
    });
    const requests = () => fleet.storeRequests(/area="hosts"/, ['replica']);
    // The first scrape runs the replica's check of the store.
    await requests();
    const earlier = await requests();
    assert.equal((await fleet.replica.call('GET', '/coppice/v1/hosts')).length, 10);
    assert.equal((await requests()) - earlier, 1);
    assert.equal((await fleet.catalog.fleet.addresses.get('all')).length, 10);
  });

  test("keeps a step's output out of its history, unless a plain Temporal client asks", async () => {
    const { events, bytes } = await costOfStep(fleet, 100 << 10);
    assert.ok(events <= 14 && bytes <= 4096, `${events} events and ${bytes} bytes`);
    const episode = await coppice.reset(simulatedTask);
    const handle = fleet.temporal.workflow.getHandle(`episode-${episode.episodeId}`);
    const { output, command } = await handle.executeUpdate('step', { args: [{ index: 0, command: 'print 5000' }] });
    assert.deepEqual([output.length, command], [5000, 'print 5000']);
    await episode.close();
  });

  test('takes chat turns between checkpoints on the host, with no event', async () => {
    assert.equal(await eventsOfChatTurn(fleet), 0);
  });

  test('stops such turns for a checkpoint or a branch, goes round a busy model, and ends at the most steps', async (t) => {
    let wasBusy = false;
    const server = await startChatServer(async ({ outputs }) => {
      await sleep(50);
      if (outputs.length !== 2 || wasBusy) return `print ${outputs.length}`;
      wasBusy = true;
      return { status: 503 };
    });
    t.after(server.stop);
    const episode = await coppice.reset(simulatedTask, { policy: server.policy, checkpointEvery: 25, maxSteps: 60 });
    await until('it is well into its turns', () => server.requests.length > 14);
    const { checkpoints } = await episode.checkpoint();
    assert.ok(checkpoints.at(-1) >= 13, `${checkpoints}`);
    const { nextIndex, grade } = await episode.awaitEnd();
    assert.deepEqual([nextIndex, grade.outcome, grade.reward], [60, 'truncated', 1]);
    const outputs = server.requests.at(-1).messages.filter(({ role }) => role === 'tool');
    assert.deepEqual(
      outputs.map(({ content }) => content.length),
      [...Array(59).keys()],
    );
  });

  test('keeps the steps that such turns had taken when the episode is closed', async (t) => {
    const server = await startChatServer(({ outputs }) => (outputs.length < 3 ? 'print 1' : new Promise(() => {})));
    t.after(server.stop);
    const episode = await coppice.reset(simulatedTask, { policy: server.policy, checkpointEvery: 50 });
    await until('it waits for its fourth answer', () => server.requests.some(({ messages }) => messages.length > 6));
    await episode.close();
    assert.equal((await episode.describe()).nextIndex, 3);
  });

  test('calls a restarted worker again at once, and runs the command that the model chose before', async (t) => {
    let answers = 0;
    const thinkingMs = 700;
    const server = await startChatServer(async ({ outputs }) => {
      await sleep(thinkingMs);
      return outputs.length < 2 ? `sleep ${outputs.length ? 3 : 0} ${++answers}` : undefined;
    });
    t.after(server.stop);
    const episode = await coppice.reset(simulatedTask, { policy: server.policy, checkpointEvery: 50 });
    const first = await until('its second command runs', () =>
      fleet.liveHosts.find((host) => host.commands.includes('sleep 3 2')),
    );
    await first.stop();
    const restarted = await fleet.addHost(first.hostId, {}, first.sandboxes);
    const { nextIndex, timings } = await episode.awaitEnd();
    assert.ok(nextIndex === 3 && timings.agentMs >= 3 * thinkingMs, `${nextIndex} steps in ${timings.agentMs} ms`);
    assert.deepEqual([restarted.commands[0], answers], ['sleep 3 2', 2]);
    const { events } = await fleet.temporal.workflow.getHandle(`episode-${episode.episodeId}`).fetchHistory();
    assert.deepEqual(
      events.filter((event) => event.activityTaskTimedOutEventAttributes?.failure.timeoutFailureInfo.timeoutType === 4),
      [],
    );
  });

  test('takes a dead host over a lease after its last report, and not before its VMs have stopped', async () => {
    const { victim } = await costOfHostLoss(fleet);
    assert.ok(monotonicMs() > victim.mayRunUntilMs);
    assert.ok(!(await timersOf(victim)).includes(wholeWaitMs()));
  });

  test('waits a whole lease after the revocation for a host that has renewed through Temporal', async () => {
    await fleet.killAll();
    const sandboxId = await fleet.createOne();
    await fleet.checkpoint({ sandboxId });
    const cutOff = hostOf(sandboxId);
    // It answers no ping and reaches no store, and yet hears from Temporal that it may run.
    cutOff.before.ping = () => new Promise(() => {});
    const reportedUntil = cutOff.mayRunUntilMs;
    cutOff.isCutOffFromStore = true;
    await until('it runs elsewhere', () =>
      fleet.liveHosts.some((host) => host !== cutOff && host.sandboxes.has(sandboxId)),
    );
    assert.ok(cutOff.mayRunUntilMs > reportedUntil + fleet.leaseMs / 4, 'it had no renewal from Temporal');
    assert.ok(monotonicMs() > cutOff.mayRunUntilMs);
    assert.ok((await timersOf(cutOff)).includes(wholeWaitMs()));
    await fleet.killAll();
  });

  test('cuts a large rollout into windows, and reports each episode once under its own task', async () => {
    const tasks = ['a', 'b', 'c', 'd', 'e'].map((id) => ({ ...simulatedTask, id }));
    const rollout = await coppice.startRollout({ tasks, policy: { type: 'oracle' }, groupSize: 2, concurrency: 1100 });
    const results = await allResults(rollout);
    assert.deepEqual(
      results.map(({ task, group, member, episode, reward }) => [
        task,
        episode === `${rollout.rolloutId}g${group}m${member}a1`,
        reward,
      ]),
      tasks.flatMap(({ id }) => [
        [id, true, 1],
        [id, true, 1],
      ]),
    );
    const { state, progress } = await rollout.describe();
    assert.deepEqual([state, progress.finished, progress.running, progress.meanReward], ['completed', 10, 0, 1]);
    await fleet.temporal.workflow.getHandle(`window-${rollout.rolloutId}-2`).result();
  });

  test('publishes no group twice when a window is heard twice, and removes no rollout whose windows still run', async () => {
    const policy = { type: 'activity', taskQueue: 'nobody' };
    const rollout = await coppice.startRollout({ tasks: [simulatedTask], policy, concurrency: 600 });
    const { rolloutId } = rollout;
    const handle = fleet.temporal.workflow.getHandle(`rollout-${rolloutId}`);
    await until('its episode runs', async () => (await rollout.describe()).progress.running === 1);
    const groups = [{ group: 0, taskId: 'none', preparedId: 'none', members: [] }];
    const counters = { running: 1, settingUp: 0, awaitingGroup: 0, building: 0, retries: 0 };
    for (const groupsBefore of [0, 0, 1]) {
      await handle.signal('windowNews', { window: 0, counters, groupsBefore, groups });
    }
    await fleet.settledHistoryOf([handle.workflowId], 500);
    assert.equal((await rollout.describe()).progress.groupsFinished, 2);

    await handle.terminate();
    await assert.rejects(rollout.remove(), /still has open episodes/);
    await fleet.temporal.workflow.getHandle(`window-${rolloutId}-0`).cancel();
  });

  test('starts, pauses and cancels a rollout of 100,000 tasks, and then removes it', async () => {
    const [task] = await coppice.addTasks([simulatedTask]);
    const request = { policy: { type: 'oracle' }, concurrency: 2 };
    await assert.rejects(coppice.startRollout({ ...request, tasks: Array(100_001).fill(task) }), /100000/);
    const rollout = await coppice.startRollout({ ...request, tasks: Array(100_000).fill(task) });
    const { rolloutId } = rollout;
    await until('some have finished', async () => (await rollout.describe()).progress.finished >= 2);
    assert.equal((await rollout.pause()).progress.total, 100_000);
    await until(
      'its open episodes are listed',
      async () => (await coppice.episodes({ rollout: rolloutId })).episodes.length >= 2,
    );
    assert.match((await cli('rollout', 'rm', rolloutId)).stderr, /is paused; wait for its end/);
    await rollout.cancel();
    const [{ episode }] = await allResults(rollout);
    assert.equal((await rollout.describe()).state, 'cancelled');

    assert.match((await cli('rollout', 'rm', rolloutId)).stdout, /^Removed \w+: [1-9]\d* object/);
    assert.deepEqual(
      (await fleet.catalog.store.list('')).filter(({ key }) => key.includes(rolloutId) && !key.includes('holds/')),
      [],
    );
    await assert.rejects(rollout.describe(), { status: 404 });
    await assert.rejects(coppice.episode(episode), { status: 404 });
    assert.ok(!(await coppice.rollouts()).some((view) => view.rolloutId === rolloutId));
    assert.match((await cli('rollout', 'rm', rolloutId)).stderr, /not found/);
  });

  test('counts in a dry run what a collection then deletes', async () => {
    await fleet.killAll();
    await sleep(1500);
    const count = async () => (await fleet.catalog.store.list('manifests/')).length;
    const stored = await count();
    const counted = JSON.parse((await cli('gc', '--dry-run', '--json')).stdout);
    assert.deepEqual([counted.objects > 0, await count()], [true, stored]);
    assert.deepEqual(JSON.parse((await cli('gc', '--json')).stdout), counted);
    assert.deepEqual([await count(), await fleet.catalog.store.list('collections/')], [0, []]);
  });
});
