/** Whose fault a missing reward is, and that a reward is of the episode's present state. */
import assert from 'node:assert/strict';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, test } from 'node:test';
import { startChatServer } from '../support/chat-server.js';
import { Local } from '../support/local.js';
import { coppiceCommand, runToEnd } from '../support/processes.js';
import { allResults, byTask, rlClient } from '../support/rl.js';
import { until } from '../support/wait.js';

const local = await Local.start();
after(() => local.destroy());
const coppice = rlClient(local);

const run = (...words) => runToEnd([...coppiceCommand, ...words], local.variables);
const score = (reward) => `echo ${reward} > /logs/verifier/reward.txt`;
const crash = 'echo c | sudo tee /proc/sysrq-trigger';

/** `tasks` maps a name to its verifier's command and the agent's only command. */
async function rollOut(t, tasks, request) {
  const chat = await startChatServer(({ instruction, outputs }) => tasks[instruction].slice(1)[outputs.length]);
  t.after(chat.stop);
  const add = async ([name, [command]]) => {
    const verifier = { command, timeoutSeconds: 15 };
    const task = { name, instruction: name, environment: { template: 'base' }, verifier };
    return (await local.call('POST', '/coppice/v1/tasks', task)).taskId;
  };
  const ids = await Promise.all(Object.entries(tasks).map(add));
  return allResults(await coppice.startRollout({ tasks: ids, policy: chat.policy, ...request }));
}

async function assertRecordsAgree({ episode, trajectory, outcome, reward }) {
  const { grade } = await local.call('GET', `/coppice/v1/episodes/${episode}`);
  const stored = JSON.parse(readFileSync(join(local.dataDir, `store/rl/trajectories/${episode}.json`), 'utf8'));
  for (const record of [grade, stored.extra, (await local.call('GET', trajectory)).extra]) {
    assert.deepEqual([record.outcome, record.reward], [outcome, reward]);
  }
}

test("an agent that breaks its verifier or its guest gets the rollout's reward for that, and a broken task none", async (t) => {
  const verify = `. ./hook 2> /dev/null; ${score(0)}`;
  const results = await rollOut(
    t,
    {
      'ends the verifier': [verify, 'echo exit > hook'],
      'hangs the verifier': [verify, 'echo sleep 600 > hook'],
      'spoils the reward': [verify, `echo '${score('nan')}; exit' > hook`],
      'crashes the verifier': [verify, `echo '${crash}' > hook`],
      'crashes its guest': [verify, crash],
      'has a broken task': ['true', 'true'],
    },
    { episode: { agentErrorReward: -1 } },
  );
  assert.deepEqual(
    byTask(results, ({ outcome, reward }) => [outcome, reward]),
    {
      'ends the verifier': ['agent_error', -1],
      'hangs the verifier': ['agent_error', -1],
      'spoils the reward': ['agent_error', -1],
      'crashes the verifier': ['agent_error', -1],
      'crashes its guest': ['agent_error', -1],
      'has a broken task': ['verifier_error', null],
    },
  );
  for (const result of results) await assertRecordsAgree(result);
  const { steps } = await local.call('GET', byTask(results, ({ trajectory }) => trajectory)['crashes its guest']);
  assert.equal(steps.at(-1).tool_calls[0].arguments.command, crash);
});

test("a verifier's status does not count, and a 0 whose tests never ran is marked", async (t) => {
  const results = await rollOut(t, {
    killed: [`${score(0)}; exit 137`],
    'no runner': [`gotestsum; ${score(0)}`],
    fair: [`echo '== 1 failed in 0.1s =='; ${score(0)}`],
  });
  assert.deepEqual(
    results.map(({ outcome, reward }) => [outcome, reward]),
    Array(3).fill(['completed', 0]),
  );
  const { 'no runner': marked, ...others } = byTask(results, ({ warning }) => warning);
  assert.match(marked, /not to have run its tests: .*gotestsum: command not found/);
  assert.deepEqual(others, { killed: null, fair: null });
});

test('a rollout whose every episode fails has a failing status, and records that agree', async (t) => {
  const chat = await startChatServer(() => ({ status: 401, body: 'wrong key' }));
  t.after(chat.stop);
  const [file, out] = ['one.jsonl', 'out.jsonl'].map((name) => join(local.dataDir, name));
  writeFileSync(file, JSON.stringify({ id: 'one', instruction: 'Act.', verify: 'true' }));
  const flags = ['--policy', 'chat', '--base-url', chat.policy.baseUrl, '--model', 'any', '--attempts', '1'];
  const { status, stderr } = await run('rollout', file, ...flags, '--out', out);
  assert.equal(status, 1, stderr);
  const result = JSON.parse(readFileSync(out, 'utf8'));
  assert.deepEqual([result.outcome, result.reward], ['infrastructure_error', null]);
  await assertRecordsAgree(result);
});

test("a command run through the sandbox's id outlasts the idle pause, and what it wrote is graded", async () => {
  const episode = await coppice.reset({ id: 'visited', instruction: 'Wait.', verify: 'test -e f' }, { idleSeconds: 2 });
  await until('it pauses', async () => (await episode.describe()).state === 'paused');
  const { sandboxId } = await episode.describe();
  const { status, stdout, stderr } = await run('sandbox', 'exec', sandboxId, 'sleep 30; touch f; echo finished');
  assert.deepEqual([status, stdout], [0, 'finished\n'], stderr);
  assert.equal((await episode.grade()).reward, 1);
  await episode.close();
});
