/** What a guest gets of the disk and the network beside one that floods both, and beside one that only computes. */
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { createServer, type Socket } from 'node:net';
import { Readable } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Sandbox } from 'e2b';
import { ignore } from '../domain/async.js';
import { run, withLocal } from './harness.js';
import { type Row, Samples } from './rows.js';

const address = '198.51.100.20';
const seconds = 4;
const limitMb = { disk: 20, network: 10 };
const limits = {
  COPPICE_VM_DISK_MB_PER_SECOND: String(limitMb.disk),
  COPPICE_VM_DISK_OPS_PER_SECOND: '500',
  COPPICE_VM_NETWORK_MB_PER_SECOND: String(limitMb.network),
};
const source = 8001;
const sink = 8002;

/** Each moves data until it is stopped, and then says how much. */
const loads = {
  'disk writes': 'dd if=/dev/zero of=written bs=1M count=128 oflag=direct conv=notrunc',
  'disk reads': 'dd if=written of=/dev/null bs=1M iflag=direct',
  downloads: `dd of=/dev/null bs=1M < /dev/tcp/${address}/${source}`,
  uploads: `dd if=/dev/zero bs=64K > /dev/tcp/${address}/${sink}`,
};
const repeating = (load: string): string => `while :; do ${load} 2>/dev/null; done`;
const neighbours = {
  computing: 'while :; do :; done',
  flooding: `${Object.values(loads)
    .map((load) => `${repeating(load)} & ${repeating(load)} &`)
    .join(' ')} wait`,
};

function pour(socket: Socket): void {
  const zeros = Buffer.alloc(1 << 20);
  const endless: Readable = new Readable({ read: () => endless.push(zeros) });
  endless.pipe(socket.on('error', ignore));
}

/** In MiB a second. */
async function rateOf(sandbox: Sandbox, load: string): Promise<number> {
  const said = await run(sandbox, `{ timeout --foreground -s INT ${seconds} ${load}; true; } 2>&1`);
  const [, bytes, took] = /^(\d+) bytes .* copied, ([\d.]+) s/m.exec(said) ?? [];
  if (took === undefined) throw new Error(said);
  return Number(bytes) / Number(took) / 2 ** 20;
}

const measure = (rounds: number, settings: Record<string, string>): Promise<Samples> =>
  withLocal({ COPPICE_NETWORK_ALLOW: `${address}:${source},${address}:${sink}`, ...settings }, async (cluster) => {
    const samples = new Samples();
    const measured = await cluster.create();
    const neighbour = await cluster.create();
    for (const sandbox of [measured, neighbour]) await run(sandbox, loads['disk writes']);
    for (let round = 0; round < rounds; round++) {
      for (const [kind, script] of Object.entries(neighbours)) {
        const busy = await neighbour.commands.run(script, { background: true, timeoutMs: 0 });
        await sleep(2000);
        for (const [name, load] of Object.entries(loads)) samples.add(`${name} ${kind}`, await rateOf(measured, load));
        await busy.kill();
      }
    }
    return samples;
  });

function rowOf(samples: Samples, name: string, condition: string): Row & { share: number } {
  const flooding = samples.median(`${name} flooding`);
  const computing = samples.median(`${name} computing`);
  const figures = `${flooding.toFixed(1)} against ${computing.toFixed(1)} MiB/s`;
  return {
    measure: `${name} beside a flood, against beside a computation, ${condition}`,
    figures,
    share: flooding / computing,
  };
}

export async function benchNeighbours(rounds: number): Promise<Row[]> {
  execFileSync('ip', ['address', 'add', address, 'dev', 'lo']);
  const servers = [
    createServer(pour).listen(source, address),
    createServer((socket) => socket.on('error', ignore).resume()).listen(sink, address),
  ];
  await Promise.all(servers.map((server) => once(server.unref(), 'listening')));
  const limited = await measure(rounds, limits);
  const unlimited = await measure(rounds, {});
  const names = Object.keys(loads);
  const sharesOfLimit = names.map(
    (name) => limited.median(`${name} computing`) / (name.startsWith('disk') ? limitMb.disk : limitMb.network),
  );
  return [
    ...names
      .map((name) => rowOf(limited, name, 'with limits'))
      .map(({ share, ...row }) => ({ ...row, target: { value: share, atLeast: 0.7 } })),
    {
      measure: "A guest's highest rate, against its limit",
      figures: names.map((name, at) => `${name} ${sharesOfLimit[at]?.toFixed(2) ?? ''}`).join(', '),
      target: { value: Math.max(...sharesOfLimit), atMost: 1.3 },
    },
    ...names
      .map((name) => rowOf(unlimited, name, 'with no limits'))
      .map(({ share, ...row }) => ({ ...row, figures: `${share.toFixed(2)}: ${row.figures}` })),
  ];
}
