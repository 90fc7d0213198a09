import assert from 'node:assert/strict';
import { join } from 'node:path';
import { after, before, test } from 'node:test';
import { DefaultLogger, NativeConnection, Runtime, Worker } from '@temporalio/worker';
import { rolloutPlanSchema } from '../../dist/domain/rl/rollout.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { Local } from '../support/local.js';
import { repository } from '../support/processes.js';
import { rlClient } from '../support/rl.js';

let local;
before(async () => (local = await Local.start()));
after(() => local?.destroy());

/** Temporal warns at 10,240 events or 10 MiB in a run and at 512 KiB in a payload, and refuses four or five times that. */
function requireSmallRuns(t, workflowId) {
  return local.withTemporal(async (temporal) => {
    const most = { runs: 0, events: 0, bytes: 0, eventBytes: 0 };
    for await (const { runId } of temporal.workflow.list({ query: `WorkflowId = '${workflowId}'` })) {
      const handle = temporal.workflow.getHandle(workflowId, runId);
      const { historySize } = await handle.describe();
      const { events } = await handle.fetchHistory();
      most.runs++;
      most.events = Math.max(most.events, events.length);
      most.bytes = Math.max(most.bytes, historySize);
      most.eventBytes = Math.max(most.eventBytes, ...events.map((event) => JSON.stringify(event).length));
    }
    t.diagnostic(JSON.stringify(most));
    assert.ok(most.runs > 1 && most.events < 10_240 && most.bytes < 10 << 20 && most.eventBytes < 512 << 10);
  });
}

test("an episode of 1,000 steps stays inside Temporal's limits, and stores each token once or twice", async (t) => {
  const episode = await rlClient(local).reset({
    id: 'long',
    instruction: 'Count.',
    verify: 'test $(cat count) = 1000',
  });
  const tokens = [];
  for (let step = 1; step <= 1000; step++) {
    tokens.push(...Array(30).fill(step));
    const action = {
      command: 'echo $((++n)) > count; printf "%s%2000s" $n',
      promptTokenIds: tokens,
      completionTokenIds: [step],
    };
    assert.equal((await episode.step(action)).output.trim(), String(step));
    tokens.push(step);
  }
  const { checkpoints } = await episode.describe();
  assert.deepEqual(checkpoints, [0, ...Array.from({ length: 199 }, (_, at) => 802 + at)]);
  const [branch] = await episode.branch(1, 802);
  assert.equal((await branch.step('echo $n $(cat count)')).output, '802 802\n');
  await branch.close();
  assert.equal((await episode.grade()).reward, 1);
  await episode.close();
  await requireSmallRuns(t, `episode-${episode.episodeId}`);
  const stored = (await new FolderStore(join(local.dataDir, 'store')).list('rl/')).reduce(
    (sum, { bytes }) => sum + bytes,
    0,
  );
  t.diagnostic(`${stored} bytes stored`);
  assert.ok(stored < 1000 * 8000);
  assert.deepEqual((await episode.trajectory()).steps.at(-1).metrics.prompt_token_ids, tokens.slice(0, -1));
});

test("a rollout of 5,000 episodes stays inside Temporal's limits", async (t) => {
  Runtime.install({ logger: new DefaultLogger('ERROR') });
  const published = new Map();
  const activities = {
    checkRollout: async (input) => rolloutPlanSchema.parse(input),
    recordRollout: async () => {},
    recordRolloutEnd: async () => {},
    findClosed: async () => [],
    async publishGroups(_rolloutId, cursor, groups) {
      for (const [at, { members }] of groups.entries()) {
        published.set(
          cursor + at,
          members.map(({ episodeId }) => episodeId),
        );
      }
      return groups.flatMap(({ members }) => members.map(() => ({ outcome: 'completed', reward: 1 })));
    },
  };
  const connection = await NativeConnection.connect({ address: `127.0.0.1:${local.port + 1}` });
  t.after(() => connection.close());
  const workflowsPath = join(repository, 'test/support/stand-in-workflows.js');
  const worker = await Worker.create({ connection, taskQueue: 'stand-in', workflowsPath, activities });
  const args = [{ tasks: Array(625).fill('0'.repeat(20)), groupSize: 8, concurrency: 128, policy: { type: 'noop' } }];
  const { state, progress } = await worker.runUntil(() =>
    local.withTemporal((temporal) =>
      temporal.workflow.execute('rollout', { workflowId: 'rollout-large', taskQueue: 'stand-in', args }),
    ),
  );
  assert.deepEqual([state, progress.finished, new Set([...published.values()].flat()).size], ['completed', 5000, 5000]);
  await requireSmallRuns(t, 'rollout-large');
});
