import { statfs } from 'node:fs/promises';
import { Counter, Gauge } from 'prom-client';
import { ignore, SharedWork, within } from '../domain/async.js';
import { readyWhen } from '../domain/process/readiness.js';
import type { Admission } from '../host/sandboxes/admission.js';
import type { Lease } from '../host/cluster/lease.js';
import type { Sandboxes } from '../host/sandboxes/sandboxes.js';
import type { StorageClient } from '../storage/daemon/client.js';
import type { DaemonStatus, DaemonUsage } from '../storage/daemon/protocol.js';
import type { HostPaths } from '../storage/host-paths.js';

const daemonWaitMs = 2000;

interface Observed {
  readonly storage: StorageClient;
  readonly sandboxes: Sandboxes;
  readonly admission: Admission;
  readonly lease: Lease;
  readonly paths: HostPaths;
}

function reading(name: string, help: string, read: () => number | Promise<number>): void {
  new Gauge({
    name: `coppice_${name}`,
    help,
    async collect() {
      this.set(await read());
    },
  });
}

function total(name: string, help: string, read: () => Promise<number | undefined>): void {
  new Counter({
    name: `coppice_${name}`,
    help,
    async collect() {
      const count = await read();
      this.reset();
      this.inc(count ?? 0);
    },
  });
}

/** The worker speaks for the storage daemon too, which stays small by serving no HTTP. */
export function observeHost({ storage, sandboxes, admission, lease, paths }: Observed): void {
  readyWhen('lease', () => lease.isValid);

  // One question for each scrape. A daemon that is stuck, or older than this worker, leaves its figures NaN.
  const asking = new SharedWork<Partial<DaemonStatus & DaemonUsage>>();
  const ask = <Value>(call: Promise<Value>) => within(daemonWaitMs, 'The daemon', call).catch(ignore);
  const daemon = () =>
    asking.run('', async () => {
      const [status, usage] = await Promise.all([ask(storage.call('status')), ask(storage.call('usage'))]);
      return { ...status, ...usage };
    });

  reading('lease_held', 'Whether the host may run VMs', () => Number(lease.isValid));
  reading('sandboxes', 'Running on this host', () => sandboxes.all().length);
  for (const name of ['capacity', 'used', 'promised'] as const) {
    reading(`memory_${name}_bytes`, `Memory for VMs: ${name}`, () => admission.report()[`${name}Mb`] * 2 ** 20);
  }
  const diskBytes = (blocks: 'bavail' | 'blocks') => () =>
    statfs(paths.layers).then(
      (disk) => disk[blocks] * disk.bsize,
      () => NaN,
    );
  reading('disk_free_bytes', "Of the disk that has the host's layers", diskBytes('bavail'));
  reading('disk_size_bytes', "Of the disk that has the host's layers", diskBytes('blocks'));
  reading('holders', 'Stopped VMMs that hold a snapshot', async () => (await daemon()).holderIds?.length ?? NaN);
  reading(
    'cache_bytes',
    'Local data that the store has too',
    async () => ((await daemon()).cache?.usedMb ?? NaN) * 2 ** 20,
  );
  reading('not_durable_snapshots', 'Snapshots only here', async () => (await daemon()).snapshotsNotDurable ?? NaN);
  reading('not_durable_bytes', "Snapshots' data only here", async () => (await daemon()).bytesNotDurable ?? NaN);
  reading('vms_waiting_for_disk', 'VMs whose writes are held', async () => (await daemon()).vmsWaitingForDisk ?? NaN);
  reading('unreadable_files', "In the host's data folder", async () => (await daemon()).unreadableFiles ?? NaN);
  total('disk_faults_total', 'VMs that were ended over their disks', async () => (await daemon()).diskFaults);
  total('save_failures_total', 'Failed attempts to save to the disk', async () => (await daemon()).saveFailures);
  new Counter({
    name: 'coppice_cache_reads_total',
    help: "VMs' reads that were answered from this host at once, and those that waited for the store",
    labelNames: ['result'],
    async collect() {
      const { reads } = await daemon();
      this.reset();
      for (const [result, count] of Object.entries(reads ?? {})) this.inc({ result }, count);
    },
  });
}
