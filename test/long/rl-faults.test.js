/** Episodes and rollouts that meet huge text, a store that fails, and damaged records. */
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { readConfig } from '../../dist/domain/process/config.js';
import { firstRolloutView } from '../../dist/domain/rl/rollout-view.js';
import { rolloutPlanSchema } from '../../dist/domain/rl/rollout.js';
import { openStore } from '../../dist/storage/stores/open-store.js';
import { silence, startChatServer } from '../support/chat-server.js';
import { Local } from '../support/local.js';
import { coppiceCommand, runToEnd } from '../support/processes.js';
import { allResults, rlClient } from '../support/rl.js';
import { S3 } from '../support/s3.js';
import { findSeaweed, withoutSeaweed } from '../support/tools.js';
import { until } from '../support/wait.js';

describe('RL on a bucket', { skip: !findSeaweed() && withoutSeaweed }, () => {
  let s3;
  let store;
  let local;
  let coppice;
  before(async () => {
    s3 = await S3.start();
    Object.assign(process.env, s3.variables);
    store = await openStore(readConfig(s3.variables));
    local = await Local.start(s3.variables);
    coppice = rlClient(local);
  });
  after(() => Promise.all([local?.destroy(), s3?.stop()]));

  const task = { id: 'plain', instruction: 'Act.', verify: 'true' };
  const damage = (key) => store.put(key, Buffer.from('{'));
  const untilNoVmIsLeft = () => until('no VM is left', () => local.vms().length === 0);

  function denyWrites(t, folder) {
    s3.denied = folder;
    t.after(() => (s3.denied = undefined));
  }

  test('a step that is too large for Temporal is answered whole, also when many repeat it at once', async () => {
    const episode = await coppice.reset(task, { outputBytes: 262_144 });
    const command = `head -c 300000 /dev/zero #${'\x01'.repeat(100_000)}`;
    const send = (body) => local.call('POST', `/coppice/v1/episodes/${episode.episodeId}/steps`, body);
    const first = await episode.step(command);
    assert.ok(first.command === command && first.output.replaceAll(/[^\0]/g, '').length === 262_144);
    // Together they would take one run past Temporal's 50 MiB.
    const repeatFiveTimes = async () => {
      for (let round = 0; round < 5; round++) {
        assert.ok(JSON.stringify(await send({ index: 0, command })) === JSON.stringify(first));
      }
    };
    await Promise.all(Array.from({ length: 8 }, repeatFiveTimes));
    await assert.rejects(send({ index: 0, command: 'true' }), /another command/);
    assert.equal((await episode.step('echo next')).output, 'next\n');
    assert.equal((await episode.grade()).reward, 1);
    await episode.close();
  });

  test("a task on a sandbox's snapshot gets no spares, for its set-up or its verifier", async () => {
    const source = await local.create();
    const { snapshotId: template } = await source.createSnapshot();
    await source.kill();
    const environment = { template };
    const request = { name: 'kept', instruction: '', environment, verifier: { command: 'true', environment } };
    const { taskId } = await local.call('POST', '/coppice/v1/tasks', request);
    const { episodeId } = await local.call('POST', '/coppice/v1/episodes', { task: taskId });
    await local.call('POST', `/coppice/v1/episodes/${episodeId}/grade`);
    await local.call('DELETE', `/coppice/v1/episodes/${episodeId}`);

    const inputsOf = async (temporal, workflowId, kind) =>
      (await temporal.workflow.getHandle(workflowId).fetchHistory()).events
        .flatMap((event) => event[kind] ?? [])
        .map((said) => ({ ...said, input: JSON.parse(Buffer.from(said.input.payloads[0].data)) }));
    const starts = await local.withTemporal(async (temporal) => {
      const boxes = await inputsOf(
        temporal,
        `episode-${episodeId}`,
        'startChildWorkflowExecutionInitiatedEventAttributes',
      );
      const calls = boxes.map(({ workflowId }) =>
        inputsOf(temporal, workflowId, 'activityTaskScheduledEventAttributes'),
      );
      return (await Promise.all(calls)).flat().filter(({ activityType }) => activityType.name === 'startSandbox');
    });
    const fromTemplate = starts.filter(({ input }) => !input.isCheckpoint).map(({ input }) => input.isFromSnapshot);
    assert.ok(fromTemplate.length >= 2);
    assert.deepEqual(new Set(fromTemplate), new Set([true]));
  });

  test('a rollout that cannot publish ends with the cause, and frees the episodes that still run', async (t) => {
    const chat = await startChatServer(({ instruction }) => (instruction === 'Wait.' ? silence : undefined));
    t.after(chat.stop);
    denyWrites(t, 'rl/groups');
    const tasks = await coppice.addTasks([{ ...task, id: 'slow', instruction: 'Wait.' }, task]);
    const rollout = await coppice.startRollout({ tasks, policy: chat.policy, episode: { idleSeconds: 0 } });
    assert.deepEqual(await allResults(rollout), []);
    const { state, error, progress } = await rollout.describe();
    assert.deepEqual([state, progress.running, progress.meanReward], ['failed', 0, null]);
    assert.match(error, /rl\/groups/);
    await untilNoVmIsLeft();
    const listed = async () => (await local.call('GET', '/coppice/v1/rollouts')).at(0);
    assert.equal((await listed()).error, error);
  });

  test('a rollout that fails before it starts anything shows the cause too', async () => {
    const plan = rolloutPlanSchema.parse({ tasks: ['0'.repeat(20)], policy: { type: 'noop' } });
    const options = { workflowId: 'rollout-early', taskQueue: 'coppice-control', args: [plan] };
    const memo = { view: firstRolloutView('early', plan) };
    await assert.rejects(local.withTemporal(({ workflow }) => workflow.execute('rollout', { ...options, memo })));
    const { state, error } = (await local.call('GET', '/coppice/v1/rollouts')).find(
      (view) => view.rolloutId === 'early',
    );
    assert.deepEqual([state, error], ['failed', `Task ${plan.tasks[0]} was not found`]);
  });

  for (const key of ['rl/holds', 'rl/steps', 'rl/trajectories']) {
    test(`an episode that cannot write ${key} gets the cause and no reward, and frees its sandboxes`, async (t) => {
      const tasks = await coppice.addTasks([{ ...task, verify: 'false', solution: 'true' }]);
      denyWrites(t, key);
      const rollout = await coppice.startRollout({ tasks, policy: { type: 'oracle' }, attempts: 1 });
      const [{ outcome, reward, error }] = await allResults(rollout);
      assert.deepEqual([outcome, reward], ['infrastructure_error', null]);
      assert.ok(error.includes(key), error);
      await untilNoVmIsLeft();
    });
  }

  test('a damaged task fails only its own group, and damaged results hide no others', async () => {
    const tasks = await coppice.addTasks(['spoilt', 'sound'].map((id) => ({ ...task, id })));
    await damage(`rl/tasks/${tasks[0].taskId}`);
    const rollout = await coppice.startRollout({ tasks, policy: { type: 'noop' }, concurrency: 1 });
    const [spoilt, sound] = await allResults(rollout);
    assert.deepEqual([spoilt.outcome, spoilt.reward, sound.reward], ['infrastructure_error', null, 1]);
    assert.match(spoilt.error, /rl\/tasks\/\w+ is damaged/);

    await damage(`rl/groups/${rollout.rolloutId}/0`);
    const { results, errors, cursor, done } = await rollout.page(0);
    assert.deepEqual([results, errors.length, cursor, done], [[sound], 1, 2, true]);
    const named = /1 group\(s\) cannot be read: The record rl\/groups\/\w+\/0 is damaged/;
    const groups = rollout.groups();
    assert.deepEqual((await groups.next()).value, [sound]);
    await assert.rejects(groups.next(), named);
    const variables = { E2B_API_URL: local.url, E2B_API_KEY: local.options.apiKey };
    const attached = await runToEnd([...coppiceCommand, 'rollout', 'attach', rollout.rolloutId], variables);
    assert.deepEqual([attached.status, /sound/.test(attached.stdout)], [1, true]);
    assert.match(attached.stderr, named);
  });
});
