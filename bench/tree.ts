import assert from 'node:assert/strict';
import { Coppice, type Result, type RolloutRequest } from 'coppice';
import { startChatServer } from '../test/support/chat-server.js';
import { type LocalCluster, withLocal } from './harness.js';
import type { Row } from './rows.js';

const leaves = 16;
const steps = 20;
const lookEveryMs = 50;
const hash = (megabytes: number): string => `head -c ${megabytes}M /dev/zero | sha256sum >> log`;
const task = {
  id: 'work',
  instruction: 'Hash.',
  setup: hash(200),
  verify: `test $(wc -l < log) = ${steps + 1}`,
};

/** Counts every VM that holds a sandbox, so set-ups, starts, checkpoints and verifiers are in it. */
async function sandboxSecondsOf(cluster: LocalCluster, request: Omit<RolloutRequest, 'tasks' | 'groupSize'>) {
  const coppice = new Coppice({ url: cluster.url, apiKey: cluster.options.apiKey });
  let ms = 0;
  let lookedAt = performance.now();
  const timer = setInterval(() => {
    const now = performance.now();
    ms += (now - lookedAt) * new Set(cluster.vms().flatMap(({ sandboxId }) => sandboxId ?? [])).size;
    lookedAt = now;
  }, lookEveryMs);
  const results: Result[] = [];
  try {
    // One at a time, so that neither waits longer for a core than the other.
    const rollout = await coppice.startRollout({ ...request, tasks: [task], groupSize: leaves, concurrency: 1 });
    for await (const group of rollout.groups()) results.push(...group);
  } finally {
    clearInterval(timer);
  }
  assert.deepEqual(
    results.map(({ reward }) => reward),
    Array(leaves).fill(1),
  );
  const stepsRun = results.reduce((sum, { lineage }) => sum + steps - (lineage?.at(-1)?.step ?? 0), 0);
  return { seconds: ms / 1000, stepsRun };
}

export const benchTree = (): Promise<Row[]> =>
  withLocal({}, async (cluster) => {
    const chat = await startChatServer(() => hash(8));
    const policy = { ...chat.policy, type: 'chat' } as const;
    try {
      const episode = { maxSteps: steps };
      const bare = await sandboxSecondsOf(cluster, { policy, episode: { ...episode, checkpointSeconds: 0 } });
      const plain = await sandboxSecondsOf(cluster, { policy, episode });
      // Last, so that whatever an earlier run leaves behind counts against it.
      const tree = await sandboxSecondsOf(cluster, { policy, episode, tree: { seed: 1 } });
      const against = ({ seconds, stepsRun }: typeof plain): string =>
        `${tree.seconds.toFixed(0)} s for ${tree.stepsRun} steps against ${seconds.toFixed(0)} s for ${stepsRun}`;
      return [
        {
          measure: `sandbox time of a random tree of ${leaves} leaves over ${steps} steps, against a plain group`,
          figures: against(plain),
          target: { value: tree.seconds / plain.seconds, atMost: 0.6 },
        },
        {
          measure: 'the same against a plain group that gives up its checkpoints',
          figures: `${against(bare)}, or ${(tree.seconds / bare.seconds).toFixed(2)}`,
        },
      ];
    } finally {
      chat.stop();
    }
  });
