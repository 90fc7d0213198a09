/** Episodes and rollouts that meet huge text, a store that fails, and damaged records. */
import assert from 'node:assert/strict';
import { after, before, test } from 'node:test';
import { Local } from '../support/local.js';
import { rlClient } from '../support/rl.js';

let local, coppice;
before(async () => {
  local = await Local.start();
  coppice = rlClient(local);
});
after(() => local?.destroy());

const task = { id: 'plain', instruction: 'Act.', verify: 'true' };

test('a step that is too large for Temporal is answered whole, also when many repeat it at once', async () => {
  const episode = await coppice.reset(task, { outputBytes: 262_144 });
  const command = `head -c 300000 /dev/zero #${'\x01'.repeat(100_000)}`;
  const send = (body) => local.call('POST', `/coppice/v1/episodes/${episode.episodeId}/steps`, body);
  const first = await episode.step(command);
  assert.ok(first.command === command && first.output.replaceAll(/[^\0]/g, '').length === 262_144);
  // Together they would take one run past Temporal's 50 MiB.
  const repeatFiveTimes = async () => {
    for (let round = 0; round < 5; round++)
      assert.ok(JSON.stringify(await send({ index: 0, command })) === JSON.stringify(first));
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
    const boxes = await inputsOf(temporal, `episode-${episodeId}`, 'startChildWorkflowExecutionInitiatedEventAttributes');
    const calls = boxes.map(({ workflowId }) => inputsOf(temporal, workflowId, 'activityTaskScheduledEventAttributes'));
    return (await Promise.all(calls)).flat().filter(({ activityType }) => activityType.name === 'startSandbox');
  });
  const fromTemplate = starts.filter(({ input }) => !input.isCheckpoint).map(({ input }) => input.isFromSnapshot);
  assert.ok(fromTemplate.length >= 2);
  assert.deepEqual(new Set(fromTemplate), new Set([true]));
});
