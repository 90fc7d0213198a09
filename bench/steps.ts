import assert from 'node:assert/strict';
import { join } from 'node:path';
import { Coppice } from 'coppice';
import { manifestKey, readRoot, tableKey } from '../dist/storage/remote/manifest.js';
import { packKey } from '../dist/storage/remote/pack.js';
import { FolderStore } from '../dist/storage/stores/folder-store.js';
import { type LocalCluster, settle, withLocal } from './harness.js';
import { median, quantile, type Row, Samples, timed } from './rows.js';

interface Workload {
  /** Starts the names of its samples. */
  readonly prefix: string;
  readonly steps: number;
  /** What each step does before it counts. */
  readonly work: string;
}

const heavyMb = 32;
/** Few, since the whole benchmark should take under three minutes. */
const maxHeavyRounds = 2;
const short: Workload = { prefix: '', steps: 50, work: '' };
const heavy: Workload = { prefix: 'heavy ', steps: 4, work: `head -c ${heavyMb}M /dev/urandom > data; ` };
const task = { id: 'steps', instruction: 'Count.', setup: ': > log', verify: 'true' };

/** For each of a sandbox's checkpoints, the bytes of the objects that it added to the store. */
async function bytesStoredBy(
  store: FolderStore,
  sandboxId: string,
  steps: number,
  before: ReadonlySet<string>,
): Promise<number[]> {
  const sizes = new Map((await store.list('')).map(({ key, bytes }) => [key, bytes]));
  const counted = new Set(before);
  const added: number[] = [];
  for (let step = 1; step <= steps; step++) {
    const snapshotId = `${sandboxId}e1t${step}`;
    const root = await readRoot(store, snapshotId);
    assert.ok(root, `The store lacks the checkpoint of step ${step}`);
    const tables = [...root.memory, ...root.disk].map(({ tableId }) => tableKey(tableId));
    const keys = [...new Set([manifestKey(snapshotId), ...tables, ...root.packs.map(packKey)])].filter(
      (key) => !counted.has(key),
    );
    added.push(keys.reduce((sum, key) => sum + (sizes.get(key) ?? NaN), 0));
    for (const key of keys) counted.add(key);
  }
  return added;
}

async function runEpisode(
  cluster: LocalCluster,
  { prefix, steps, work }: Workload,
  checkpointEvery: 0 | 1,
  samples: Samples,
): Promise<void> {
  const name = prefix + (checkpointEvery ? 'each' : 'none');
  const store = new FolderStore(join(cluster.dataDir, 'store'));
  const coppice = new Coppice({ url: cluster.url, apiKey: cluster.options.apiKey });
  const episode = await coppice.reset(task, { checkpointEvery, checkpointSeconds: 0 });
  await settle(cluster);
  const before = new Set((await store.list('')).map(({ key }) => key));
  await cluster.stages.begin();
  const ms = await timed(async () => {
    for (let step = 1; step <= steps; step++) {
      const startedAt = performance.now();
      const { output, durationMs } = await episode.step(`${work}echo ${step} >> log; wc -l < log`);
      samples.add(`${name}: step`, performance.now() - startedAt);
      samples.add(`${name}: its command`, durationMs);
      assert.equal(output, `${step}\n`);
    }
  });
  samples.add(name, ms);
  await cluster.stages.end(samples, name, ms / steps);
  const { checkpoints, sandboxId } = await episode.describe();
  assert.equal(checkpoints.length, 1 + checkpointEvery * steps);
  await settle(cluster);
  if (checkpointEvery) {
    for (const bytes of await bytesStoredBy(store, sandboxId ?? '', steps, before)) {
      samples.add(`${prefix}MiB`, bytes / 2 ** 20);
    }
  }
  await episode.close();
}

async function compare(cluster: LocalCluster, workload: Workload, rounds: number, samples: Samples): Promise<void> {
  for (let round = 0; round < rounds; round++) {
    for (const every of round % 2 ? ([1, 0] as const) : ([0, 1] as const)) {
      await runEpisode(cluster, workload, every, samples);
    }
  }
}

export const benchSteps = (rounds: number): Promise<Row[]> =>
  withLocal({}, async (cluster) => {
    const samples = new Samples();
    // Warms the workers' code, which would otherwise slow whichever side came first.
    await runEpisode(cluster, short, 0, new Samples());
    await compare(cluster, short, rounds, samples);
    await compare(cluster, heavy, Math.min(rounds, maxHeavyRounds), samples);
    const heavyRatio = samples.median('heavy each') / samples.median('heavy none');
    const stored = samples.all.MiB ?? [];
    return [
      samples.ratio(
        `an episode of ${short.steps} short steps with a checkpoint after each, against none`,
        'each',
        'none',
        {
          atMost: 1.5,
        },
      ),
      samples.breakdown('milliseconds of a step, and of its parts, with a checkpoint', 'each: '),
      samples.breakdown('the same with none', 'none: '),
      {
        measure: 'MiB that such a checkpoint adds to the store',
        figures: `${median(stored).toFixed(2)} (${quantile(stored, 0.95).toFixed(2)}), of ${stored.length}`,
        target: { value: median(stored), atMost: 2 },
        samples: { MiB: stored },
      },
      {
        measure: `an episode of ${heavy.steps} steps that each write ${heavyMb} MiB, with a checkpoint after each, against none`,
        figures:
          `${samples.show('heavy each')} against ${samples.show('heavy none')}, or ${heavyRatio.toFixed(2)} times; ` +
          `a checkpoint adds ${samples.median('heavy MiB').toFixed(0)} MiB to the store`,
        samples: Object.fromEntries(Object.entries(samples.all).filter(([name]) => name.startsWith(heavy.prefix))),
      },
    ];
  });
