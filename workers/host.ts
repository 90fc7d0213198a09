import { once } from 'node:events';
import { mkdirSync, readdirSync, rmSync } from 'node:fs';
import { availableParallelism } from 'node:os';
import { join } from 'node:path';
import { createHostActivities } from '../activities/host.js';
import { createRlHostActivities } from '../activities/rl/host.js';
import { SandboxWorkflows } from '../api/temporal/sandbox-workflows.js';
import { within } from '../domain/async.js';
import { type Config, leaseMsOf, required } from '../domain/process/config.js';
import { messageOf } from '../domain/errors.js';
import { Keys } from '../domain/keys.js';
import type { Logger } from '../domain/process/log.js';
import { durabilitySchema } from '../domain/fleet/machine.js';
import { hostQueue } from '../domain/temporal/names.js';
import { Admission } from '../host/sandboxes/admission.js';
import { bootImage } from '../host/templates/base-template.js';
import { Captures } from '../host/snapshots/captures.js';
import { crashPointsIn } from '../host/crash-points.js';
import { Uploader } from '../host/snapshots/uploader.js';
import { Fences } from '../host/sandboxes/fences.js';
import { CaptureJournal } from '../host/snapshots/capture-journal.js';
import { Lease } from '../host/cluster/lease.js';
import { MachineFirewall } from '../host/network/machine.js';
import { Networks } from '../host/network/networks.js';
import { ClusterServices } from '../host/network/services.js';
import { reclaimEveryMs, Reclaimer } from '../host/sandboxes/reclaimer.js';
import { Reconciler } from '../host/cluster/reconciler.js';
import { TaskRunner } from '../host/rl/runner.js';
import { Sandboxes } from '../host/sandboxes/sandboxes.js';
import { createHostServer } from '../host/server/server.js';
import { Site } from '../host/network/site.js';
import { Spares } from '../host/sandboxes/spares.js';
import { createDriver } from '../host/vmm/choose.js';
import { Vms } from '../host/vmm/vms.js';
import { guestFiles } from '../infra/setup/guest-files.js';
import { Catalog } from '../storage/catalog/catalog.js';
import { StorageClient } from '../storage/daemon/client.js';
import { lockForLife } from '../storage/files.js';
import { hostPaths, type HostPaths } from '../storage/host-paths.js';
import { Fetcher } from '../storage/remote/fetcher.js';
import { Origins } from '../storage/remote/origins.js';
import { Publisher } from '../storage/remote/publisher.js';
import { openStore } from '../storage/stores/open-store.js';
import { signalVm } from '../storage/vm-process.js';
import { type BaseState, ensureBaseTemplate, keepTrying } from './base-template.js';
import { buildHostActivities } from './build-parts.js';
import { observeHost } from './host-metrics.js';
import { hostWatchOn } from './host-watch.js';
import { createTemporalClient } from './temporal-client.js';
import { createWorker } from './temporal-worker.js';

const sweepEveryMs = 10_000;
const upkeepEveryMs = 30_000;
const listWaitMs = 1500;

function killVms(paths: HostPaths): void {
  for (const vmId of readdirSync(paths.vms)) signalVm(join(paths.vms, vmId), 'SIGKILL');
}

