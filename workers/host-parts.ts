import { mkdirSync, readdirSync, rmSync } from 'node:fs';
import { availableParallelism } from 'node:os';
import { join } from 'node:path';
import { SandboxWorkflows } from '../api/temporal/sandbox-workflows.js';
import { type Config, isBucket, leaseMsOf, required } from '../domain/process/config.js';
import type { Logger } from '../domain/process/log.js';
import { ImageMap } from '../domain/templates/image-name.js';
import { LayerCache } from '../host/images/layer-cache.js';
import { PullProxy } from '../host/images/pull-proxy.js';
import { Admission } from '../host/sandboxes/admission.js';
import { Captures } from '../host/snapshots/captures.js';
import { crashPointsIn } from '../host/crash-points.js';
import { Uploader } from '../host/snapshots/uploader.js';
import { Fences } from '../host/sandboxes/fences.js';
import { HintedVms } from '../host/sandboxes/hinted-vms.js';
import { HintedSnapshots } from '../host/snapshots/hinted-snapshots.js';
import { CaptureJournal } from '../host/snapshots/capture-journal.js';
import { Lease } from '../host/cluster/lease.js';
import { MachineFirewall } from '../host/network/machine.js';
import { Networks } from '../host/network/networks.js';
import { Reconciler } from '../host/cluster/reconciler.js';
import { StepUploader } from '../host/rl/step-uploader.js';
import { RecentLayers } from '../host/sandboxes/recent-layers.js';
import { Sandboxes } from '../host/sandboxes/sandboxes.js';
import { Site } from '../host/network/site.js';
import { Spares } from '../host/sandboxes/spares.js';
import { Starter } from '../host/sandboxes/starter.js';
import { createDriver } from '../host/vmm/choose.js';
import { Loader } from '../host/vmm/loader.js';
import { Standbys } from '../host/vmm/standbys.js';
import { Vms } from '../host/vmm/vms.js';
import { BlockCache } from '../host/volumes/block-cache.js';
import { WebProxy } from '../host/web-proxy/web-proxy.js';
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
import { VolumeContents } from '../storage/volumes/contents.js';
import { hostWatchOn } from './host-watch.js';
import { openKeys } from './keys.js';
import { createTemporalClient } from './temporal-client.js';

function killVms(paths: HostPaths): void {
  for (const vmId of readdirSync(paths.vms)) signalVm(join(paths.vms, vmId), 'SIGKILL');
}

async function connectToDaemon(paths: HostPaths, waitMs: number, log: Logger): Promise<StorageClient> {
  const storage = await StorageClient.connect(paths.socket, waitMs);
  storage.on('close', () => {
    log.error('the storage daemon has died, and every VM with it');
    killVms(paths);
    process.exit(1);
  });
  return storage;
}

/** What a host does when its lease is revoked. Its next start joins the cluster under a new generation. */
function abandonSandboxes(paths: HostPaths, log: Logger): never {
  log.error('the lease was revoked: the sandboxes now belong to other hosts');
  killVms(paths);
  rmSync(paths.journal, { recursive: true, force: true });
  rmSync(paths.generation, { force: true });
  process.exit(1);
}

