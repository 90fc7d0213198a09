/** A first command on a host with an empty disk, against the same once that host has the snapshot. */
import { setTimeout as sleep } from 'node:timers/promises';
import { ignore } from '../dist/domain/async.js';
import { type FleetCluster, type FleetMachine, run, startFleet } from './harness.js';
import { quantile, type Row, Samples, timed } from './rows.js';

const samplesPerRound = 4;
const storeDelayMs = 20;
const restMs = 500;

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
  // The API may be closing the connection that was idle during the host's restart.
  await fleet.call('GET', '/coppice/v1/hosts').catch(ignore);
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
}

function rowsOf(kind: string, samples: Samples): Row[] {
  const requests = samples.all[`cold ${kind} requests`] ?? [];
  const [median, most] = [quantile(requests, 0.5), quantile(requests, 1)];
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
    const templates = { template: 'base', snapshot: await takeSnapshot(fleet) };
    fleet.s3.delayMs = storeDelayMs;
    const samples = new Samples();
    for (let count = 0; count < samplesPerRound * rounds; count++) {
      for (const [kind, template] of Object.entries(templates)) {
        await host.powerOff({ wipe: true });
        await host.start();
        for (const state of ['cold', 'warm']) await start(fleet, host, template, `${state} ${kind}`, samples);
      }
    }
    return Object.keys(templates).flatMap((kind) => rowsOf(kind, samples));
  } finally {
    await fleet.destroy();
  }
}
