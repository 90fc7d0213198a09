import assert from 'node:assert/strict';
import { test } from 'node:test';
import { Client } from '@temporalio/client';
import { SandboxIndex } from '../../dist/api/sandbox-index.js';
import { SandboxWorkflows } from '../../dist/api/temporal/sandbox-workflows.js';
import { presentationOf } from '../../dist/domain/sandbox/visibility.js';
import { connectToNewTemporal } from '../support/temporal.js';
import { until } from '../support/wait.js';

test("after its first list, a replica reads only the sandboxes that changed, and sees others' starts and ends", async (t) => {
  const client = new Client({ connection: await connectToNewTemporal(t) });
  const start = (sandboxId, updatedAt, state = 'running') => {
    const spec = { sandboxId, rootId: sandboxId, templateId: 'base', machine: { cpuCount: 1, memoryMb: 512 } };
    const status = { state, revision: 1, placement: { hostId: 'host' } };
    const options = { workflowId: `sandbox-${sandboxId}`, taskQueue: 'nobody' };
    return until('Temporal takes it', () =>
      client.workflow.start('sandbox', { ...options, ...presentationOf({ spec, status }, updatedAt) }),
    );
  };
  const idsOf = (records) => records.map(({ spec }) => spec.sandboxId).sort();
  const workflows = new SandboxWorkflows(client, 1);
  await start('quiet', Date.now() - 60_000, 'paused');
  const ending = await start('ending', Date.now() - 60_000);
  await until('both are visible', async () => (await workflows.sandboxesOn('host', 'all')).length === 2);
  for (const [which, expected] of Object.entries({ awake: 'ending', paused: 'quiet' })) {
    assert.deepEqual(idsOf(await workflows.sandboxesOn('host', which)), [expected]);
  }
  const index = new SandboxIndex(workflows);
  assert.deepEqual(idsOf(await index.live()), ['ending', 'quiet']);

  const search = t.mock.method(workflows, 'search');
  await start('new', Date.now());
  await ending.terminate();
  await until('the list shows both changes', async () => idsOf(await index.live()).join() === 'new,quiet');
  const read = await Promise.all(search.mock.calls.map(({ result }) => result));
  assert.deepEqual([...new Set(idsOf(read.flat()))], ['ending', 'new']);
});