/** Makes the parts of a host and wires them together. workers/host.ts starts them. */
export async function assembleHost(config: Config, log: Logger) {
  const hostId = required(config, 'hostId');
  const port = required(config, 'hostPort');
  const paths = hostPaths(config.dataDir, hostId);
  const leaseMs = leaseMsOf(config);
  const guestWaitMs = 30_000 * config.timeScale;
  const saveWaitMs = 50_000 * config.timeScale;
  const crashPoint = crashPointsIn(config.crashPoints);
  const driver = createDriver(config);
  const catalog = new Catalog(await openStore(config));
  const keys = await openKeys(config, catalog.store, log);
  const client = createTemporalClient(config);

  mkdirSync(paths.scratch, { recursive: true, mode: 0o700 });
  if (!lockForLife(join(paths.home, 'worker.lock'))) throw new Error(`Another host worker uses ${paths.home}`);
  const storage = await connectToDaemon(paths, guestWaitMs, log);
  const { instance } = await storage.call('status');

  const origins = new Origins(paths.layers);
  const fetcher = new Fetcher(catalog.store, storage, origins, log);
  const publisher = new Publisher(catalog.store, storage, origins, paths);
  const uploader = new Uploader(hostId, storage, publisher, catalog, log);
  const vms = new Vms(driver, storage, paths, crashPoint, guestFiles(config));
  const admission = new Admission(config.hostMemoryMb, config.overcommit, () => vms.stayingPids());
  const fences = new Fences(paths.fences);
  const hostGeneration = (): number => lease.generation;
  const networks = new Networks(config, new MachineFirewall(paths.home), log);
  const site = new Site(config);
  const imageMap = new ImageMap(config.imageMap);
  const pullProxy = new PullProxy({
    keys,
    imageMap,
    teams: catalog.teams,
    registries: config.guestRegistries.split(','),
    cache: new LayerCache(paths.images, config.guestImageCacheMb * 2 ** 20),
  });
  const webProxy = new WebProxy({ keys, site, secrets: catalog.secrets });
  const volumes = {
    contents: new VolumeContents(catalog.store, new BlockCache(paths.volumes, config.volumeCacheMb * 2 ** 20)),
    bytesPerSecond: (config.vmNetworkMbPerSecond ?? 0) * 2 ** 20 || Infinity,
  };
  const standbys = new Standbys({
    vms,
    networks,
    admission,
    log,
    maxStandbys: config.standbyVmms,
    timeScale: config.timeScale,
  });
  const loader = new Loader({ vms, networks, standbys });

  const shared = { hostId, vms, loader, networks, storage, fences, admission, fetcher, keys, site, log, guestWaitMs };
  const spares = new Spares({ ...shared, perTemplate: config.spareVms });
  admission.makeRoom = () => {
    spares.clear();
    standbys.clear();
  };
  const sandboxes = new Sandboxes({ ...shared, hostGeneration, pullProxy, webProxy, volumes });
  sandboxes.on('pinned', uploader.pinned.bind(uploader));
  const stepUploader = new StepUploader(storage, publisher, catalog.rl, log);
  sandboxes.on('pinned', stepUploader.pinned.bind(stepUploader));
  sandboxes.on('removed', stepUploader.sandboxRemoved.bind(stepUploader));
  const hintLastsMs = 3000 * config.timeScale;
  const hintedVms = new HintedVms({ ...shared, sandboxes, spares, hintLastsMs });
  const hintedSnapshots = new HintedSnapshots({ ...shared, sandboxes, hintLastsMs });
  const starter = new Starter(sandboxes, { ...shared, spares, hintedVms });
  const journal = new CaptureJournal(paths.journal);
  const captures = new Captures({
    ...shared,
    instance,
    sandboxes,
    starter,
    journal,
    hintedSnapshots,
    crashPoint,
    inPlaceMb: config.inPlaceMb,
  });
  const workflows = new SandboxWorkflows(client, config.timeScale);
  const reconciler = new Reconciler(hostId, hostGeneration, sandboxes, storage, workflows, log);

  const buildLoad = { builds: 0 };
  const recentLayers = new RecentLayers();
  const lease: Lease = new Lease({
    hostId,
    leaseMs,
    // A folder shares its disk with Temporal, so one slow disk would hold up both ways to renew.
    renewsByReport: isBucket(config),
    storage,
    log,
    url: config.hostUrl ?? `http://${config.listen}:${port}`,
    generationFile: paths.generation,
    fleet: catalog.fleet,
    watch: hostWatchOn(client, hostId, leaseMs),
    roots: () => publisher.roots(),
    async describe() {
      const { cache, snapshotsNotDurable } = await storage.call('status');
      const cached = {
        usedMb: cache.usedMb,
        limitMb: config.cacheMb,
        snapshotIds: cache.snapshotIds.slice(-256),
        layerIds: recentLayers.ids,
      };
      const load = { memory: admission.report(), sandboxes: sandboxes.all().length, cpus: availableParallelism() };
      return { platform: driver.platform, ...load, ...buildLoad, cache: cached, snapshotsNotDurable, takesHints: true };
    },
    onRevoked: () => abandonSandboxes(paths, log),
  });

  return {
    ...shared,
    config,
    port,
    paths,
    saveWaitMs,
    imageMap,
    pullProxy,
    catalog,
    client,
    uploader,
    stepUploader,
    sandboxes,
    starter,
    hintedVms,
    hintedSnapshots,
    captures,
    reconciler,
    lease,
    buildLoad,
    recentLayers,
  };
}

export type HostParts = Awaited<ReturnType<typeof assembleHost>>;
