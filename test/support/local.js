import { once } from 'node:events';
import { mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:net';
import { join } from 'node:path';
import { Client as TemporalClient, Connection } from '@temporalio/client';
import { hostPaths } from '../../dist/storage/host-paths.js';
import { Client } from './client.js';
import { recordHistories } from './histories.js';
import {
  Child,
  coppiceCommand,
  killEverythingIn,
  scratchFolder,
  signalIfAlive,
  supervisedPid,
  vmsOf,
} from './processes.js';
import { plantSeed } from './seeds.js';
import { requireNone, strayTransitionsIn } from './transitions.js';
import { until } from './wait.js';

/** A server may not have bound its ports yet when the next one asks. */
const handedOut = new Set();

/** The first of `count` free ports, below the range that the kernel hands out by itself. */
export async function freePorts(count = 1) {
  for (let attempt = 0; attempt < 100; attempt++) {
    const first = 10_000 + Math.floor(Math.random() * 10_000);
    const ports = Array.from({ length: count }, (_, index) => first + index);
    if (ports.some((port) => handedOut.has(port))) continue;
    for (const port of ports) handedOut.add(port);
    const probes = ports.map((port) => createServer().listen(port, '127.0.0.1'));
    const results = await Promise.allSettled(probes.map((probe) => once(probe, 'listening')));
    await Promise.all(probes.map((probe) => new Promise((resolve) => probe.close(resolve))));
    if (results.every(({ status }) => status === 'fulfilled')) return first;
  }
  throw new Error('No free ports');
}

/** A real `coppice up`, on a data folder that has nothing but `base`. */
export class Local extends Client {
  static async start(variables = {}, dataDir = scratchFolder()) {
    const local = new Local(await freePorts(8), dataDir, variables);
    try {
      const keepSeed = plantSeed(dataDir, variables);
      await local.up();
      keepSeed();
      return local;
    } catch (error) {
      await local.destroy();
      throw error;
    }
  }

  constructor(port, dataDir, variables) {
    super(`http://127.0.0.1:${port}`, undefined);
    this.port = port;
    this.dataDir = dataDir;
    this.settings = { COPPICE_CRASH_POINTS: join(dataDir, 'crash-points'), ...variables };
    this.paths = hostPaths(dataDir, 'local-1');
    mkdirSync(this.settings.COPPICE_CRASH_POINTS, { recursive: true });
  }

  async up(command = coppiceCommand) {
    this.supervisor = new Child([...command, 'up', '--port', this.port, '--data-dir', this.dataDir], this.settings);
    await this.supervisor.awaitOutput(/Ctrl-C pauses/, 400_000);
    this.options.apiKey = this.variables.E2B_API_KEY = /E2B_API_KEY=(\w+)/.exec(this.supervisor.stdout)[1];
    return this;
  }

  /** `name` is api, worker, temporal, host-local-1 or storage-local-1. */
  pidOf(name) {
    return supervisedPid(this.dataDir, name);
  }

  async killAndAwaitRestart(name) {
    const pid = this.pidOf(name);
    process.kill(pid, 'SIGKILL');
    await until(`${name} is restarted`, () => (this.pidOf(name) ?? pid) !== pid);
  }

  crashAt(point) {
    writeFileSync(join(this.settings.COPPICE_CRASH_POINTS, point), '');
  }

  get pendingCrashes() {
    return readdirSync(this.settings.COPPICE_CRASH_POINTS);
  }

  vms(hostId = 'local-1') {
    return vmsOf(this.dataDir, hostId);
  }

  killVmm({ pid }) {
    signalIfAlive(pid);
  }

  logs() {
    const folder = join(this.dataDir, 'logs');
    return readdirSync(folder)
      .map((name) => `--- ${name}\n${readFileSync(join(folder, name), 'utf8')}`)
      .join('\n');
  }

  async withTemporal(work) {
    const connection = await Connection.connect({ address: `127.0.0.1:${this.port + 1}` });
    try {
      return await work(new TemporalClient({ connection }));
    } finally {
      await connection.close();
    }
  }

  /** With KEEP_TEST_DATA set, the data folder and its logs are left for a look. */
  async destroy(onceStopped) {
    if (this.supervisor?.hasExited === false) await recordHistories(this);
    await this.supervisor?.kill();
    await killEverythingIn(this.dataDir);
    onceStopped?.();
    const strays = strayTransitionsIn(join(this.dataDir, 'logs/worker.log'));
    if (process.env.KEEP_TEST_DATA) console.error(`Kept ${this.dataDir}`);
    else rmSync(this.dataDir, { recursive: true, force: true });
    requireNone(strays);
  }
}
