/** verifiers takes no runtime of ours, so it comes through its `e2b` one. Every address here is the test's own. */
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { readFileSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { json } from 'node:stream/consumers';
import { after, before, test } from 'node:test';
import { bashCall } from '../support/chat-server.js';
import { Local } from '../support/local.js';
import { coppiceCommand, repository, runToEnd } from '../support/processes.js';
import { runPython } from '../support/python.js';
import { machineAddress, startWorld } from '../support/world.js';
import { guestFiles, verifiersPython } from './verifiers.tools.js';

const skip = !verifiersPython.find() && verifiersPython.missing;
const folder = join(repository, 'test/long/verifiers');
const outside = '198.51.100.10';
const interceptionPort = 8600;
let world;
let local;
before(async () => {
  if (skip) return;
  world = await startWorld([outside], {});
  local = await Local.start({
    COPPICE_IMAGE_MAP: 'python:3.11-slim=template:with-uv',
    COPPICE_NETWORK_ALLOW: `${machineAddress}:${interceptionPort}`,
  });
  const built = await runToEnd([...coppiceCommand, 'template', 'build', 'with-uv', guestFiles()], local.variables);
  assert.equal(built.status, 0, built.stderr);
});
after(async () => {
  await local?.destroy();
  await world?.stop();
});

async function runVerifiers(...args) {
  await runPython(verifiersPython.find(), local, args, { HOME: local.dataDir, PYTHONPATH: folder, MODEL_KEY: 'none' });
  assert.deepEqual(await local.call('GET', '/v2/sandboxes'), []);
}

/** Streams, as the harness asks: one command if it is told to make the file, and then a last message. */
async function answerAsModel(request, response) {
  if (request.method !== 'POST') return response.writeHead(404).end();
  const { messages } = await json(request);
  const acts = String(messages.at(-1).content).includes('Make the file');
  const delta = acts ? { tool_calls: [bashCall('touch mark', { index: 0 })] } : { content: 'Done.' };
  const choice = { index: 0, delta: { role: 'assistant', ...delta }, finish_reason: acts ? 'tool_calls' : 'stop' };
  const chunk = { id: 'any', object: 'chat.completion.chunk', created: 0, model: 'scripted', choices: [choice] };
  response.writeHead(200, { 'content-type': 'text/event-stream' });
  response.end(`data: ${JSON.stringify(chunk)}\n\ndata: [DONE]\n\n`);
}

test('its runtime builds, runs commands, moves files and switches the network', { skip }, () =>
  runVerifiers(join(folder, 'runtime.py'), outside),
);

test('vf-eval runs its own bash harness in a guest that reaches nothing else, and scores it', { skip }, async (t) => {
  const model = createServer(answerAsModel);
  await once(model.listen(0, '127.0.0.1'), 'listening');
  t.after(() => model.close().closeAllConnections());
  const config = join(local.dataDir, 'eval.toml');
  writeFileSync(
    config,
    `
      model = "scripted"
      push = false
      output_dir = "${local.dataDir}"
      run.name = "eval"
      client = {base_url = "http://127.0.0.1:${model.address().port}/v1", api_key_var = "MODEL_KEY"}
      [env]
      taskset.id = "marks"
      agent.runtime = {type = "e2b", cpu = 1, memory = 0.5, allow = []}
      agent.harness = {id = "bash", env = {UV_DEFAULT_INDEX = "file:///index", UV_PYTHON_DOWNLOADS = "never"}}
      [env.interception]
      type = "server"
      tunnel = {type = "custom", url = "http://${machineAddress}:${interceptionPort}", port = ${interceptionPort}}
    `,
  );
  await runVerifiers(join(verifiersPython.find(), '../vf-eval'), '@', config, '--no-rich');
  const lines = readFileSync(join(local.dataDir, 'eval/traces.jsonl'), 'utf8').trim().split('\n');
  const traces = lines.flatMap((line) => JSON.parse(line).traces);
  assert.deepEqual(
    Object.fromEntries(
      traces.map(({ task, rewards, errors }) => [task.data.name, errors?.[0] ?? rewards.marked.score]),
    ),
    { 'Make the file mark.': 1, 'Do nothing.': 0 },
  );
});
