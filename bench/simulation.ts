/** The parts of the tests' simulated fleet that benchmarks use. */
import { mkdtempSync, rmSync } from 'node:fs';
import type { Client } from '@temporalio/client';
import type { Catalog } from '../dist/storage/catalog/catalog.js';
import { SimulatedFleet } from '../test/support/simulated-fleet.js';

export interface SimulatedHost {
  readonly sandboxes: Set<string>;
  stop(): Promise<void>;
}

export interface Api {
  request(method: string, path: string, body?: object): Promise<{ status: number; headers: Headers; body: unknown }>;
  call(method: string, path: string, body?: object): Promise<unknown>;
}

export interface Simulation extends Api {
  readonly url: string;
  readonly options: { readonly apiKey: string };
  readonly port: number;
  readonly leaseMs: number;
  readonly catalog: Catalog;
  readonly temporal: Client;
  readonly replica: Api;
  readonly liveHosts: readonly SimulatedHost[];
  readonly children: Record<
    string,
    {
      kill(): Promise<unknown>;
      awaitOutput(pattern: RegExp): Promise<unknown>;
      process: { readonly pid: number; kill(signal: string): void };
    }
  >;
  readonly settings: Record<string, string>;
  readonly ownSettings: Record<string, Record<string, string>>;
  reconciles: boolean;
  start(name: string): void;
  growTo(count: number): Promise<void>;
  killAll(): Promise<void>;
  metricsOf(name: string): Promise<string>;
  storeRequests(labels?: RegExp, names?: string[]): Promise<number>;
  temporalCalls(operations?: RegExp): Promise<number>;
  destroy(): Promise<void>;
}

/** Its databases are in memory, since it is there to count, and the disk would only make that slow. */
export async function withSimulation<Value>(
  settings: Readonly<Record<string, string>>,
  work: (fleet: Simulation) => Promise<Value>,
): Promise<Value> {
  const { TMPDIR } = process.env;
  const folder = mkdtempSync('/dev/shm/coppice-bench-');
  process.env.TMPDIR = folder;
  const fleet = (await SimulatedFleet.start('127.0.0.1', settings)) as unknown as Simulation;
  try {
    return await work(fleet);
  } finally {
    await fleet.destroy();
    if (!process.env.KEEP_TEST_DATA) rmSync(folder, { recursive: true, force: true });
    if (TMPDIR === undefined) delete process.env.TMPDIR;
    else process.env.TMPDIR = TMPDIR;
  }
}

/** For trying a benchmark out: BENCH_SCALE=0.1 makes its fleet and its counts a tenth as large. */
export const scaled = (count: number): number => Math.ceil(count * Number(process.env.BENCH_SCALE ?? 1));
