import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { readRoot } from '../dist/storage/remote/manifest.js';
import { packKey } from '../dist/storage/remote/pack.js';
import { type Cluster, type FleetCluster, run, startFleet, templateWithNoise, withLocal } from './harness.js';
import { median, type Row, timed } from './rows.js';

const mib = (bytes: number): string => `${(bytes / 2 ** 20).toFixed(1)} MiB`;
const smallCacheMb = 64;

function ratioRow(measure: string, [base, loaded]: readonly [number[], number[]], atMost: number): Row {
  const figures = `${Math.round(median(loaded))} ms against ${Math.round(median(base))} ms`;
  return { measure, figures, target: { value: median(loaded) / median(base), atMost } };
}

async function transfers(fleet: FleetCluster): Promise<Row[]> {
  const { s3, catalog } = fleet;
  const home = await fleet.addMachine();
  const sandbox = await fleet.create({}, await templateWithNoise(fleet));
  const uploadedBefore = s3.bytes.uploaded;
  await run(sandbox, 'noise print 10 > changed; sync');
  const { snapshotId: name } = await sandbox.createSnapshot();
  const { checkpoint } = await fleet.record(sandbox, 'durable');
  const uploaded = s3.bytes.uploaded - uploadedBefore;
  const packs = new Set((await readRoot(catalog.store, checkpoint.snapshotId))?.packs.map(packKey));
  const stored = (await catalog.store.list('packs/')).reduce(
    (sum, { key, bytes }) => sum + (packs.has(key) ? bytes : 0),
    0,
  );

  const digest = await run(
    sandbox,
    `noise print ${4 * smallCacheMb} | tee large | md5sum; sync; echo 3 | sudo tee /proc/sys/vm/drop_caches >&2`,
  );
  const { snapshotId: large } = await sandbox.createSnapshot();
  await fleet.record(sandbox, 'durable');
  await sandbox.kill();

  const cold = await fleet.addMachine({ COPPICE_CACHE_MB: String(smallCacheMb) });
  await catalog.fleet.decide(home.hostId, { draining: true });
  await sleep(1500);
  const downloadedBefore = s3.bytes.downloaded;
  const copy = await fleet.create({}, name);
  await run(copy, 'true');
  const downloaded = s3.bytes.downloaded - downloadedBefore;
  assert.equal((await fleet.record(copy)).hostId, cold.hostId);

  const isSame = (await run(await fleet.create({}, large), 'md5sum < large')) === digest;
  return [
    {
      measure: 'MiB uploaded by a snapshot after writing 10 MiB to a file',
      figures: mib(uploaded),
      target: { value: uploaded / 2 ** 20, atMost: 20 },
    },
    {
      measure: "share of a snapshot's stored bytes fetched for a first command on a cold host",
      figures: `${mib(downloaded)} of ${mib(stored)}`,
      target: { value: downloaded / stored, atMost: 0.25 },
    },
    {
      measure: `wrong reads of a ${4 * smallCacheMb} MiB file through a ${smallCacheMb} MiB cache`,
      figures: isSame ? 'same MD5' : 'different MD5',
      target: { value: Number(!isSame), atMost: 0 },
    },
  ];
}

async function snapshotAfterWrites(cluster: Cluster, rounds: number): Promise<Row> {
  const template = await templateWithNoise(cluster);
  const samples: [number[], number[]] = [[], []];
  for (let round = 0; round < rounds; round++) {
    for (const [index, writtenMb] of [0, 1024].entries()) {
      const sandbox = await cluster.create({}, template);
      await run(sandbox, `noise print ${writtenMb} > written; sync`);
      let snapshotId = '';
      const tookMs = await timed(async () => {
        snapshotId = (await sandbox.createSnapshot()).snapshotId;
      });
      samples[index]?.push(tookMs);
      console.error(`snapshot after writing ${writtenMb} MiB: ${Math.round(tookMs)} ms`);
      await cluster.record(sandbox, 'durable');
      await sandbox.kill();
      await cluster.call('DELETE', `/templates/${snapshotId}`);
    }
  }
  return ratioRow('snapshot call after writing 1 GiB to disk, against after writing nothing', samples, 1.25);
}

async function restoreAtDepth(cluster: Cluster, rounds: number): Promise<Row> {
  const sandbox = await cluster.create();
  const snapshots: string[] = [];
  for (let depth = 1; depth <= 50; depth++) {
    await run(sandbox, `head -c 64K /dev/urandom > level-${depth}; sync`);
    if (depth === 1 || depth === 50) snapshots.push((await sandbox.createSnapshot()).snapshotId);
    else await cluster.checkpoint(sandbox, 'held');
  }
  await cluster.record(sandbox, 'durable');
  await sandbox.kill();
  const samples: [number[], number[]] = [[], []];
  for (let round = 0; round <= 3 * rounds; round++) {
    for (const [index, snapshot] of snapshots.entries()) {
      const ms = await timed(async () => run(await cluster.create({}, snapshot), 'true'));
      if (round > 0) samples[index]?.push(ms);
      await cluster.killAll();
    }
  }
  return ratioRow('create to first command at depth 50, against depth 1', samples, 1.2);
}

export async function benchStorage(rounds: number): Promise<Row[]> {
  const fleet = await startFleet();
  const rows = await transfers(fleet).finally(() => fleet.destroy());
  return withLocal({}, async (local) => [
    ...rows,
    await snapshotAfterWrites(local, rounds),
    await restoreAtDepth(local, rounds),
  ]);
}
