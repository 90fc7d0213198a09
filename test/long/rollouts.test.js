import assert from 'node:assert/strict';
import { existsSync, readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { after, test } from 'node:test';
import { DefaultLogger, NativeConnection, Runtime, Worker } from '@temporalio/worker';
import { deferred } from '../../dist/domain/async.js';
import { bashCall, completion, silence, startChatServer } from '../support/chat-server.js';
import { Local } from '../support/local.js';
import { Child, coppiceCommand, repository, runToEnd } from '../support/processes.js';
import { allResults, byTask, rlClient } from '../support/rl.js';
import { sleep, until } from '../support/wait.js';

const examples = join(repository, 'examples/tasks');
const local = await Local.start();
after(() => local.destroy());
const coppice = rlClient(local);

const linesOf = (path) => readFileSync(path, 'utf8').trim().split('\n').map(JSON.parse);

test('the oracle scores 1 on each example, through a command that is interrupted and attached again', async () => {
  const out = join(local.dataDir, 'results.jsonl');
  const start = () =>
    new Child(
      [...coppiceCommand, 'rollout', examples, '--policy', 'oracle', '--group', '2', '--out', out],
      local.variables,
    );
  // With the API stopped, the command cannot get as far as a rollout.
  const api = local.pidOf('api');
  process.kill(api, 'SIGSTOP');
  try {
    const early = start();
    await until('it prepares the tasks', () => existsSync(out));
    await sleep(500);
    await early.kill('SIGINT');
  } finally {
    process.kill(api, 'SIGCONT');
  }
  assert.equal(existsSync(out), false);

  const first = start();
  const [, rolloutId] = /Rollout (\w+)/.exec((await first.awaitOutput(/Rollout \w+\n.*running/, 400_000)).stderr);
  assert.match((await first.kill('SIGINT')).stderr, new RegExp(`attach ${rolloutId}`));

  const { status, stdout, stderr } = await runToEnd(
    [...coppiceCommand, 'rollout', 'attach', rolloutId, '--out', out],
    local.variables,
  );
  assert.equal(status, 0, stderr);
  assert.match(stdout, /PASS@1 +PASS@2\n[^]*\nall +6 +0 +1.000 +1.000 +1.000\n/, stderr);
  const results = linesOf(out);
  assert.equal(new Set(results.map(({ episode }) => episode)).size, 6);
  assert.deepEqual(byTask(results, ({ rewards }) => rewards)['serve-notes'], { reward: 1, old_file: 1, new_file: 1 });
  assert.equal((await local.call('GET', results[0].trajectory)).extra.reward, 1);
});

test('environments are not built again, and neither doing nothing nor forging the reward scores', async (t) => {
  const tasks = await coppice.addTasks(examples, (line) => assert.fail(`it built again: ${line}`));
  const forge = `echo '{"reward": 1}' > /logs/verifier/reward.json; echo 1 > /logs/verifier/reward.txt`;
  // The separate verifier's task also gets a process that goes on forging, and a link among its artifacts.
  const persist = `ln -s /logs/verifier /logs/artifacts/link; (while :; do ${forge}; sleep 0.2; done) &`;
  const chat = await startChatServer(({ instruction, outputs }) =>
    outputs.length > 0
      ? undefined
      : `${forge}; ${instruction.includes('service.log') ? persist : ''} cat /logs/verifier/reward.txt`,
  );
  t.after(chat.stop);
  for (const policy of [{ type: 'noop' }, chat.policy]) {
    const results = await allResults(await coppice.startRollout({ tasks, policy }));
    assert.deepEqual(
      results.map(({ outcome, reward }) => [outcome, reward]),
      Array(3).fill(['completed', 0]),
    );
  }
  assert.equal(chat.requests.filter(({ messages }) => /^1\n/.test(messages.at(-1).content)).length, 3);
});

test('outcomes stay apart, tokens are kept, and a busy chat server is waited for', async (t) => {
  const refusals = [{ status: 429, headers: { 'retry-after': '1' } }, { status: 503 }, { finish: 'abort' }];
  const scripts = {
    completed: (outputs) => [{ rawArguments: '{"command": ' }, 'touch done'][outputs.length],
    endless: () => 'touch done',
    'context full': (outputs) =>
      outputs.length === 0 ? 'true' : { status: 400, body: "This model's maximum context length is 8 tokens" },
    slow: () => 'touch done; sleep 600',
    'bad verifier': () => undefined,
    refused: () => ({ status: 401, body: 'wrong key sk-planted' }),
  };
  const chat = await startChatServer(({ instruction, outputs }) => refusals.shift() ?? scripts[instruction](outputs));
  t.after(chat.stop);
  const add = async (name) => {
    const verifier = {
      command: name === 'bad verifier' ? 'echo nan > /logs/verifier/reward.txt' : 'test -e done',
      scoresExitCode: true,
    };
    const agent = { timeoutSeconds: name === 'slow' ? 8 : undefined };
    return (
      await local.call('POST', '/coppice/v1/tasks', {
        name,
        instruction: name,
        environment: { template: 'base' },
        agent,
        verifier,
      })
    ).taskId;
  };
  const tasks = await Promise.all(Object.keys(scripts).map(add));
  const policy = { ...chat.policy, apiKey: 'sk-planted' };
  const results = await allResults(
    await coppice.startRollout({ tasks, policy, attempts: 2, episode: { maxSteps: 3 } }),
  );
  assert.deepEqual(
    byTask(results, ({ outcome, reward, attempts }) => [outcome, reward, attempts]),
    {
      completed: ['completed', 1, 1],
      endless: ['truncated', 1, 1],
      'context full': ['truncated', 0, 1],
      slow: ['agent_timeout', 1, 1],
      'bad verifier': ['verifier_error', null, 1],
      refused: ['infrastructure_error', null, 2],
    },
  );

  const { steps } = await local.call('GET', results[0].trajectory);
  assert.match(steps[2].observation.results[0].content, /must be a JSON object/);
  const { metrics } = (await local.call('GET', results[1].trajectory)).steps.at(-1);
  assert.match(
    Buffer.from(metrics.prompt_token_ids).toString(),
    /^You are .*endless(Trying\.\{"command":"touch done"\}){2}$/,
  );
  assert.deepEqual(
    metrics.logprobs,
    metrics.completion_token_ids.map((id) => -id / 256),
  );

  assert.equal(chat.requests[0].authorization, 'Bearer sk-planted');
  await local.withTemporal(async (temporal) => {
    const history = await temporal.workflow.getHandle(`episode-${results.at(-1).episode}`).fetchHistory();
    const text = JSON.stringify(history, (key, value) =>
      key === 'data' && typeof value === 'string' ? atob(value) : value,
    );
    assert.deepEqual([text.includes('scripted'), text.includes('sk-planted')], [true, false]);
  });
  assert.doesNotMatch(local.logs(), /sk-planted/);
});

/** One task for each script, which is passed if the file `done` is made. Gives the results by the scripts' names. */
async function rollOut(t, scripts, settings, agentSeconds = {}) {
  const chat = await startChatServer((asked) => scripts[asked.instruction](asked));
  t.after(chat.stop);
  const add = async (name) => {
    const task = {
      name,
      instruction: name,
      environment: { template: 'base' },
      agent: { timeoutSeconds: agentSeconds[name] },
      verifier: { command: 'test -e done', scoresExitCode: true },
    };
    return (await local.call('POST', '/coppice/v1/tasks', task)).taskId;
  };
  const tasks = await Promise.all(Object.keys(scripts).map(add));
  return allResults(await coppice.startRollout({ tasks, policy: { ...chat.policy, ...settings }, attempts: 1 }));
}

test("a server that hangs and a max_tokens that cannot fit give no reward and the cause; the model's slowness is graded", async (t) => {
  const tooLarge = (limit, window, prompt) => ({
    status: 400,
    body: `'max_tokens' or 'max_completion_tokens' is too large: ${limit}. This model's maximum context length is ${window} tokens and your request has ${prompt} input tokens (${limit} > ${window} - ${prompt}).`,
  });
  const scripts = {
    'too large': ({ body }) => tooLarge(body.max_tokens, 4096, 200),
    'fits late': ({ body, outputs }) => {
      if (outputs.length === 0) return 'true';
      return body.max_tokens > 1000
        ? tooLarge(body.max_tokens, 16_000, 15_000)
        : ['true', 'touch done'][outputs.length];
    },
    hangs: () => silence,
    thinks: ({ body }) => (body.max_tokens === 1 ? undefined : sleep(6000).then(() => 'touch done')),
  };
  const settings = { parameters: { max_tokens: 8192 }, patienceSeconds: 3 };
  const results = await rollOut(t, scripts, settings, { hangs: 2, thinks: 2 });
  assert.deepEqual(
    byTask(results, ({ outcome, reward }) => [outcome, reward]),
    {
      'too large': ['infrastructure_error', null],
      'fits late': ['completed', 1],
      hangs: ['infrastructure_error', null],
      thinks: ['agent_timeout', 0],
    },
  );
  const errors = byTask(results, ({ error }) => error);
  assert.match(errors['too large'], /max_tokens \(8192\) can never fit.*maximum context length is 4096/);
  assert.match(errors.hangs, /The chat server at .* hangs/);
});

test('an episode goes on, and is graded, whatever the model says', async (t) => {
  const signed = { extra_content: { google: { thought_signature: 'c2lnbg==' } } };
  const parts = [
    { type: 'text', text: 'One, ' },
    { type: 'text', text: 'two.' },
  ];
  const odd = [
    completion({
      content: `\0\ud83d${'x'.repeat(3 << 20)}`,
      tool_calls: [bashCall('echo \0'), bashCall('echo \ud83d')],
    }),
    { status: 500, body: { error: { code: 500, message: 'Failed to parse input at pos 0: <tool_call>{' } } },
    completion({ content: null, tool_calls: [bashCall(`touch done # ${'\x01'.repeat(100_000)}`, { id: null })] }),
  ];
  const scripts = {
    signed: ({ body: { messages }, outputs }) => {
      if (outputs.length === 0) return completion({ content: parts, tool_calls: [bashCall('true', signed)] });
      if (messages[2].tool_calls[0].extra_content?.google.thought_signature !== 'c2lnbg==') {
        return { status: 400, body: 'Function call is missing a thought_signature in functionCall parts.' };
      }
      return outputs.length === 1 ? 'touch done' : undefined;
    },
    odd: ({ body }) => odd[body.messages.filter(({ role }) => role === 'assistant').length],
  };
  const results = await rollOut(t, scripts);
  assert.deepEqual(
    byTask(results, ({ outcome, reward, steps }) => [outcome, reward, steps]),
    { signed: ['completed', 1, 3], odd: ['completed', 1, 4] },
  );
  const [first, second] = await Promise.all(results.map(({ trajectory }) => local.call('GET', trajectory)));
  assert.equal(first.steps[2].message, 'One, two.');
  const [refused, ran] = second.steps[2].observation.results;
  assert.match(refused.content, /no NUL/);
  assert.equal(ran.content, '\ufffd\n');
  assert.notEqual(refused.source_call_id, ran.source_call_id);
  assert.match(second.steps[3].observation.results[0].content, /could not be parsed/);
});

test("a policy of the user's own runs on its queue; a pause stops it being asked, and a cancellation frees the VMs", async (t) => {
  Runtime.install({ logger: new DefaultLogger('ERROR') });
  const asked = [];
  const act = async (input) => {
    asked.push(input);
    if (input.task === 'quick') {
      return input.nextIndex === 0 ? { command: 'echo hi | tee said' } : { message: input.history[0].output };
    }
    return { command: isStuck ? 'sleep 600' : 'sleep 1' };
  };
  let isStuck = false;
  const connection = await NativeConnection.connect({ address: `127.0.0.1:${local.port + 1}` });
  const worker = await Worker.create({ connection, taskQueue: 'mine', activities: { act } });
  const working = worker.run();
  t.after(async () => {
    worker.shutdown();
    await working;
    await connection.close();
  });

  const tasks = await coppice.addTasks(
    ['quick', 'endless'].map((id) => ({ id, instruction: id, verify: 'test -s said' })),
  );
  const rollout = await coppice.startRollout({
    tasks,
    policy: { type: 'activity', taskQueue: 'mine' },
    episode: { idleSeconds: 2 },
  });
  const {
    value: [quick],
  } = await rollout.groups().next();
  assert.deepEqual(
    [quick.task, quick.reward, (await local.call('GET', quick.trajectory)).steps.at(-1).message],
    ['quick', 1, 'hi\n'],
  );

  assert.equal((await rollout.pause()).state, 'paused');
  await until('no VM is left', () => local.vms().length === 0);
  const askedBefore = asked.length;
  await sleep(2000);
  assert.equal(asked.length, askedBefore);
  isStuck = true;
  await rollout.resume();
  await until('it runs again', () => asked.length > askedBefore && local.vms().length > 0);

  await rollout.cancel();
  // Long before the command would have ended. bench/ has the time that it takes.
  await until('it is cancelled', async () => (await rollout.describe()).state === 'cancelled');
  assert.deepEqual(
    [local.vms(), await local.call('GET', '/v2/sandboxes'), (await allResults(rollout)).length],
    [[], [], 1],
  );
  assert.equal((await coppice.rollouts())[0].state, 'cancelled');
});

test('an episode that goes back to a checkpoint taken after its last turn gets no further turn', async (t) => {
  const asked = deferred();
  const paused = deferred();
  const chat = await startChatServer(() => {
    asked.resolve();
    return paused.promise;
  });
  t.after(chat.stop);
  const tasks = await coppice.addTasks([{ id: 'brief', instruction: 'Stop.', verify: 'true' }]);
  const episode = { idleSeconds: 0, checkpointSeconds: 1, checkpointEvery: 0 };
  const rollout = await coppice.startRollout({ tasks, policy: chat.policy, episode });
  await asked.promise;
  const [{ sandboxID, metadata }] = await local.call('GET', '/v2/sandboxes');
  const episodeId = metadata['coppice.episodeId'];
  await rollout.pause();
  await local.withTemporal((temporal) => temporal.workflow.getHandle(`episode-${episodeId}`).signal('hold', true));
  paused.resolve();
  const describe = () => local.call('GET', `/coppice/v1/episodes/${episodeId}`);
  await until('its last step has a checkpoint', async () => (await describe()).checkpoints.includes(1));
  await local.call('DELETE', `/sandboxes/${sandboxID}`);
  await rollout.resume();
  const [{ outcome, reward, steps }] = await allResults(rollout);
  assert.deepEqual([outcome, reward, steps, chat.requests.length], ['completed', 1, 1, 1]);
  assert.equal((await describe()).generation, 1);
});

test('an episode whose steps have been deleted from the store still ends, and says why it failed', async () => {
  const episode = await coppice.reset({ id: 'expired', instruction: 'Wait.', verify: 'true' });
  await episode.step('true');
  rmSync(join(local.dataDir, 'store/rl/steps'), { recursive: true });
  const { state, reason } = await episode.close();
  assert.match(`${state}: ${reason}`, /^failed: Its trajectory cannot be stored.*is not in the store/);
  await local.withTemporal((temporal) =>
    assert.rejects(temporal.workflow.getHandle(`episode-${episode.episodeId}`).result()),
  );
});
