/** The least that any durable call costs: a Temporal update that runs one empty activity. */
import { fileURLToPath } from 'node:url';
import { NativeConnection, Worker } from '@temporalio/worker';
import '../test/support/quiet-temporal.js';
import type { LocalCluster } from './harness.js';

export async function withEmptyUpdate<Value>(
  cluster: LocalCluster,
  work: (update: () => Promise<unknown>) => Promise<Value>,
): Promise<Value> {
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
