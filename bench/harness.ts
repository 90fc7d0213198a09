import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { readFileSync, rmSync } from 'node:fs';
import type { IncomingMessage } from 'node:http';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import type { Client } from '@temporalio/client';
import type { Sandbox } from 'e2b';
import { deferred } from '../dist/domain/async.js';
import { privateMbOf } from '../dist/host/memory-use.js';
import type { Catalog } from '../dist/storage/catalog/catalog.js';
import { StorageClient } from '../dist/storage/daemon/client.js';
import { Fleet } from '../test/support/fleet.js';
import { freePorts, Local } from '../test/support/local.js';
import { Stages } from './stages.js';

/** So that the default five rounds give a latency 20 samples. */
export const samplesPerRound = 4;

type Settings = Readonly<Record<string, string>>;

/** The parts of the tests' harness that benchmarks use. */
export interface Cluster {
  create(options?: object, template?: string): Promise<Sandbox>;
  connect(sandboxId: string): Promise<Sandbox>;
  fork(sandbox: Sandbox, count?: number): Promise<[Sandbox, ...Sandbox[]]>;
  call(method: string, path: string, body?: object): Promise<unknown>;
  request(method: string, path: string, body: object): Promise<{ status: number }>;
  record(sandbox: Sandbox, wait?: string): Promise<{ hostId: string; checkpoint: { snapshotId: string } }>;
  checkpoint(sandbox: Sandbox, wait?: string): Promise<unknown>;
  collectGarbage(): Promise<{ state: string; message?: string }>;
  killAll(): Promise<void>;
  destroy(): Promise<void>;
}

export interface LocalCluster extends Cluster {
  readonly url: string;
  readonly port: number;
  readonly options: { readonly apiKey: string };
  readonly dataDir: string;
  readonly paths: { readonly socket: string };
  readonly stages: Stages;
  withTemporal<Value>(work: (temporal: Client) => Promise<Value>): Promise<Value>;
  vms(): { pid?: number; sandboxId?: string }[];
}

export interface FleetMachine {
  readonly hostId: string;
  readonly address: string;
  start(): Promise<unknown>;
  powerOff(options: { wipe: boolean }): Promise<void>;
}

export interface FleetCluster extends Cluster {
  readonly s3: {
    readonly bytes: { uploaded: number; downloaded: number };
    delayMs: number;
    onRequest?: (request: IncomingMessage) => void;
  };
  readonly catalog: Catalog;
  withTemporal<Value>(work: (temporal: Client) => Promise<Value>): Promise<Value>;
  addMachine(settings?: Settings): Promise<FleetMachine>;
}

export const startFleet = () => Fleet.start({}) as Promise<unknown> as Promise<FleetCluster>;

export async function withLocal<Value>(
  settings: Settings,
  work: (cluster: LocalCluster) => Promise<Value>,
): Promise<Value> {
  const monitorPort = await freePorts(3);
  const local = (await Local.start({ COPPICE_MONITOR_PORT: String(monitorPort), ...settings })) as object;
  const cluster = Object.assign(local, { stages: new Stages(monitorPort + 2) }) as LocalCluster;
  try {
    return await work(cluster);
  } finally {
    await cluster.destroy();
  }
}

/** Until the last sample's offloads, uploads and new network slots can no longer slow the next. */
export async function settle(cluster: LocalCluster): Promise<void> {
  const storage = await StorageClient.connect(cluster.paths.socket, 0);
  await sleep(1200);
  while (Object.keys(await storage.call('unsaved')).length > 0) await sleep(200);
  storage.close();
  await sleep(300);
}

export const dirtyMbOf = (cluster: LocalCluster, { sandboxId }: Sandbox): number =>
  privateMbOf(cluster.vms().find((vm) => vm.sandboxId === sandboxId)?.pid);

/** Starts a process that holds that much noise, and checks it at a line of input. Returns its pid. */
export async function dirty(cluster: LocalCluster, sandbox: Sandbox, megabytes: number): Promise<number> {
  const ready = deferred();
  const noise = await sandbox.commands.run(`noise hold ${megabytes}`, {
    background: true,
    stdin: true,
    timeoutMs: 0,
    onStdout: () => ready.resolve(),
  });
  await ready.promise;
  await noise.disconnect();
  // The VMM's private pages are the dirty set, so this shows that a capture really has that much to deal with.
  assert.ok(dirtyMbOf(cluster, sandbox) >= megabytes);
  return noise.pid;
}

export async function run(sandbox: Sandbox, command: string): Promise<string> {
  return (await sandbox.commands.run(command, { timeoutMs: 0 })).stdout.trim();
}

/** Returns a snapshot of `base` that also has noise.c as /usr/local/bin/noise. */
export async function templateWithNoise(cluster: Cluster): Promise<string> {
  const program = join(tmpdir(), `coppice-noise-${process.pid}`);
  const source = fileURLToPath(new URL('noise.c', import.meta.url));
  execFileSync('cc', ['-O2', '-static', '-Wall', '-Wextra', '-Werror', source, '-o', program]);
  const sandbox = await cluster.create();
  await sandbox.files.write('/usr/local/bin/noise', new Blob([readFileSync(program)]));
  rmSync(program);
  await run(sandbox, 'chmod +x /usr/local/bin/noise; sync');
  const { snapshotId } = await sandbox.createSnapshot();
  await cluster.record(sandbox, 'durable');
  await sandbox.kill();
  return snapshotId;
}
