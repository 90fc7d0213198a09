/** What page faults through FUSE cost at native speed, which an emulated guest hides. touch.c stands for the VMM. */
import assert from 'node:assert/strict';
import { execFileSync, spawn } from 'node:child_process';
import { readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { randomId } from '../dist/domain/keys.js';
import type { Frozen } from '../dist/host/vmm/driver.js';
import type { Vms } from '../dist/host/vmm/vms.js';
import { addon } from '../dist/native/addon.js';
import type { StorageClient } from '../dist/storage/daemon/client.js';
import type { HostPaths } from '../dist/storage/host-paths.js';
import { runsOf } from '../dist/storage/page-map.js';
import { decodeSnapshot } from '../dist/storage/snapshot-file.js';
import { memoryOf } from '../dist/storage/working-set.js';
import { BareHost, run } from '../test/support/bare-host.js';
import { samplesPerRound } from './harness.js';
import { type Row, Samples } from './rows.js';

const writtenBit = 2 ** 31;
const restMs = 50;

interface Taken {
  readonly snapshotId: string;
}

interface Host {
  readonly paths: HostPaths;
  readonly storage: StorageClient;
  readonly vms: Vms;
  boot(size: object): Promise<Taken>;
  restore(snapshot: Taken): Promise<object>;
  capture(vm: object, whileFrozen: (frozen: Frozen) => Promise<void>): Promise<Taken>;
  destroy(): Promise<void>;
}

function* pagesOf(runs: Uint32Array): Generator<number> {
  for (const [first, pages] of runsOf(runs)) for (let page = first; page < first + pages; page++) yield page;
}

/** A new snapshot, of which no page is cached yet, and the pages that its own source's start had written. */
async function takeSnapshot(host: Host, template: Taken): Promise<Taken & { written: Set<number> }> {
  const vm = await host.restore(template);
  await run(vm, 'bash -lc true');
  const written = new Set<number>();
  const { snapshotId } = await host.capture(vm, async ({ memory }) => {
    assert.ok('spans' in memory);
    for (const span of memory.spans) {
      const runs = await addon().findAnonymousPages(memory.pid, span.address, span.pages, true);
      for (const page of pagesOf(runs)) written.add(span.page + page);
    }
  });
  await host.storage.call('awaitLocal', snapshotId);
  return { snapshotId, written };
}

function workingSetOf(host: Host, { snapshotId }: Taken): Uint32Array {
  const { workingSet } = decodeSnapshot(readFileSync(join(host.paths.snapshots, snapshotId)));
  assert.ok(workingSet);
  return memoryOf(workingSet);
}

/** In no order, as a guest's kernel comes to them. */
function writePageList(workingSet: Uint32Array, written: Set<number>, file: string): number[] {
  const scatter = (page: number): number => Math.imul(page, 0x9e3779b1);
  const pages = [...pagesOf(workingSet)].sort((a, b) => scatter(a) - scatter(b));
  writeFileSync(file, Uint32Array.from(pages.map((page) => page + (written.has(page) ? writtenBit : 0))));
  return pages;
}

/** The process is up before the clock starts, so that nothing hides what `begin` sets going. */
async function touch(command: readonly [string, string, string], begin?: () => Promise<void>) {
  const child = spawn(command[0], command.slice(1), { stdio: ['pipe', 'pipe', 'inherit'] });
  const lines = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  await lines.next();
  await sleep(restMs);
  const startedAt = process.hrtime.bigint();
  const beginning = begin?.();
  child.stdin.write('\n');
  const [endedAt, sum] = String((await lines.next()).value).split(' ');
  await beginning;
  return { ms: Number(BigInt(endedAt ?? '') - startedAt) / 1e6, sum };
}

const dropFromCache = (file: string) => execFileSync('dd', [`if=${file}`, 'iflag=nocache', 'count=0', 'status=none']);

async function sample(host: Host, template: Taken, program: string, samples: Samples): Promise<void> {
  const snapshot = await takeSnapshot(host, template);
  const list = join(host.paths.scratch, 'pages');
  const plainFile = join(host.paths.scratch, 'plain');
  const vmId = randomId();
  const workingSet = workingSetOf(host, snapshot);
  const pages = writePageList(workingSet, snapshot.written, list);
  samples.add('pages', pages.length);
  samples.add('written', pages.filter((page) => snapshot.written.has(page)).length);
  const { memoryFile } = await host.storage.call('attach', vmId, snapshot.snapshotId);
  const readAhead = (): Promise<void> => host.vms.workingSets.prefetch(snapshot.snapshotId, memoryFile);
  const sums = new Set<string | undefined>();
  const measure = async (name: string, file: string, begin?: () => Promise<void>): Promise<void> => {
    const { ms, sum } = await touch([program, file, list], begin);
    samples.add(name, ms);
    sums.add(sum);
  };

  await measure('first', memoryFile, readAhead);
  await measure('sibling', memoryFile, readAhead);
  dropFromCache(memoryFile);
  await measure('on demand', memoryFile);
  dropFromCache(memoryFile);
  await addon().prefetch(memoryFile, workingSet);
  await measure('head start', memoryFile);

  execFileSync('cp', ['--sparse=always', memoryFile, plainFile]);
  execFileSync('sync', [plainFile]);
  // The copy's holes are not cached until they are read.
  await touch([program, plainFile, list]);
  await measure('plain', plainFile);
  dropFromCache(plainFile);
  await measure('plain from disk', plainFile);

  assert.equal(sums.size, 1, 'The pages differ between the files');
  rmSync(plainFile);
  await host.storage.call('detach', vmId);
  await host.storage.call('unpin', `test-${snapshot.snapshotId}`);
}

export async function benchFaults(rounds: number): Promise<Row[]> {
  const host = (await BareHost.start()) as unknown as Host;
  const samples = new Samples();
  try {
    const program = join(host.paths.scratch, 'touch');
    const source = fileURLToPath(new URL('touch.c', import.meta.url));
    execFileSync('cc', ['-O2', '-Wall', '-Wextra', '-Werror', source, '-o', program]);
    const template = await host.boot({ cpuCount: 1, memoryMb: 512 });
    for (let count = 0; count < samplesPerRound * rounds; count++) await sample(host, template, program, samples);
  } finally {
    await host.destroy();
  }
  const pages = samples.median('pages');
  const perPage = (name: string): string => `${name} ${((1000 * samples.median(name)) / pages).toFixed(2)}`;
  const measure = 'touching a working set through the daemon, against a cached plain file';
  return [
    samples.ratio(`${measure}: first VM`, 'first', 'plain', { atMost: 2 }),
    samples.ratio(`${measure}: a sibling`, 'sibling', 'plain', { atMost: 1.1 }),
    {
      measure: 'a first VM whose VMM starts so slowly that the read-ahead has ended',
      figures: samples.show('head start'),
    },
    {
      measure: 'a first VM with nothing read ahead, and from a plain file that is not cached',
      figures: `${samples.show('on demand')}, and ${samples.show('plain from disk')}`,
    },
    {
      measure: `µs for each of the set's ${Math.round(pages)} pages, of which ${Math.round(samples.median('written'))} are written`,
      figures: ['first', 'head start', 'sibling', 'plain', 'on demand', 'plain from disk'].map(perPage).join(', '),
    },
  ];
}
