/**
 * A first command on a host that has no page of the snapshot, against the same once it has. For each sample the host's disk
 * is wiped. Its new processes then start one sandbox of an unrelated template, as on any host that is in service.
 */
import { setTimeout as sleep } from 'node:timers/promises';
import { ignore } from '../dist/domain/async.js';
import { randomId } from '../dist/domain/keys.js';
import { controlQueue } from '../dist/domain/temporal/names.js';
import { targetOfName } from '../dist/storage/catalog/templates.js';
import { type FleetCluster, type FleetMachine, run, samplesPerRound, startFleet } from './harness.js';
import { quantile, type Row, Samples, timed } from './rows.js';

const storeDelayMs = 20;
const restMs = 300;
/** After a cold start the host unpacks the nearby pages, which must not slow the next sample. */
const unpackingMs = 1000;

/** Boots the image of `base` once more, which gives a template that shares no pack with it. */
async function bootAnother(fleet: FleetCluster, { hostId }: FleetMachine, name: string): Promise<string> {
  const { cpuCount, memoryMb, diskMb } = (await fleet.catalog.templates.resolve('base', undefined)).build.machine;
  const size = { cpuCount, memoryMb, diskMb };
  const args = [{ hostId, target: targetOfName(name), fingerprint: name, size, timeScale: 1 }];
  await fleet.withTemporal(({ workflow }) =>
    workflow.execute('buildBaseTemplate', { workflowId: randomId(), taskQueue: controlQueue, args }),
  );
  return name;
}

/** Of a sandbox that has done some work, so that its pages are in the packs of three uploads. */
async function takeSnapshot(fleet: FleetCluster): Promise<string> {
  const sandbox = await fleet.create();
  await run(sandbox, 'python3 -c "import json, os"; head -c 1M /dev/urandom > first');
  await fleet.checkpoint(sandbox, 'durable');
  await run(sandbox, 'head -c 10M /dev/urandom > second; sync');
  const { snapshotId } = await sandbox.createSnapshot();
  await fleet.record(sandbox, 'durable');
  await sandbox.kill();
  return snapshotId;
}

/** Counts all that the host asks of the store until it is quiet again, but for the heartbeats of its lease. */
async function start(fleet: FleetCluster, host: FleetMachine, template: string, name: string, samples: Samples) {
  const { s3 } = fleet;
  await sleep(restMs);
  let requests = 0;
  s3.onRequest = ({ url = '', socket }) => {
    if (socket.remoteAddress === host.address && !url.includes('/hosts/')) requests++;
  };
  const bytesBefore = s3.bytes.downloaded;
  samples.add(name, await timed(async () => run(await fleet.create({}, template), 'true')));
  await sleep(restMs);
  s3.onRequest = undefined;
  samples.add(`${name} requests`, requests);
  samples.add(`${name} MiB`, (s3.bytes.downloaded - bytesBefore) / 2 ** 20);
  await fleet.killAll();
  if (requests > 0) await sleep(unpackingMs);
}

function rowsOf(kind: string, samples: Samples): Row[] {
  const requests = samples.all[`cold ${kind} requests`] ?? [];
  const median = quantile(requests, 0.5);
  const most = quantile(requests, 1);
  const measure = `first command from a ${kind} on a cold host, the store answering after ${storeDelayMs} ms`;
  return [
    samples.ratio(`${measure}, against a warm host`, `cold ${kind}`, `warm ${kind}`, { atMost: 1.5 }),
    {
      measure: 'the most requests to the store that such a start made',
      figures: `median ${median}, for ${samples.median(`cold ${kind} MiB`).toFixed(1)} MiB`,
      target: { value: most, atMost: 12 },
      samples: { requests },
    },
  ];
}

export async function benchCold(rounds: number): Promise<Row[]> {
  const fleet = await startFleet();
  try {
    const host = await fleet.addMachine({ COPPICE_SPARE_VMS: '0' });
    const templates = { snapshot: await takeSnapshot(fleet), template: await bootAnother(fleet, host, 'second') };
    const unrelated = await bootAnother(fleet, host, 'third');
    fleet.s3.delayMs = storeDelayMs;
    const samples = new Samples();
    for (let count = 0; count < samplesPerRound * rounds; count++) {
      await host.powerOff({ wipe: true });
      await host.start();
      // The API may be closing the connection that was idle meanwhile.
      await fleet.call('GET', '/coppice/v1/hosts').catch(ignore);
      await start(fleet, host, unrelated, 'new host', samples);
      for (const [kind, template] of Object.entries(templates)) {
        for (const state of ['cold', 'warm']) await start(fleet, host, template, `${state} ${kind}`, samples);
      }
    }
    return [
      ...Object.keys(templates).flatMap((kind) => rowsOf(kind, samples)),
      {
        measure: "a template's cold start as the first that a host's processes make",
        figures: samples.show('new host'),
      },
    ];
  } finally {
    await fleet.destroy();
  }
}
