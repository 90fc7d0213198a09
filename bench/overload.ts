import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { settle, withLocal } from './harness.js';
import { type Row, Samples, timed } from './rows.js';

const burstSize = 300;
const queueSeconds = 10;
/** Into the burst: while it arrives and its first VMs start, and once the host is full. */
const killsAfterMs = [500, 5000];

const settings = {
  // Room for four.
  COPPICE_HOST_MEMORY_MB: '2048',
  COPPICE_OVERCOMMIT: '1',
  COPPICE_QUEUE_SECONDS: String(queueSeconds),
};

export const benchOverload = (rounds: number): Promise<Row[]> =>
  withLocal(settings, async (cluster) => {
    const samples = new Samples();
    const statuses = new Map<number, number>();
    const create = async (): Promise<void> => {
      const { status } = await cluster.request('POST', '/v2/sandboxes', { templateID: 'base', timeout: 3600 });
      assert.ok([201, 429, 503].includes(status), `A create got ${status}`);
      statuses.set(status, (statuses.get(status) ?? 0) + 1);
    };
    for (let round = 0; round < rounds; round++) {
      const bystanders = await Promise.all(killsAfterMs.map(() => cluster.create()));
      for (const idle of await Promise.all(killsAfterMs.map(() => cluster.create()))) {
        await settle(cluster);
        samples.add('idle', await timed(() => idle.kill()));
      }
      await settle(cluster);
      const kills = bystanders.map(async (bystander, at) => {
        await sleep(killsAfterMs[at]);
        samples.add(`kill ${at}`, await timed(() => bystander.kill()));
      });
      const answers = await Promise.all(Array.from({ length: burstSize }, () => timed(create)));
      samples.add('slowest', Math.max(...answers));
      await Promise.all(kills);
      await cluster.killAll();
    }
    const slowestMs = Math.max(...(samples.all.slowest ?? []));
    const counts = [...statuses].map(([status, count]) => `${count} × ${status}`).join(', ');
    return [
      {
        measure: `The slowest answer to ${burstSize} creates with room for 4, against the queue's time`,
        figures: `${(slowestMs / 1000).toFixed(1)} against ${queueSeconds} s; ${counts}`,
        target: { value: slowestMs / 1000 / queueSeconds, atMost: 1.5 },
      },
      ...killsAfterMs.map((afterMs, at) =>
        samples.ratio(`A kill ${afterMs} ms into that burst, against an idle one`, `kill ${at}`, 'idle', { atMost: 5 }),
      ),
    ];
  });
