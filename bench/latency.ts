/** From the SDK's call to the result of a first command, against the floor. */
import { setTimeout as sleep } from 'node:timers/promises';
import type { Sandbox } from 'e2b';
import { withEmptyUpdate } from './empty-update.js';
import { Floor } from './floor.js';
import { type LocalCluster, run, samplesPerRound, settle, withLocal } from './harness.js';
import { type Row, Samples, timed } from './rows.js';

const siblings = 16;

async function floorOf(floor: Floor, count: number, startsVmmsAhead = false): Promise<number> {
  const vms = await Promise.all(Array.from({ length: count }, () => floor.prepare()));
  if (startsVmmsAhead) await Promise.all(vms.map((vm) => vm.startVmm()));
  await sleep(300);
  const ms = await timed(() => Promise.all(vms.map(async (vm) => (await vm.start()).run('true'))));
  for (const vm of vms) await vm.destroy();
  return ms;
}

async function measure(
  cluster: LocalCluster,
  samples: Samples,
  name: string,
  call: () => Promise<Sandbox>,
): Promise<Sandbox> {
  await settle(cluster);
  await cluster.stages.begin();
  const startedAt = performance.now();
  const sandbox = await call();
  samples.add(`${name}: call returns`, performance.now() - startedAt);
  await run(sandbox, 'true');
  const totalMs = performance.now() - startedAt;
  samples.add(name, totalMs);
  await cluster.stages.end(samples, name, totalMs);
  return sandbox;
}

async function round(cluster: LocalCluster, floor: Floor, samples: Samples): Promise<void> {
  await settle(cluster);
  samples.add('floor', await floorOf(floor, 1));
  samples.add('floor ahead', await floorOf(floor, 1, true));
  const sandbox = await measure(cluster, samples, 'create', () => cluster.create());
  await sandbox.pause();
  await measure(cluster, samples, 'resume', () => cluster.connect(sandbox.sandboxId));
  const child = await measure(cluster, samples, 'fork', async () => (await cluster.fork(sandbox))[0]);

  await settle(cluster);
  const bare = await (await floor.prepare()).start();
  for (let repeat = 0; repeat <= 3; repeat++) {
    const bareMs = await timed(() => bare.run('true'));
    const ms = await timed(() => run(child, 'true'));
    if (repeat === 0) continue;
    samples.add('bare command', bareMs);
    samples.add('command', ms);
  }
  await bare.destroy();
  await cluster.killAll();
}

function rowsOf(samples: Samples, name: string, atMost: number): Row[] {
  return [
    samples.ratio(`${name}, against the floor`, name, 'floor', { atMost }),
    samples.ratio(`${name}: time that no VM work covers, against an empty update`, `${name}: outside`, 'update', {
      atMost: 0.5,
    }),
    samples.breakdown(`${name}, by stage`, `${name}: `),
  ];
}

export const benchLatency = (rounds: number): Promise<Row[]> =>
  withLocal({}, async (cluster) => {
    const floor = await Floor.of(cluster, 'base');
    const samples = new Samples();
    await withEmptyUpdate(cluster, async (update) => {
      for (let warming = 0; warming < 10; warming++) await update();
      await round(cluster, floor, new Samples());
      for (let done = 0; done < samplesPerRound * rounds; done++) {
        await round(cluster, floor, samples);
        await settle(cluster);
        samples.add('update', await timed(update));
      }
    });
    return [
      ...Object.entries({ create: 1.05, resume: 1.05, fork: 1.1 }).flatMap(([name, most]) =>
        rowsOf(samples, name, most),
      ),
      { measure: 'the floor with its VMM started ahead, as a standby is', figures: samples.show('floor ahead') },
      samples.ratio('a command on a running sandbox, against the bare link', 'command', 'bare command', {
        atMost: 1.1,
      }),
    ];
  });

export const benchHot = (rounds: number): Promise<Row[]> =>
  withLocal({ COPPICE_SPARE_VMS: '2' }, async (cluster) => {
    const floor = await Floor.of(cluster, 'base');
    const samples = new Samples();
    for (let done = -2; done < 2 * rounds; done++) {
      await measure(cluster, done < 0 ? new Samples() : samples, 'hot', () => cluster.create());
      await cluster.killAll();
      await sleep(2000);
      if (done >= 0) samples.add('floor', await floorOf(floor, 1));
    }
    return [
      samples.ratio('create from a hot template, against the floor', 'hot', 'floor', { atMost: 1 }),
      samples.breakdown('hot, by stage', 'hot: '),
    ];
  });

export const benchWide = (rounds: number): Promise<Row[]> =>
  withLocal({}, async (cluster) => {
    const floor = await Floor.of(cluster, 'base');
    const samples = new Samples();
    for (let done = 0; done < rounds; done++) {
      const source = await cluster.create();
      await run(source, 'true');
      await settle(cluster);
      samples.add('floor', await floorOf(floor, siblings));
      samples.add(
        'fork',
        await timed(async () => Promise.all((await cluster.fork(source, siblings)).map((child) => run(child, 'true')))),
      );
      await cluster.killAll();
    }
    return [
      samples.ratio(`fork of ${siblings} until all have answered, against the floor`, 'fork', 'floor', { atMost: 1.3 }),
    ];
  });
