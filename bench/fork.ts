/** Fork time against dirty memory, for Coppice and for copying first. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { rmSync } from 'node:fs';
import { Floor } from './floor.js';
import { dirty, type LocalCluster, run, samplesPerRound, settle, templateWithNoise, withLocal } from './harness.js';
import { type Row, Samples, timed } from './rows.js';

export const dirtySizesMb = [0, 512, 2048];

async function sample(
  cluster: LocalCluster,
  template: string,
  samples: Samples,
  dirtyMb: number,
  verifies: boolean,
): Promise<void> {
  const source = await cluster.create({}, template);
  const pid = await dirty(cluster, source, dirtyMb);
  await settle(cluster);
  await cluster.stages.begin();
  let startedAt = performance.now();
  const note = (name: string) => (): void => samples.add(`${name} ${dirtyMb}`, performance.now() - startedAt);
  const [first] = await cluster.fork(source);
  samples.add(`at ${dirtyMb}: call returns`, performance.now() - startedAt);
  await Promise.all([run(first, 'true').then(note('child')), run(source, 'true').then(note('source'))]);
  await cluster.stages.end(samples, `at ${dirtyMb}`, performance.now() - startedAt);
  startedAt = performance.now();
  const [last] = await cluster.fork(source);
  await run(last, 'true').then(note('second'));

  if (verifies) {
    const checking = await last.commands.connect(pid, { timeoutMs: 0 });
    await last.commands.sendStdin(pid, '\n');
    await checking.wait();
  }
  await cluster.killAll();
}

async function copyFirst(cluster: LocalCluster, floor: Floor, dirtyMb: number): Promise<number> {
  const source = await floor.prepare();
  const child = await floor.prepare();
  const memoryFile = floor.copyOf('memoryFile');
  await (await source.start()).run(`noise hold ${dirtyMb}`, 'ready');
  execFileSync('sync');
  await settle(cluster);
  const ms = await timed(async () => (await child.start(await source.copyDirtyPagesTo(memoryFile))).run('true'));
  assert.match(await child.run('cat /proc/[0-9]*/comm 2> /dev/null; true'), /^noise$/m);
  for (const vm of [source, child]) await vm.destroy();
  rmSync(memoryFile);
  return ms;
}

export const benchFork = (rounds: number): Promise<Row[]> =>
  withLocal({ COPPICE_BASE_MEMORY_MB: '2560' }, async (cluster) => {
    const template = await templateWithNoise(cluster);
    const floor = await Floor.of(cluster, template);
    const samples = new Samples();
    await sample(cluster, template, new Samples(), 0, false);
    for (let round = 1; round <= rounds; round++) {
      for (const dirtyMb of dirtySizesMb) {
        await sample(cluster, template, samples, dirtyMb, round === rounds);
        samples.add(`copy-first ${dirtyMb}`, await copyFirst(cluster, floor, dirtyMb));
      }
      for (let more = 1; more < samplesPerRound; more++) {
        for (const dirtyMb of [0, 2048]) await sample(cluster, template, samples, dirtyMb, false);
      }
    }
    const bySize = (name: string, measure: string): Row => ({
      measure,
      figures: dirtySizesMb.map((mb) => `${mb} MiB: ${samples.show(`${name} ${mb}`)}`).join(', '),
      samples: Object.fromEntries(dirtySizesMb.map((mb) => [mb, samples.all[`${name} ${mb}`]])),
    });
    return [
      bySize('child', "fork to the child's first command"),
      bySize('source', "fork to the source's next command"),
      bySize('copy-first', "copy-first to the child's first command"),
      samples.ratio('the child at 2 GiB dirty, against a child at 0', 'child 2048', 'child 0', { atMost: 1.1 }),
      samples.ratio('the source at 2 GiB dirty, against a child at 0', 'source 2048', 'child 0', { atMost: 1.2 }),
      samples.ratio('the source at 2 GiB dirty, against the source at 512 MiB', 'source 2048', 'source 512', {
        atMost: 1.5,
      }),
      samples.ratio('a second fork straight after, at 2 GiB against 0', 'second 2048', 'second 0', { atMost: 1.5 }),
      samples.ratio('copy-first at 2 GiB dirty, against the child', 'copy-first 2048', 'child 2048', { atLeast: 3 }),
      ...[0, 2048].map((mb) => samples.breakdown(`fork at ${mb} MiB, by stage`, `at ${mb}: `)),
    ];
  });
