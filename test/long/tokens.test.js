/** What a trainer gets from a real model behind a real server, with `transformers` as the judge. */
import assert from 'node:assert/strict';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, test } from 'node:test';
import { Client, Connection } from '@temporalio/client';
import { DefaultLogger, NativeConnection, Runtime, Worker } from '@temporalio/worker';
import { bashTool } from '../../dist/activities/rl/chat-request.js';
import { remarksOf, sample } from '../../dist/activities/rl/chat-sample.js';
import { ChatServer } from '../../dist/activities/rl/chat-server.js';
import { toAtif } from '../../dist/domain/rl/atif.js';
import { completion, startChatServer } from '../support/chat-server.js';
import { agentActions, recordOf, scratchCatalog } from '../support/chat-stories.js';
import { hasLlama, startLlama, transformersFolder, withoutLlama } from '../support/llama.js';
import { Local } from '../support/local.js';
import { findHarbor, withoutHarbor } from '../support/long-tools.js';
import { coppiceCommand, repository, runToEnd } from '../support/processes.js';
import { trainerPython } from '../support/python-environments.js';
import { allResults, rlClient } from '../support/rl.js';

/** In nats, for any one token. llama.cpp keeps its cache in 16 bits. docs/chat-policy.md has what was measured. */
const tolerance = 0.05;

const skip = !hasLlama() && withoutLlama;
const local = await Local.start();
after(() => local.destroy());
const coppice = rlClient(local);
const temporalAddress = `127.0.0.1:${local.port + 1}`;

const cli = (...args) => runToEnd([...coppiceCommand, 'rollout', ...args], local.variables);
const parseLines = (text) => text.split('\n').filter(Boolean).map(JSON.parse);

function writeLines(name, values) {
  const path = join(local.dataDir, name);
  writeFileSync(path, values.map((value) => `${JSON.stringify(value)}\n`).join(''));
  return path;
}

async function recompute(...files) {
  const command = [trainerPython.find(), join(repository, 'test/long/recompute_logprobs.py'), transformersFolder()];
  const { status, stdout, stderr } = await runToEnd([...command, ...files], { OMP_NUM_THREADS: '1' });
  assert.equal(status, 0, stderr);
  return parseLines(stdout);
}

