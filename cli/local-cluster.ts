import { once } from 'node:events';
import { existsSync, mkdirSync, readFileSync, rmSync } from 'node:fs';
import { createServer } from 'node:net';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { HostClient } from '../api/host-client.js';
import { SandboxWorkflows } from '../api/temporal/sandbox-workflows.js';
import { deferred, ignore, mapLimited } from '../domain/async.js';
import { type Config, required, toVariables } from '../domain/process/config.js';
import { errnoOf, hasType, messageOf } from '../domain/errors.js';
import { Keys, randomId } from '../domain/keys.js';
import type { Durability } from '../domain/fleet/machine.js';
import { MachineFirewall } from '../host/network/machine.js';
import { recordName } from '../host/vmm/vms.js';
import { Catalog } from '../storage/catalog/catalog.js';
import { StorageClient } from '../storage/daemon/client.js';
import { sandboxOfPin } from '../storage/daemon/protocol.js';
import { clearRemains } from '../storage/daemon/server.js';
import { lockForLife } from '../storage/files.js';
import { hostPaths } from '../storage/host-paths.js';
import { openStore } from '../storage/stores/open-store.js';
import type { BaseState } from '../workers/base-template.js';
import type { Role } from '../workers/roles.js';
import { createTemporalClient } from '../workers/temporal-client.js';
import { type Service, Supervisor } from './supervisor.js';

const entryPoint = fileURLToPath(new URL('../workers/main.js', import.meta.url));
/** npm passes on the Ctrl-C that the terminal has already sent. */
const repeatedSignalMs = 1000;

/** Or the buffers of a file transfer set off several full collections a second, which double what it costs a host. */
const hostFlags = ['--initial-old-space-size=256'];

export const serviceOf = (name: string, role: Role, config: Config): Service => ({
  name,
  command: [process.execPath, ...(role === 'host' ? hostFlags : []), entryPoint, role],
  variables: toVariables(config),
  adopt: role === 'storage',
});

async function requireFreePort(host: string, port: number): Promise<void> {
  const probe = createServer();
  try {
    await once(probe.listen({ host, port }), 'listening');
  } catch (error) {
    const cause =
      errnoOf(error) === 'EADDRINUSE' ? 'another program uses it; choose others with --port' : messageOf(error);
    throw new Error(`Cannot listen on ${host}:${port}: ${cause}`, { cause: error });
  }
  await once(probe.close(), 'close');
}

export interface Plan {
  readonly config: Config;
  readonly hosts: readonly Config[];
  readonly others: readonly Service[];
  readonly ports: readonly number[];
  /** How far paused sandboxes must get before the hosts stop. */
  readonly saveTo: Durability;
  readonly isReady: () => Promise<boolean>;
  readonly onReady: () => void;
  /** Runs at the interrupt, before what is left is paused. */
  readonly beforeStop?: () => Promise<void>;
}

/** The processes of one machine, from their start to Ctrl-C. */
export class LocalCluster {
  readonly #supervisor: Supervisor;
  readonly #interrupted = deferred();
  readonly #insisted = deferred();
  #interruptedAt: number | undefined;

  constructor(private readonly plan: Plan) {
    mkdirSync(plan.config.dataDir, { recursive: true, mode: 0o700 });
    if (!lockForLife(join(plan.config.dataDir, 'supervisor.lock'))) {
      throw new Error(`Coppice is already running on ${plan.config.dataDir}`);
    }
    this.#supervisor = new Supervisor(plan.config.dataDir);
  }

