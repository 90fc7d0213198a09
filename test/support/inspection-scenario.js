import assert from 'node:assert/strict';
import { startChatServer } from './chat-server.js';
import { coppiceCommand, runToEnd } from './processes.js';
import { allResults, rlClient } from './rl.js';

const verifyWith = (flags) => `printf '\\033[31mchecking\\033[0m\\n'; cat app/status; grep -${flags} fixed app/status`;

export const serviceTask = {
  id: 'service',
  instruction: 'Make the service say that it is fixed.',
  setup: 'mkdir app; echo broken > app/status',
  verify: verifyWith('qx'),
};

/** It takes capitals too, so the last step passes. */
export const correctedTask = { ...serviceTask, verify: verifyWith('qix') };

export const askServer = 'curl -sf 127.0.0.1:$PORT/status';

/** Step 3 solves the task. Step 7 breaks it, and leaves the file's size and time as they were. */
const moves = [
  'cd app; export PORT=8123; note=remembered',
  `python3 -m http.server -b 127.0.0.1 $PORT &> /dev/null & for _ in {1..300}; do ${askServer} && break; sleep 0.5; done`,
  'echo fixed > status',
  askServer,
  `printf '\\033[32mgreen\\033[0m \\033]0;title\\007\\033[2J\\302\\233 <b>bold</b>\\rStep 99\\n'`,
  'set -e; touch -r status ../stamp',
  'echo FIXED > status; touch -r ../stamp status',
];

/** Gives the rollout, its results, and the requests that its model has had. */
export async function rollOutService(t, cluster, request = {}) {
  const model = await startChatServer(({ outputs }) => moves[outputs.length]);
  t.after(model.stop);
  const rollout = await rlClient(cluster).startRollout({
    tasks: [serviceTask],
    policy: model.policy,
    episode: { keep: 'failed' },
    ...request,
  });
  return { rollout, results: await allResults(rollout), requests: model.requests };
}

export function commandLineOf(cluster) {
  const run = (...args) => runToEnd([...coppiceCommand, ...args], cluster.variables);
  async function coppice(...args) {
    const { status, stdout, stderr } = await run(...args);
    assert.equal(status, 0, stderr);
    return stdout;
  }
  async function refusal(...args) {
    const { status, stderr } = await run(...args);
    assert.notEqual(status, 0);
    return stderr;
  }
  return { run, coppice, refusal, json: async (...args) => JSON.parse(await coppice(...args, '--json')) };
}

/** For both drivers. */
export async function enterKeptEpisode(t, cluster) {
  const { coppice } = commandLineOf(cluster);
  const client = rlClient(cluster);
  const model = await startChatServer(({ outputs }) => moves.slice(0, 3)[outputs.length]);
  t.after(model.stop);
  const episode = await client.reset(serviceTask, { policy: model.policy, keep: 'all' });
  assert.deepEqual((await episode.awaitEnd()).checkpoints, [0, 1, 2, 3, 4]);

  const seen = await coppice(
    'episodes',
    'shell',
    episode.episodeId,
    '--step',
    '2',
    `echo $note \${PWD##*/}; ${askServer}`,
  );
  assert.equal(seen, 'remembered app\nbroken\n');
  const { files } = await episode.diff({ from: 2, to: 3, path: '/home' });
  assert.deepEqual(
    files.map(({ path, patch }) => [path, patch]),
    [['/home/user/app/status', '@@ -1,1 +1,1 @@\n-broken\n+fixed']],
  );
  assert.deepEqual((await episode.blame({ from: 2, to: 3, concurrency: 1 })).changes, [
    { step: 3, since: 2, before: 0, after: 1 },
  ]);
}