test('exported logprobs are those that transformers computes from the ids', { skip }, async (t) => {
  const llama = await startLlama();
  t.after(llama.stop);
  const metadata = { language: '中文' };
  const tasks = writeLines('tasks.jsonl', [
    { id: 'greet', instruction: 'Repeat: 你好🌍 привет', verify: 'true', metadata },
  ]);
  async function exported(name, parameters, ...flags) {
    const model = ['--policy', 'chat', '--base-url', llama.baseUrl, '--model', llama.model, '--commands', 'fenced'];
    const wishes = ['--require-tokens', '--weights-version', 'v7', '--parameters', JSON.stringify(parameters)];
    const started = await cli(tasks, ...model, ...wishes, '--max-steps', '3', '--detach', ...flags);
    assert.equal(started.status, 0, started.stderr);
    const out = join(local.dataDir, name);
    const { status, stderr } = await cli('export', started.stdout.trim(), '--out', out);
    assert.equal(status, 0, stderr);
    return parseLines(readFileSync(out, 'utf8'));
  }
  // A model this small needs a grammar to write a command at all. Logprobs are from before the grammar.
  const grammarOf = (words) => `root ::= "\`\`\`bash\\necho " ${words} "\\n\`\`\`"`;
  const sampled = await exported(
    'sampled.jsonl',
    { temperature: 1, grammar: grammarOf('("你好" | "🌍" | "привет" | "ça"){2,3} "🌍"') },
    '--group',
    '2',
  );
  const greedy = await exported('greedy.jsonl', { temperature: 0, grammar: grammarOf('"你好🌍"') });
  const free = await exported('free.jsonl', { temperature: 0, max_tokens: 14 }, '--system-prompt', 'Repeat the text.');

  const stepsOf = (sequences) => sequences.map(({ turns }) => turns.map(({ step }) => step));
  for (const member of [0, 1]) {
    assert.deepEqual(stepsOf(sampled.filter((one) => one.member === member)).flat(), [0, 1, 2]);
  }
  assert.deepEqual(stepsOf(greedy), [[0, 1, 2]]);
  const all = [...sampled, ...greedy, ...free];
  for (const { group, reward, metadata: carried, turns } of all) {
    assert.deepEqual([group, reward, carried, turns[0].weightsVersion], [0, 1, metadata, 'v7']);
  }

  const shifted = all.map((sequence) => ({ ...sequence, tokenIds: [1, ...sequence.tokenIds.slice(0, -1)] }));
  const [report, ofShifted] = await recompute(writeLines('all.jsonl', all), writeLines('shifted.jsonl', shifted));
  t.diagnostic(`${JSON.stringify(report)}; shifted: ${ofShifted.maxError} at most, ${ofShifted.meanError} on average`);
  assert.ok(report.partsOfCharacters >= 30, `only ${report.partsOfCharacters} tokens were a part of a character`);
  assert.ok(report.maxError < tolerance, `a logprob is off by ${report.maxError}`);
  assert.ok(ofShifted.maxError > 20 * tolerance, `shifted ids are off by only ${ofShifted.maxError}`);

  const said = [];
  for (const episode of new Set(all.map((sequence) => sequence.episode))) {
    const { steps } = await local.call('GET', `/coppice/v1/episodes/${episode}/trajectory`);
    said.push(...steps.filter(({ source }) => source === 'agent'));
  }
  // A reply that is cut inside a character has that much more in its ids.
  assert.deepEqual(
    report.replies.map((text) => text.replace(/\ufffd$/, '')),
    said.map(({ message }) => message),
  );
  assert.match(said[0].observation.results[0].content, /🌍\n$/);
});

test('a tool call that is not ASCII is parsed, and has all its tokens', { skip }, async (t) => {
  // SmolLM2's own template has no tools. Qwen's has the same special tokens.
  const template = join(trainerPython.find(), '../../lib/python3.12/site-packages/trl/chat_templates/qwen2_5.jinja');
  const llama = await startLlama('--chat-template-file', template);
  t.after(llama.stop);
  const call = { id: 'a', type: 'function', function: { name: 'bash', arguments: '{"command":"echo 你好"}' } };
  const question = { role: 'user', content: 'Again.' };
  const example = [question, { role: 'assistant', content: '', tool_calls: [call] }];
  const messages = [...example, ...example, ...example, question];
  const request = { model: llama.model, messages, tools: [bashTool], temperature: 0, max_tokens: 60 };
  const reply = await sample(new ChatServer(llama, undefined, 1e7, t.signal), request);
  assert.deepEqual(JSON.parse(reply.body.choices[0].message.tool_calls[0].function.arguments), {
    command: 'echo 你好',
  });

  const { promptTokenIds: prompt, completionTokenIds: ids, logprobs } = remarksOf(llama, request, reply);
  const zeros = prompt.map(() => 0);
  const sequence = {
    tokenIds: [...prompt, ...ids],
    lossMask: [...zeros, ...ids.map(() => 1)],
    logprobs: [...zeros, ...logprobs],
    turns: [{ start: prompt.length, end: prompt.length + ids.length }],
  };
  const [report] = await recompute(writeLines('call.jsonl', [sequence]));
  t.diagnostic(JSON.stringify(report));
  assert.match(report.replies[0], /^<tool_call>.*echo 你好.*<\/tool_call>$/s);
  assert.ok(report.partsOfCharacters > 0 && report.maxError < tolerance);
});

