/** What emulation hides: whole calls, from the SDK's to its answer, on a host whose VMM takes a fixed time. */
import assert from 'node:assert/strict';
import { withEmptyUpdate } from './empty-update.js';
import { type LocalCluster, samplesPerRound, settle, withLocal } from './harness.js';
import { type Row, Samples } from './rows.js';

const wideCount = 32;
const warmingRounds = 3;
const targets = { create: 1.15, resume: 1.15, 'fork of 1': 1.5, [`fork of ${wideCount}`]: 4 };

async function takeSamples(cluster: LocalCluster, update: () => Promise<unknown>, samples: Samples): Promise<void> {
  async function measure<Value>(name: string, call: () => Promise<Value>): Promise<Value> {
    await settle(cluster);
    const startedAt = performance.now();
    const value = await call();
    samples.add(name, performance.now() - startedAt);
    return value;
  }
  const sandbox = await measure('create', () => cluster.create());
  await sandbox.pause();
  await measure('resume', () => cluster.connect(sandbox.sandboxId));
  await measure('update', update);
  await measure('fork of 1', () => cluster.fork(sandbox));
  // The SDK takes no count above 20.
  const children = await measure(`fork of ${wideCount}`, () =>
    cluster.call('POST', `/sandboxes/${sandbox.sandboxId}/fork`, { count: wideCount }),
  );
  assert.equal((children as object[]).filter((child) => 'sandbox' in child).length, wideCount);
  await cluster.killAll();
}

export function benchControlPath(rounds: number): Promise<Row[]> {
  const preload = new URL('stand-in-preload.js', import.meta.url).href;
  return withLocal({ NODE_OPTIONS: `--import ${preload}` }, (cluster) =>
    withEmptyUpdate(cluster, async (update) => {
      const samples = new Samples();
      for (let done = 0; done < warmingRounds; done++) await takeSamples(cluster, update, new Samples());
      for (let done = 0; done < samplesPerRound * rounds; done++) await takeSamples(cluster, update, samples);
      return Object.entries(targets).map(([name, atMost]) =>
        samples.ratio(`${name} with a stand-in VMM, against an empty update`, name, 'update', { atMost }),
      );
    }),
  );
}