/** After a loss of the daemon or the lease this process exits, and its next start sorts out what is left. */
export async function run(config: Config, log: Logger): Promise<void> {
  const hostId = required(config, 'hostId');
  const port = required(config, 'hostPort');
  const paths = hostPaths(config.dataDir, hostId);
  const keys = new Keys(required(config, 'secret'));
  const leaseMs = leaseMsOf(config);
  const guestWaitMs = 30_000 * config.timeScale;
  const saveWaitMs = 50_000 * config.timeScale;
  const crashPoint = crashPointsIn(config.crashPoints);
  const driver = createDriver(config);
  const catalog = new Catalog(await openStore(config));
  const client = createTemporalClient(config);

  mkdirSync(paths.scratch, { recursive: true, mode: 0o700 });
  if (!lockForLife(join(paths.home, 'worker.lock'))) throw new Error(`Another host worker uses ${paths.home}`);
  const storage = await StorageClient.connect(paths.socket, guestWaitMs);
  storage.on('close', () => {
    log.error('the storage daemon has died, and every VM with it');
    killVms(paths);
    process.exit(1);
  });
  const { instance } = await storage.call('status');

  const origins = new Origins(paths.layers);
  const fetcher = new Fetcher(catalog.store, storage, origins, log);
  const publisher = new Publisher(catalog.store, storage, origins, paths);
  const uploader = new Uploader(hostId, storage, publisher, catalog, log);
  const vms = new Vms(driver, storage, paths, crashPoint, guestFiles(config));
  const admission = new Admission(config.hostMemoryMb, config.overcommit, () => vms.pids());
  const fences = new Fences(paths.fences);
  const generation = (): number => lease.generation;
  const networks = new Networks(config, new MachineFirewall(paths.home), log);
  const shared = { hostId, vms, networks, storage, fences, log, guestWaitMs, site: new Site(config) };
  const spares = new Spares({ ...shared, admission, perTemplate: config.spareVms });
  admission.makeRoom = spares.clear.bind(spares);
  const sandboxes = new Sandboxes({ ...shared, generation, fetcher, admission, keys, spares });
  const captures = new Captures({
    ...shared,
    instance,
    sandboxes,
    journal: new CaptureJournal(paths.journal),
    crashPoint,
  });
  const reconciler = new Reconciler(
    hostId,
    generation,
    sandboxes,
    storage,
    new SandboxWorkflows(client, config.timeScale),
    log,
  );
  sandboxes.on('pinned', uploader.pinned.bind(uploader));

  const buildLoad = { builds: 0 };
  const lease: Lease = new Lease({
    hostId,
    leaseMs,
    storage,
    log,
    url: config.hostUrl ?? `http://${config.listen}:${port}`,
    generationFile: paths.generation,
    fleet: catalog.fleet,
    watch: hostWatchOn(client, hostId, leaseMs),
    roots: () => publisher.roots(),
    async describe() {
      const { cache, snapshotsNotDurable } = await storage.call('status');
      const cached = { usedMb: cache.usedMb, limitMb: config.cacheMb, snapshotIds: cache.snapshotIds.slice(-256) };
      const load = { memory: admission.report(), sandboxes: sandboxes.all().length, cpus: availableParallelism() };
      return { platform: driver.platform, ...load, ...buildLoad, cache: cached, snapshotsNotDurable };
    },
    onRevoked() {
      log.error('the lease was revoked: the sandboxes now belong to other hosts');
      killVms(paths);
      rmSync(paths.journal, { recursive: true, force: true });
      rmSync(paths.generation, { force: true });
      process.exit(1);
    },
  });

  const services = new ClusterServices(config, paths.services);
  const keepUp = async (): Promise<void> => {
    const fleet = await within(listWaitMs * config.timeScale, 'Listing the hosts', catalog.fleet.recent()).catch(
      () => undefined,
    );
    await networks.refresh(await services.find(fleet?.map(({ url }) => url)));
    vms.cgroups.sweep();
  };
  await keepUp();
  setInterval(() => {
    keepUp().catch((error: unknown) => log.warn({ cause: messageOf(error) }, 'cannot renew the firewall'));
  }, upkeepEveryMs * config.timeScale);

  observeHost({ storage, sandboxes, admission, lease });
  await fetcher.start();
  await lease.acquire();
  await captures.recover();
  await uploader.start();
  lease.announce();
  void reconciler.sweep();
  setInterval(() => void reconciler.sweep(), sweepEveryMs);

  const reclaimer = new Reclaimer(sandboxes, vms, guestWaitMs);
  setInterval(reclaimer.look.bind(reclaimer), reclaimEveryMs);

  let baseState = (): BaseState => ({ isReady: false });
  const server = createHostServer({
    hostId,
    sandboxes,
    keys,
    hasLease: () => lease.isValid,
    queries: {
      base: () => Promise.resolve(baseState()),
      close: () => Promise.resolve(admission.close()),
      sandboxes: () => Promise.resolve(sandboxes.all().map(({ sandboxId }) => sandboxId)),
      placement: (sandboxId) => Promise.resolve(sandboxes.find(sandboxId)?.placement),
      metrics: async (sandboxId) => sandboxes.find(sandboxId)?.metrics.read(),
      health: (sandboxId) => sandboxes.healthOf(sandboxId),
      logs: (sandboxId) => Promise.resolve(sandboxes.find(sandboxId)?.log),
      unsaved: () => storage.call('unsaved'),
      level: async (snapshotId) => (await storage.call('describe', snapshotId))?.level,
      await(snapshotId, query) {
        const level = durabilitySchema.parse(query.get('level'));
        return uploader.await({ snapshotId, level, sandboxId: query.get('sandbox') ?? undefined }, saveWaitMs);
      },
    },
  });
  await once(server.listen({ host: config.listen, port, backlog: 4096 }), 'listening');

  const bootBase = bootImage.bind(undefined, { ...shared, paths }, guestFiles(config));
  const worker = await createWorker(config, log, {
    taskQueue: hostQueue(hostId),
    activities: {
      ...createHostActivities({ sandboxes, captures, uploader, keys, bootBase, saveWaitMs }),
      ...createRlHostActivities(new TaskRunner(sandboxes, catalog.rl, keys)),
      ...buildHostActivities(
        {
          ...shared,
          paths,
          config,
          catalog,
          fetcher,
          uploader,
          admission,
          sandboxes,
          captures,
          keys,
        },
        buildLoad,
      ),
    },
    maxConcurrentActivityTaskExecutions: 2000,
  });
  baseState = keepTrying(() => ensureBaseTemplate(config, driver.platform, catalog, client), log);
  log.info({ hostId, generation: lease.generation, sandboxes: sandboxes.all().length }, 'polling');
  await worker.run();
}