test('an export fails with the cause if a server gave no ids, after it has written the rest', async (t) => {
  const chat = await startChatServer(({ instruction }) =>
    instruction === 'bare' ? completion({ content: 'Done.' }) : undefined,
  );
  t.after(chat.stop);
  const tasks = await coppice.addTasks(['bare', 'whole'].map((id) => ({ id, instruction: id, verify: 'true' })));
  const { rolloutId } = await coppice.startRollout({ tasks, policy: chat.policy });
  const { status, stdout, stderr } = await cli('export', rolloutId);
  assert.equal(status, 1);
  assert.match(stderr, /\(bare, group 0\): Step 0 has no promptTokenIds, completionTokenIds, logprobs/);
  assert.deepEqual(
    parseLines(stdout).map(({ task, group }) => [task, group]),
    [['whole', 1]],
  );
});

const misaligned = { command: 'true', completionTokenIds: [1, 2, 3], logprobs: [-1] };
const bothLengths = /logprobs: has 1 value\(s\), but completionTokenIds has 3/;

test("a caller's tokens are checked, and a branch's inherited turns can be masked", async (t) => {
  const parent = await coppice.reset({ id: 'own', instruction: 'Act.', verify: 'true' });
  t.after(() => parent.close());
  await assert.rejects(parent.step(misaligned), { status: 400, message: bothLengths });
  const connection = await Connection.connect({ address: temporalAddress });
  t.after(() => connection.close());
  const workflow = new Client({ connection }).workflow.getHandle(`episode-${parent.episodeId}`);
  const updating = workflow.executeUpdate('step', { args: [{ index: 0, ...misaligned }] });
  await assert.rejects(updating, ({ cause }) => cause.type === 'BadRequest' && bothLengths.test(cause.message));
  await parent.step({ command: 'true', promptTokenIds: [1], completionTokenIds: [2], logprobs: [-2], extra: { a: 1 } });
  const [branch] = await parent.branch();
  t.after(() => branch.close());
  await branch.step({ command: 'true', promptTokenIds: [1, 2, 3], completionTokenIds: [4], logprobs: [-4] });
  await branch.grade();
  const path = `/coppice/v1/episodes/${branch.episodeId}/sequences`;
  const [kept] = (await local.call('GET', path)).sequences;
  const [masked] = (await local.call('GET', `${path}?inherited=mask`)).sequences;
  assert.deepEqual(
    [kept.tokenIds, kept.lossMask, masked.lossMask, kept.reward],
    [[1, 2, 3, 4], [0, 1, 0, 1], [0, 0, 0, 1], 1],
  );
  assert.deepEqual(
    kept.turns.map(({ extra, isInherited }) => [extra, isInherited]),
    [
      [{ a: 1 }, true],
      [null, false],
    ],
  );
  await branch.step('true');
  await assert.rejects(local.call('GET', path), /Step 2 has no promptTokenIds/);
});

test("lengths that disagree end a policy's episode with their cause, and no reward", async (t) => {
  Runtime.install({ logger: new DefaultLogger('ERROR') });
  const connection = await NativeConnection.connect({ address: temporalAddress });
  t.after(() => connection.close());
  const worker = await Worker.create({ connection, taskQueue: 'mine', activities: { act: async () => misaligned } });
  const tasks = await coppice.addTasks([{ id: 'any', instruction: 'Act.', verify: 'true' }]);
  const rollout = await coppice.startRollout({ tasks, policy: { type: 'activity', taskQueue: 'mine' }, attempts: 1 });
  const [{ reward, error }] = await worker.runUntil(allResults(rollout));
  assert.match(error, bothLengths);
  assert.equal(reward, null);
});

test("Harbor's models validate an agent's own conversation", { skip: !findHarbor() && withoutHarbor }, async (t) => {
  const rl = scratchCatalog(t);
  const trajectory = toAtif(await rl.storyOf(await recordOf(rl, agentActions)), 'whole');
  const validate = () =>
    runToEnd([findHarbor(), '-m', 'harbor.utils.trajectory_validator', writeLines('trajectory.json', [trajectory])]);
  const { status, stdout, stderr } = await validate();
  assert.equal(status, 0, stdout + stderr);
  trajectory.steps[2].tool_calls.pop();
  assert.notEqual((await validate()).status, 0);
});
