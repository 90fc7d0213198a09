import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { json } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { Coppice } from 'coppice';
import { type LocalCluster, samplesPerRound, withLocal } from './harness.js';
import { type Row, Samples } from './rows.js';

const modelMs = 200;
const warmUpCalls = 3;
/** On this namespace's loopback. Guests are let through to it, so that they can also call the model directly. */
const model = { host: '10.0.2.3', port: 8000 };
const baseUrl = `http://${model.host}:${model.port}/v1`;

/** As vLLM answers, with a token for every four bytes. */
function completionFor(request: unknown): string {
  const said = Array.from({ length: 50 }, (_, id) => id);
  const choice = {
    message: { role: 'assistant', content: 'word'.repeat(said.length) },
    finish_reason: 'stop',
    token_ids: said,
    logprobs: { content: said.map(() => ({ logprob: -0.5 })) },
  };
  const prompt = Array.from({ length: JSON.stringify(request).length >> 2 }, (_, id) => id);
  return JSON.stringify({ choices: [choice], prompt_token_ids: prompt });
}

async function measure(cluster: LocalCluster, checkpointEvery: 0 | 1, calls: number): Promise<Row> {
  const policy = {
    type: 'agent',
    baseUrl,
    model: 'scripted',
    command: `python3 -c "$SOURCE" ${baseUrl} ${warmUpCalls + calls}`,
    env: { SOURCE: readFileSync(new URL('gateway_agent.py', import.meta.url), 'utf8') },
  } as const;
  const coppice = new Coppice({ url: cluster.url, apiKey: cluster.options.apiKey });
  const task = { id: 'calls', instruction: '', verify: 'true' };
  const episode = await coppice.reset(task, { policy, checkpointEvery, checkpointSeconds: 0, maxSteps: 10_000 });
  const { nextIndex, reason } = await episode.awaitEnd();
  assert.equal(nextIndex, warmUpCalls + calls, reason ?? undefined);
  const printed = (await episode.trajectory()).extra.agent_exit?.output ?? '';
  const samples = new Samples();
  for (const [name, times] of Object.entries(JSON.parse(printed) as Record<string, number[]>)) {
    for (const ms of times.slice(warmUpCalls)) samples.add(name, ms);
  }
  const checkpoints = checkpointEvery ? 'a checkpoint at each' : 'no checkpoints';
  const what = `a guest's call of ${modelMs} ms through the gateway, with ${checkpoints}, against a direct one`;
  return samples.ratio(what, 'gateway', 'direct', { atMost: 1.1 });
}

export async function benchGateway(rounds: number): Promise<Row[]> {
  execFileSync('ip', ['address', 'replace', model.host, 'dev', 'lo']);
  const server = createServer({ requireHostHeader: false }, (request, response) => {
    void Promise.all([json(request), sleep(modelMs)]).then(([body]) => response.end(completionFor(body)));
  });
  await once(server.listen(model.port, model.host), 'listening');
  try {
    return await withLocal({ COPPICE_NETWORK_ALLOW: `${model.host}:${model.port}` }, async (cluster) => [
      await measure(cluster, 1, 2 * rounds * samplesPerRound),
      await measure(cluster, 0, 2 * rounds * samplesPerRound),
    ]);
  } finally {
    server.close();
  }
}
