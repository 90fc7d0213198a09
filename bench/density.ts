import { setTimeout as sleep } from 'node:timers/promises';
import type { Sandbox } from 'e2b';
import { mapLimited } from '../dist/domain/async.js';
import { type LocalCluster, run, settle, withLocal } from './harness.js';
import { type Row, Samples, timed } from './rows.js';

const runningCount = 100;
const pausedCount = 1000;
const batch = 20;

/** In turn on the crowded cluster, and on another that has ten sandboxes. */
const sampleReads = (crowded: LocalCluster, inCrowd: Sandbox): Promise<Samples> =>
  withLocal({}, async (quiet) => {
    const samples = new Samples();
    const source = await quiet.create();
    await quiet.fork(source, 9);
    await Promise.all([quiet, crowded].map(settle));
    // Until the last changes have left the index's window of what is recent.
    await sleep(12_000);
    for (let repeat = -5; repeat < 30; repeat++) {
      for (const [label, cluster, { sandboxId }] of [
        ['few', quiet, source],
        ['many', crowded, inCrowd],
      ] as const) {
        const paths = { get: `/sandboxes/${sandboxId}`, list: '/v2/sandboxes?limit=10', page: '/v2/sandboxes' };
        for (const [name, path] of Object.entries(paths)) {
          // Long enough that every list asks Temporal what has changed.
          await sleep(110);
          const ms = await timed(() => cluster.call('GET', path));
          if (repeat >= 0) samples.add(`${name} ${label}`, ms);
        }
      }
    }
    return samples;
  });

export const benchDensity = (): Promise<Row[]> =>
  withLocal({ COPPICE_STANDBY_VMMS: '0' }, async (cluster) => {
    const source = await cluster.create();
    await run(source, 'echo kept > file');
    const running = [source];
    const paused: Sandbox[] = [];
    while (paused.length < pausedCount) {
      const children = await cluster.fork(source, batch);
      await mapLimited(children, 4, (child) => child.pause());
      if (paused.push(...children) % 100 === 0) console.error(`${paused.length} paused`);
    }
    while (running.length < runningCount) {
      running.push(...(await cluster.fork(source, Math.min(batch, runningCount - running.length))));
    }
    const samples = await sampleReads(cluster, source);
    const [{ memory }] = (await cluster.call('GET', '/coppice/v1/hosts')) as [{ memory: { usedMb: number } }];

    const answers = async (sandbox: Sandbox): Promise<boolean> => (await sandbox.files.read('file')) === 'kept\n';
    const wake = async ({ sandboxId }: Sandbox): Promise<boolean> => {
      const sandbox = await cluster.connect(sandboxId);
      return answers(sandbox).finally(() => sandbox.kill());
    };
    const results = [...(await mapLimited(running, 4, answers)), ...(await mapLimited(paused, 4, wake))];
    const silent = results.filter((isRight) => !isRight).length;
    const figures = `${results.length - silent} answered; the running VMMs had ${memory.usedMb} MiB of their own`;
    return [
      {
        measure: `of ${runningCount} running and ${pausedCount} paused sandboxes, those with a wrong answer`,
        figures,
        target: { value: silent, atMost: 0 },
      },
      samples.ratio('get, against with 10 sandboxes', 'get many', 'get few', { atMost: 2 }),
      samples.ratio('a list of 10, against with 10 sandboxes', 'list many', 'list few', { atMost: 2 }),
      samples.ratio('a full page of 100, against the page of 10 with 10 sandboxes', 'page many', 'page few', {
        atMost: 2,
      }),
    ];
  });
