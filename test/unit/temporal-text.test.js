/** Workflows that are started without the API, and so with none of its checks, on a real control worker. */
import assert from 'node:assert/strict';
import { rmSync } from 'node:fs';
import { test } from 'node:test';
import { Client } from '@temporalio/client';
import { within } from '../../dist/domain/async.js';
import { problemOf } from '../../dist/domain/errors.js';
import { Child, coppiceCommand, scratchFolder } from '../support/processes.js';
import { connectToNewTemporal } from '../support/temporal.js';
import { timeScale, until } from '../support/wait.js';

const half = '\ud800';
const task = { id: 't', instruction: 'x', verify: 'true' };

test("no text in a workflow's input ends the worker or wedges the workflow", async (t) => {
  const connection = await connectToNewTemporal(t);
  const store = scratchFolder();
  const worker = new Child([...coppiceCommand, 'worker'], {
    COPPICE_TEMPORAL_ADDRESS: connection.options.address,
    COPPICE_STORE: store,
    COPPICE_SECRET: 's'.repeat(32),
  });
  t.after(() => worker.kill().then(() => rmSync(store, { recursive: true })));
  await worker.awaitOutput(/"polling"/);
  const client = new Client({ connection });
  let count = 0;
  const start = (type, input) =>
    client.workflow.start(type, { workflowId: `${type}-${count++}`, taskQueue: 'coppice-control', args: [input] });
  const unlessStuck = (work) => {
    const death = worker.closed.then(({ stderr }) => assert.fail(`The worker ended: ${stderr.slice(-500)}`));
    return within(30_000 * timeScale, 'The workflow', Promise.race([work, death]));
  };
  const failureOf = async (type, input) => unlessStuck((await start(type, input)).result().catch(problemOf));

  await t.test('a failure that quotes megabytes is cut, and keeps both ends', async () => {
    const { type, message } = await failureOf('episode', { task, [`start${'k'.repeat(1_500_000)}end`]: 1 });
    assert.equal(type, 'BadRequest');
    assert.match(message, /startk+ … k+end/);
    assert.ok(message.length <= 32 << 10);
  });

  await t.test('deep JSON is refused by name', async () => {
    const metadata = JSON.parse('['.repeat(500) + ']'.repeat(500));
    const { message } = await failureOf('episode', { task: { ...task, metadata } });
    assert.match(message, /^task\.metadata.*nested more than 100 deep/);
  });

  await t.test('an input that only just fits, and is then too large to pass on, fails its workflow', async () => {
    const input = { task: { ...task, metadata: '' } };
    // The payload's own fields take 36 bytes.
    input.task.metadata = 'x'.repeat((2 << 20) - 36 - JSON.stringify(input).length);
    assert.match((await failureOf('episode', input)).message, /bytes as JSON, and Temporal takes at most/);
  });

  await t.test("half of a surrogate pair in a failure's message", async () => {
    assert.deepEqual(await failureOf('episode', { task: { ...task, template: half } }), {
      type: 'TemplateNotFound',
      message: "Template '\ufffd' not found",
    });
  });

  await t.test("half of a surrogate pair in a queue's name", async () => {
    const input = { hostId: half, target: { templateId: 't', tags: [] }, size: {}, timeScale: 1 };
    const handle = await start('buildBaseTemplate', input);
    const findQueue = async () =>
      (await handle.fetchHistory()).events.find((event) => event.activityTaskScheduledEventAttributes)
        ?.activityTaskScheduledEventAttributes.taskQueue.name;
    assert.equal(await unlessStuck(until('an activity is scheduled', findQueue)), 'coppice-host-\ufffd');
  });
});
