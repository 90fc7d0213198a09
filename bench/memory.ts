import { setTimeout as sleep } from 'node:timers/promises';
import type { Sandbox } from 'e2b';
import { megabytesIn } from '../dist/host/memory-use.js';
import { Floor } from './floor.js';
import { dirty, dirtyMbOf, type LocalCluster, run, settle, templateWithNoise, withLocal } from './harness.js';
import type { Row } from './rows.js';

const count = 16;
const freedMb = 512;
const waitMs = 30_000;

const meanPss = (pids: readonly number[]): number =>
  pids.reduce((sum, pid) => sum + megabytesIn(`/proc/${pid}/smaps_rollup`, 'Pss'), 0) / pids.length;

async function idlePss(cluster: LocalCluster, sandboxes: readonly Sandbox[]): Promise<number> {
  for (const sandbox of sandboxes) await run(sandbox, 'true');
  await settle(cluster);
  return meanPss(
    cluster
      .vms()
      .flatMap(({ pid, sandboxId }) => (pid && sandboxes.some((each) => each.sandboxId === sandboxId) ? pid : [])),
  );
}

async function sharing(cluster: LocalCluster, template: string): Promise<Row[]> {
  const floor = await Floor.of(cluster, template);
  const bare = await Promise.all(Array.from({ length: count }, () => floor.prepare()));
  for (const vm of bare) await (await vm.start()).run('true');
  const floorMb = meanPss(bare.map(({ pid }) => pid));
  for (const vm of bare) await vm.destroy();

  const source = await cluster.create({}, template);
  const siblings = await cluster.fork(source, count);
  await source.kill();
  const siblingMb = await idlePss(cluster, siblings);
  await cluster.killAll();

  let last = await cluster.create({}, template);
  const chain = [last];
  while (chain.length < count) {
    [last] = await cluster.fork(last);
    chain.push(last);
  }
  const chainMb = await idlePss(cluster, chain);
  for (const sandbox of chain) await sandbox.pause();
  await settle(cluster);
  const processes = cluster.vms().length;
  await cluster.killAll();
  return [
    {
      measure: `PSS of an idle child among ${count} siblings, against the floor's`,
      figures: `${siblingMb.toFixed(1)} MiB against ${floorMb.toFixed(1)} MiB`,
      target: { value: siblingMb / floorMb, atMost: 1.2 },
    },
    { measure: `PSS of an idle sandbox in a chain of ${count}`, figures: `${chainMb.toFixed(1)} MiB` },
    {
      measure: `processes of ${count} paused sandboxes, once drained`,
      figures: String(processes),
      target: { value: processes, atMost: 0 },
    },
  ];
}

async function givenBack(
  cluster: LocalCluster,
  sandbox: Sandbox,
  measure: string,
  free: () => Promise<unknown>,
): Promise<Row> {
  const beforeMb = dirtyMbOf(cluster, sandbox);
  const startedAt = Date.now();
  await free();
  const share = (): number => (beforeMb - dirtyMbOf(cluster, sandbox)) / freedMb;
  while (share() < 0.8 && Date.now() - startedAt < waitMs) await sleep(250);
  return {
    measure,
    figures: `after ${((Date.now() - startedAt) / 1000).toFixed(1)} s`,
    target: { value: share(), atLeast: 0.8 },
  };
}

async function returning(cluster: LocalCluster, template: string): Promise<Row[]> {
  const source = await cluster.create({}, template);
  const shared = await dirty(cluster, source, 128);
  const [freer] = await cluster.fork(source);
  // It frees pages that it shares with the source, and then its own.
  await freer.commands.kill(shared);
  const own = await dirty(cluster, freer, freedMb);
  const rows = [
    await givenBack(cluster, freer, `share of ${freedMb} freed MiB that is back with the host`, () =>
      freer.commands.kill(own),
    ),
  ];
  await sleep(10_000);
  await run(freer, `noise print ${freedMb + 96} > cached; sync`);
  rows.push(await givenBack(cluster, freer, `the same, of an idle guest's page cache`, () => Promise.resolve()));
  // This fails unless every page of the sibling's is as it was written.
  const checking = await source.commands.connect(shared, { timeoutMs: 0 });
  await source.commands.sendStdin(shared, '\n');
  await checking.wait();
  return rows;
}

export const benchMemory = (): Promise<Row[]> =>
  withLocal({ COPPICE_BASE_MEMORY_MB: '1024', COPPICE_STANDBY_VMMS: '0' }, async (cluster) => {
    const template = await templateWithNoise(cluster);
    return [...(await sharing(cluster, template)), ...(await returning(cluster, template))];
  });
