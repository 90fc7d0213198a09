import assert from 'node:assert/strict';
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { after, afterEach, test } from 'node:test';
import { DefaultLogger, NativeConnection, Runtime, Worker } from '@temporalio/worker';
import { startModelFor, tinyAgent } from '../support/agent-scenario.js';
import { bashCall, completion, startChatServer } from '../support/chat-server.js';
import { Local } from '../support/local.js';
import { allResults, rlClient } from '../support/rl.js';
import { assertTreeIsTrue, countingScript, growTree, loggingTask } from '../support/tree-scenario.js';
import { until } from '../support/wait.js';

const local = await Local.start();
after(() => local.destroy());
afterEach(() => until('no sandbox is left', () => local.vms().every(({ sandboxId }) => !sandboxId)));
const coppice = rlClient(local);
Runtime.install({ logger: new DefaultLogger('ERROR') });

const stored = (prefix) =>
  readdirSync(join(local.dataDir, 'store', prefix), { recursive: true, withFileTypes: true }).filter((entry) =>
    entry.isFile(),
  );

test('a random tree runs and stores each step once, through kills of the workers, and frees its checkpoints', async (t) => {
  const chat = await startChatServer(countingScript(4));
  t.after(chat.stop);
  const tree = { branchAt: 'random', roots: 2, rounds: 2, fanOut: 2, seed: 1 };
  const rollout = await coppice.startRollout({ tasks: [loggingTask], policy: chat.policy, groupSize: 7, tree });
  await until('the first branches run', () => chat.requests.length > 10, 300_000);
  await local.killAndAwaitRestart('worker');
  await local.killAndAwaitRestart('host-local-1');
  const results = await allResults(rollout);
  const distinctSteps = await assertTreeIsTrue(local, results);
  assert.deepEqual(
    results.map(({ lineage }) => lineage.length > 0),
    [false, false, true, true, true, true, true],
  );
  assert.deepEqual(results[2].lineage, results[3].lineage);
  assert.equal(stored('rl/steps').length, distinctSteps);
  assert.ok(distinctSteps < 7 * 5);
  assert.deepEqual(
    stored('rl/holds').filter(({ name }) => name.includes('leaf')),
    [],
  );
});

test('a tree of agents in guests branches their running processes', async (t) => {
  const { policy } = await startModelFor(t, local, tinyAgent, countingScript(3));
  await growTree(local, policy);
});

test('a tree branches where the entropy is highest, and says so if there are no logprobs', async (t) => {
  const answer = (step, logprob) =>
    completion(
      { content: '', tool_calls: step < 4 ? [bashCall('true')] : undefined },
      logprob && { token_ids: [1], logprobs: { content: [{ logprob }] } },
      logprob && { prompt_token_ids: [1] },
    );
  const sure = await startChatServer(({ outputs: { length } }) => answer(length, [-9, -0.1, -0.2, -3, -2][length]));
  const mute = await startChatServer(({ outputs: { length } }) => answer(length + 3));
  t.after(() => [sure, mute].map(({ stop }) => stop()));
  const request = { tasks: [loggingTask], groupSize: 3, tree: { branchAt: 'entropy' } };
  const results = await allResults(await coppice.startRollout({ ...request, policy: sure.policy }));
  assert.deepEqual(
    results.map(({ lineage }) => lineage.at(-1)?.step),
    [undefined, 3, 4],
  );

  const [root, ...rest] = await allResults(await coppice.startRollout({ ...request, policy: mute.policy }));
  assert.equal(root.outcome, 'completed');
  for (const { reward, error } of rest) assert.deepEqual([reward, /gives no logprobs/.test(error)], [null, true]);
});

test("a user's activity chooses where a tree branches, and a wrong choice is named", async (t) => {
  const chat = await startChatServer(countingScript(3));
  t.after(chat.stop);
  const questions = [];
  const activities = {
    chooseBranches: async (question) =>
      questions.push(question) === 1 ? [question.candidates.at(-2)] : [{ episode: 'x', step: 1 }],
  };
  const connection = await NativeConnection.connect({ address: `127.0.0.1:${local.port + 1}` });
  t.after(() => connection.close());
  const worker = await Worker.create({ connection, taskQueue: 'mine', activities });
  const tree = { branchAt: { taskQueue: 'mine' }, rounds: 2 };
  const rollout = await coppice.startRollout({ tasks: [loggingTask], policy: chat.policy, groupSize: 3, tree });
  const [root, chosen, wrong] = await worker.runUntil(allResults(rollout));
  assert.deepEqual(chosen.lineage, [{ episode: root.episode, step: 2 }]);
  assert.deepEqual(
    questions[1].candidates.filter(({ step }) => step === 2).map(({ samples, leaves }) => [samples, leaves]),
    [[2, 2]],
  );
  assert.match(wrong.error, /returned step 1 of x, which is no candidate/);
});

test('a tree that could not branch, or an inline task that could not run, is refused', async () => {
  const request = { tasks: [loggingTask], policy: { type: 'noop' }, groupSize: 2, tree: {} };
  for (const [change, message] of [
    [{ groupSize: 1 }, /groupSize \(1\) is the number of leaves/],
    [{ episode: { checkpointEvery: 0 } }, /checkpointEvery must be above 0/],
    [{ tree: { branchAt: 'best' } }, /must be random, entropy or/],
    [{ tasks: [{ ...loggingTask, template: 'unknown' }] }, /unknown/],
  ]) {
    await assert.rejects(coppice.startRollout({ ...request, ...change }), { message });
  }
  const flat = await allResults(await coppice.startRollout(request));
  assert.deepEqual(
    flat.map(({ lineage, nodes }) => [lineage, nodes]),
    Array(2).fill([[], []]),
  );
});
