/** A pause or a snapshot of a sandbox that has done a lot, against the least that any durable call costs. */
import assert from 'node:assert/strict';
import { withEmptyUpdate } from './empty-update.js';
import { dirty, run, samplesPerRound, settle, templateWithNoise, withLocal } from './harness.js';
import { type Row, Samples, timed } from './rows.js';

export const benchCapture = (rounds: number): Promise<Row[]> =>
  withLocal({ COPPICE_BASE_MEMORY_MB: '2560', COPPICE_GC_GRACE_SECONDS: '0' }, async (cluster) => {
    const template = await templateWithNoise(cluster);
    const samples = new Samples();
    await withEmptyUpdate(cluster, async (update) => {
      for (let warming = 0; warming < 10; warming++) await update();
      for (let round = 0; round < samplesPerRound * rounds; round++) {
        for (const name of ['pause', 'snapshot'] as const) {
          const sandbox = await cluster.create({}, template);
          await run(sandbox, 'noise print 1024 > written; sync');
          await dirty(cluster, sandbox, 2048);
          await settle(cluster);
          // Like the call below, after a rest.
          samples.add('update', await timed(update));
          await settle(cluster);
          await cluster.stages.begin();
          const ms = await timed(() =>
            name === 'pause' ? sandbox.pause() : sandbox.createSnapshot({ name: `bench-${round}` }),
          );
          samples.add(name, ms);
          await cluster.stages.end(samples, name, ms);
          await sandbox.kill();
          if (name === 'snapshot') await cluster.call('DELETE', `/templates/bench-${round}`);
        }
        // Each round would leave gigabytes in the store.
        const { state, message } = await cluster.collectGarbage();
        assert.equal(state, 'done', message);
      }
    });
    return ['pause', 'snapshot'].flatMap((name) => [
      samples.ratio(`${name} with 2 GiB dirty and 1 GiB written, against an empty update`, name, 'update', {
        atMost: name === 'pause' ? 2 : 2.5,
      }),
      samples.breakdown(`${name}, by stage`, `${name}: `),
    ]);
  });
