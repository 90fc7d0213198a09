/** What a checkpoint costs its source, and up to how much dirty memory it costs less in place than in a new VMM. */
import { setTimeout as sleep } from 'node:timers/promises';
import { Floor } from './floor.js';
import { dirty, type LocalCluster, run, samplesPerRound, settle, templateWithNoise, withLocal } from './harness.js';
import { type Row, Samples, timed } from './rows.js';

const thresholdSizesMb = [16, 64, 128, 256];

/** A new sandbox each time, so that all of the dirty memory differs from the snapshot before. */
async function sample(cluster: LocalCluster, template: string, samples: Samples, dirtyMb: number): Promise<void> {
  const sandbox = await cluster.create({}, template);
  await run(sandbox, 'true');
  await dirty(cluster, sandbox, dirtyMb);
  await settle(cluster);
  await run(sandbox, 'true');
  samples.add('warm', await timed(() => run(sandbox, 'true')));
  await cluster.stages.begin();
  const callMs = await timed(() => cluster.checkpoint(sandbox, 'held'));
  const nextMs = await timed(() => run(sandbox, 'true'));
  samples.add('next', nextMs);
  samples.add(`both at ${dirtyMb}`, callMs + nextMs);
  samples.add('checkpoint: call returns', callMs);
  await cluster.stages.end(samples, 'checkpoint', callMs + nextMs);
  await sandbox.kill();
}

export const benchCheckpoint = (rounds: number): Promise<Row[]> =>
  withLocal({}, async (cluster) => {
    const template = await templateWithNoise(cluster);
    const floor = await Floor.of(cluster, template);
    const samples = new Samples();
    await sample(cluster, template, new Samples(), 16);
    for (let done = 0; done < samplesPerRound * rounds; done++) {
      await sample(cluster, template, samples, 16);
      const bare = await floor.prepare();
      await sleep(300);
      samples.add('floor', await timed(() => bare.start()));
      await bare.destroy();
    }
    return [
      samples.ratio("the source's next command, 16 MiB dirty, against a warm one", 'next', 'warm', { atMost: 1.5 }),
      samples.ratio(
        "the source stands still, against the floor's restore and wake",
        'checkpoint: standstill',
        'floor',
        {
          atMost: 0.15,
        },
      ),
      samples.breakdown('checkpoint, by stage', 'checkpoint: '),
    ];
  });

export const benchThreshold = (rounds: number): Promise<Row[]> =>
  withLocal({ COPPICE_IN_PLACE_MB: '1024' }, (staying) =>
    withLocal({ COPPICE_IN_PLACE_MB: '0' }, async (moving) => {
      const sideOf = async (name: string, cluster: LocalCluster) => ({
        name,
        cluster,
        template: await templateWithNoise(cluster),
        samples: new Samples(),
      });
      const sides = [await sideOf('in place', staying), await sideOf('in a new VMM', moving)];
      for (let round = 0; round < rounds; round++) {
        for (const dirtyMb of thresholdSizesMb) {
          for (const { cluster, template, samples } of sides) await sample(cluster, template, samples, dirtyMb);
        }
      }
      return sides.map(({ name, samples }) => ({
        measure: `a checkpoint and the next command, ${name}`,
        figures: thresholdSizesMb.map((mb) => `${mb} MiB: ${samples.show(`both at ${mb}`)}`).join(', '),
        samples: samples.all,
      }));
    }),
  );
