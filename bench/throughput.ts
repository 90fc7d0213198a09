import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { rmSync } from 'node:fs';
import { Readable } from 'node:stream';
import { Floor } from './floor.js';
import { run, settle, withLocal } from './harness.js';
import { type Row, Samples, timed } from './rows.js';

const fileMb = 256;
const mebibyte = randomBytes(1 << 20);
const content = (): Buffer[] => Array<Buffer>(fileMb).fill(mebibyte);
/** Past the guest's cache, so that the disk is what is measured. */
const diskLines = {
  'disk write': `dd if=/dev/zero of=raw bs=1M count=${fileMb} oflag=direct conv=fsync status=none`,
  'disk read': 'dd if=raw of=/dev/null bs=1M iflag=direct status=none',
};

async function drain(pieces: AsyncIterable<Uint8Array>): Promise<void> {
  let bytes = 0;
  for await (const piece of pieces) bytes += piece.length;
  assert.equal(bytes, fileMb << 20);
}

export const benchThroughput = (rounds: number): Promise<Row[]> =>
  withLocal({}, async (cluster) => {
    const floor = await Floor.of(cluster, 'base');
    const samples = new Samples();
    for (let round = 0; round < rounds; round++) {
      const diskFile = floor.copyOf('diskFile');
      const bare = await (await floor.prepare()).start({ diskFile });
      const sandbox = await cluster.create();
      const both = async (name: string, plain: () => Promise<unknown>, ours: () => Promise<unknown>): Promise<void> => {
        for (const [label, work] of [
          [`bare ${name}`, plain],
          [name, ours],
        ] as const) {
          execFileSync('sync');
          samples.add(label, await timed(work));
        }
      };
      await Promise.all([bare.run('true'), run(sandbox, 'true')]);
      await settle(cluster);
      for (const [name, line] of Object.entries(diskLines)) {
        await both(
          name,
          () => bare.run(line),
          () => run(sandbox, line),
        );
      }
      const path = '/home/user/large';
      const patient = { requestTimeoutMs: 0 };
      await both(
        'upload',
        () => bare.guest.files.write(path, { uid: 1000, gid: 1000, home: '' }, content()),
        () => sandbox.files.write(path, Readable.toWeb(Readable.from(content())) as ReadableStream, patient),
      );
      await both(
        'download',
        () => drain(bare.guest.files.read(path)),
        async () => drain(await sandbox.files.read(path, { format: 'stream', ...patient })),
      );
      await Promise.all([bare.destroy(), cluster.killAll()]);
      rmSync(diskFile);
    }
    const rate = (name: string): string => `${((1000 * fileMb) / samples.median(name)).toFixed(0)} MiB/s`;
    return ['upload', 'download', ...Object.keys(diskLines)].map((name) => ({
      ...samples.ratio(`${name} of ${fileMb} MiB: its rate against the bare one`, `bare ${name}`, name, {
        atLeast: 0.7,
      }),
      figures: `${rate(name)} against ${rate(`bare ${name}`)}`,
    }));
  });
