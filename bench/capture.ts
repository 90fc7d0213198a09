/** A pause or a snapshot of a sandbox that has done a lot, against the least that any durable call costs. */
import { fileURLToPath } from 'node:url';
import { DefaultLogger, NativeConnection, Runtime, Worker } from '@temporalio/worker';
import { dirty, type LocalCluster, run, settle, templateWithNoise, withLocal } from './harness.js';
import { type Row, Samples, timed } from './rows.js';

async function withEmptyUpdate<Value>(
  cluster: LocalCluster,
  work: (update: () => Promise<unknown>) => Promise<Value>,
): Promise<Value> {
  Runtime.install({ logger: new DefaultLogger('ERROR') });
  const connection = await NativeConnection.connect({ address: `127.0.0.1:${cluster.port + 1}` });
  const workflowsPath = fileURLToPath(new URL('empty-workflow.js', import.meta.url));
  const workflows = await Worker.create({ connection, taskQueue: 'bench', workflowsPath });
  const activities = await Worker.create({
    connection,
    taskQueue: 'bench-activities',
    activities: { nothing: () => Promise.resolve() },
  });
  const working = () =>
    cluster.withTemporal(async (temporal) => {
      const handle = await temporal.workflow.start('empty', { workflowId: 'empty', taskQueue: 'bench' });
      return work(() => handle.executeUpdate('nothing'));
    });
  return workflows.runUntil(() => activities.runUntil(working)).finally(() => connection.close());
}

export const benchCapture = (rounds: number): Promise<Row[]> =>
  withLocal({ COPPICE_BASE_MEMORY_MB: '2560' }, async (cluster) => {
    const template = await templateWithNoise(cluster);
    const samples = new Samples();
    await withEmptyUpdate(cluster, async (update) => {
      for (let warming = 0; warming < 10; warming++) await update();
      for (let round = 0; round < rounds; round++) {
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
      }
    });
    return ['pause', 'snapshot'].flatMap((name) => [
      samples.ratio(`${name} with 2 GiB dirty and 1 GiB written, against an empty update`, name, 'update', {
        atMost: 3,
      }),
      samples.breakdown(`${name}, by stage`, `${name}: `),
    ]);
  });