  async run(): Promise<void> {
    const { config, hosts, others, ports } = this.plan;
    const services = [
      ...others,
      ...hosts.flatMap((host) =>
        (['storage', 'host'] as const).map((role) => serviceOf(`${role}-${required(host, 'hostId')}`, role, host)),
      ),
    ];
    for (const service of services) await this.#supervisor.add(service);
    for (const port of ports) await requireFreePort(config.listen, port);
    for (const stream of [process.stdout, process.stderr]) stream.on('error', ignore);
    for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.on(signal, this.#interrupt.bind(this));

    this.#supervisor.start(...services.map(({ name }) => name));
    try {
      await this.#awaitReady();
      await this.#interrupted.promise;
      const saving = Promise.resolve(this.plan.beforeStop?.()).then(() => this.#pauseAll());
      await Promise.race([saving, this.#insisted.promise]);
    } finally {
      await this.#stop();
    }
  }

  #interrupt(): void {
    this.#interruptedAt ??= Date.now();
    this.#interrupted.resolve();
    if (Date.now() - this.#interruptedAt > repeatedSignalMs) this.#insisted.resolve();
  }

  async #awaitReady(): Promise<void> {
    const { config, hosts, isReady, onReady } = this.plan;
    const client = new HostClient(
      new Catalog(await openStore(config)).fleet,
      new Keys(required(config, 'secret'), config),
      1,
    );
    const startedAt = Date.now();
    // So that the first notice comes after 8 s.
    let shownAt = startedAt - 7000;
    while (this.#interruptedAt === undefined) {
      const failing = this.#supervisor.findFailing();
      if (failing !== undefined) {
        const log = this.#supervisor.logFile(failing);
        throw new Error(`${failing} does not start. The end of ${log}:\n${readFileSync(log, 'utf8').slice(-1500)}`);
      }
      const states = await Promise.all(
        hosts.map((h) => client.query<BaseState>(required(h, 'hostId'), '/base').catch(ignore)),
      );
      const failure = states.find((state) => state && 'failure' in state);
      if (failure && 'failure' in failure) throw new Error(`The base template does not boot: ${failure.failure ?? ''}`);
      if (states.every((state) => state?.isReady) && (await isReady())) {
        onReady();
        return;
      }
      if (Date.now() - shownAt >= 15_000) {
        shownAt = Date.now();
        const what = states.some(Boolean)
          ? 'Building the base template'
          : `Waiting for Temporal and the store; logs are in ${config.dataDir}/logs`;
        console.error(`==> ${what} (${Math.round((shownAt - startedAt) / 1000)} s)`);
      }
      await sleep(100 * config.timeScale ** 1.5);
    }
  }

  async #pauseAll(): Promise<void> {
    const { config, hosts, saveTo } = this.plan;
    const workflows = new SandboxWorkflows(createTemporalClient(config), config.timeScale);
    const pause = async (sandboxId: string): Promise<boolean> => {
      try {
        await workflows.update(sandboxId, 'pause', { operationId: randomId(), wait: saveTo });
        return true;
      } catch (error) {
        if (hasType(error, 'SandboxNotFound', 'WrongState')) return true;
        console.error(`Cannot pause ${sandboxId}: ${messageOf(error)}`);
        return false;
      }
    };
    await Promise.all(hosts.map((host) => this.#ask(host, '/close').catch(ignore)));
    // Calls that were in progress can still start sandboxes, so this goes on until none is left.
    for (let round = 0; round < 10; round++) {
      const running = (
        await Promise.all(
          hosts.map(async (host) => (await this.#ask<string[]>(host, '/sandboxes', 10_000).catch(ignore)) ?? []),
        )
      ).flat();
      if (running.length === 0) break;
      console.error(`Pausing ${running.length} sandbox(es). Press Ctrl-C again to stop waiting.`);
      if ((await mapLimited(running, 4, pause)).includes(false)) break;
      await sleep(50);
    }
    for (const host of hosts) {
      await this.#withStorage(host, async (storage) => {
        const { pins } = await storage.call('status');
        for (const { snapshotId } of Object.values(pins)) await storage.call('awaitLocal', snapshotId).catch(ignore);
        for (const [name, { snapshotId, publish }] of saveTo === 'durable' ? Object.entries(pins) : []) {
          const owner = sandboxOfPin(name);
          const path = `/await/${snapshotId}?level=durable${owner === undefined ? '' : `&sandbox=${owner}`}`;
          if (publish) await this.#ask(host, path, 60_000).catch((error: unknown) => console.error(messageOf(error)));
        }
      });
    }
  }

  async #withStorage<Value>(
    host: Config,
    work: (storage: StorageClient) => Promise<Value>,
  ): Promise<Value | undefined> {
    const storage = await StorageClient.connect(hostPaths(host.dataDir, required(host, 'hostId')).socket, 0).catch(
      ignore,
    );
    return storage && work(storage).catch(ignore).finally(storage.close.bind(storage));
  }

  async #ask<Value>(host: Config, path: string, waitMs?: number): Promise<Value | undefined> {
    const client = new HostClient(
      new Catalog(await openStore(host)).fleet,
      new Keys(required(host, 'secret'), host),
      host.timeScale,
    );
    return client.query<Value>(required(host, 'hostId'), path, waitMs);
  }

  /** A daemon that still has VMs or unsaved snapshots is left running, and the next start adopts it. */
  async #stop(): Promise<void> {
    await this.#supervisor.stop(({ adopt }) => !adopt);
    for (const host of this.plan.hosts) {
      const hostId = required(host, 'hostId');
      const status = await this.#withStorage(host, (storage) => storage.call('status'));
      const paths = hostPaths(host.dataDir, hostId);
      // Spares and the VMs of builds have no record, and no next start could use them.
      const isSandbox = (vmId: string): boolean => existsSync(join(paths.vms, vmId, recordName));
      if (status && (status.vmIds.some(isSandbox) || status.holderIds.length > 0)) {
        console.error(`Host ${hostId} still has VMs. They stay in memory, frozen, and the next start has them.`);
        continue;
      }
      await this.#supervisor.stop(({ name }) => name === `storage-${hostId}`);
      clearRemains(paths);
      await new MachineFirewall(paths.home).remove().catch((error: unknown) => console.error(messageOf(error)));
      rmSync(paths.run, { recursive: true, force: true });
    }
  }
}
