import { once } from 'node:events';
import { createHostActivities } from '../activities/host.js';
import { Gateway } from '../activities/rl/gateway/gateway.js';
import { createRlHostActivities } from '../activities/rl/host.js';
import { ChatTurns, createTurnActivities } from '../activities/rl/turns.js';
import { within } from '../domain/async.js';
import { checkOf, type Checks } from '../domain/fleet/checks.js';
import type { Config } from '../domain/process/config.js';
import { messageOf } from '../domain/errors.js';
import type { Logger } from '../domain/process/log.js';
import { durabilitySchema } from '../domain/fleet/machine.js';
import { hostQueue } from '../domain/temporal/names.js';
import { bootImage } from '../host/templates/base-template.js';
import { ClusterServices } from '../host/network/services.js';
import { hearHint } from '../host/sandboxes/hints.js';
import { reclaimEveryMs, Reclaimer } from '../host/sandboxes/reclaimer.js';
import { crashPointsIn } from '../host/crash-points.js';
import { InsideAgents } from '../host/rl/inside-agents.js';
import { Inspector } from '../host/rl/inspector.js';
import { TaskRunner } from '../host/rl/runner.js';
import { SetUps } from '../host/rl/set-up.js';
import { StepCheckpoints } from '../host/rl/step-checkpoints.js';
import { createHostServer } from '../host/server/server.js';
import { guestFiles } from '../infra/setup/guest-files.js';
import { sandboxPin } from '../storage/daemon/protocol.js';
import { checkStore } from '../storage/stores/store-check.js';
import { type BaseState, ensureBaseTemplate, keepTrying } from './base-template.js';
import { buildHostActivities } from './build-parts.js';
import { observeHost } from './host-metrics.js';
import { assembleHost, type HostParts } from './host-parts.js';
import { createWorkers } from './temporal-worker.js';

const upkeepEveryMs = 30_000;
const listWaitMs = 1500;
const temporalWaitMs = 10_000;

/** Keeps the firewall's list of the cluster's addresses current, and clears away the cgroups of VMs that have gone. Returns a way to ask how many hosts there are. */
async function startUpkeep({ config, paths, catalog, networks, vms, log }: HostParts): Promise<() => number> {
  const services = new ClusterServices(config, paths.services);
  let hostCount = 1;
  const keepUp = async (): Promise<void> => {
    const listing = within(listWaitMs * config.timeScale, 'Listing the hosts', catalog.fleet.urls());
    const urls = await listing.catch(() => undefined);
    hostCount = urls?.length ?? hostCount;
    await networks.refresh(await services.find(urls));
    vms.cgroups.sweep();
  };
  await keepUp();
  setInterval(() => {
    keepUp().catch((error: unknown) => log.warn({ cause: messageOf(error) }, 'cannot renew the firewall'));
  }, upkeepEveryMs * config.timeScale);
  return () => hostCount;
}

async function checkConnections({ config, catalog, client }: HostParts): Promise<Checks> {
  const describe = () => client.workflowService.describeNamespace({ namespace: config.temporalNamespace });
  const [store, temporal] = await Promise.all([
    checkOf(() => checkStore(catalog.store)),
    checkOf(() => client.withDeadline(Date.now() + temporalWaitMs * config.timeScale, describe)),
  ]);
  return { store, temporal };
}

/** Guests' traffic, and the API's questions. */
async function serveHttp(host: HostParts, baseState: () => BaseState): Promise<void> {
  const { config, port, hostId, sandboxes, keys, lease, admission, storage, uploader, saveWaitMs } = host;
  const server = createHostServer({
    hostId,
    sandboxes,
    keys,
    hasLease: () => lease.isValid,
    onHint: (hint) => hearHint(host, hint),
    queries: {
      base: () => Promise.resolve(baseState()),
      check: () => checkConnections(host),
      close: () => Promise.resolve(admission.close()),
      sandboxes: () => Promise.resolve(sandboxes.all().map(({ sandboxId }) => sandboxId)),
      placement: (sandboxId) => Promise.resolve(sandboxes.find(sandboxId)?.placement),
      parent: async (sandboxId) => (await storage.call('findPin', sandboxPin(sandboxId)))?.owner?.parentId,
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
}

function activitiesOf(host: HostParts) {
  const bootBase = bootImage.bind(undefined, host, guestFiles(host.config));
  const { keys, catalog } = host;
  const crashPoint = crashPointsIn(host.config.crashPoints);
  const checkpoints = new StepCheckpoints(host);
  const runner = new TaskRunner(host.sandboxes, catalog.rl, keys, checkpoints);
  const setUps = new SetUps(runner, catalog.rl.bundles, keys);
  const gateway = new Gateway(new InsideAgents(runner, keys), {
    steps: catalog.rl.steps,
    checkpoints,
    keys,
    crashPoint,
  });
  return {
    ...createHostActivities({ ...host, bootBase }),
    ...createRlHostActivities(runner, setUps, gateway, new Inspector(runner, catalog.rl.scratch)),
    ...createTurnActivities(
      new ChatTurns({ rl: catalog.rl, keys, sandboxes: host.sandboxes, runner, graceMs: 4 * host.guestWaitMs }),
    ),
    ...buildHostActivities(host, host.buildLoad),
  };
}

/** After a loss of the daemon or the lease this process exits, and its next start sorts out what is left. */
export async function run(config: Config, log: Logger): Promise<void> {
  const host = await assembleHost(config, log);
  const { hostId, lease, sandboxes, vms, reconciler } = host;
  const hostCount = await startUpkeep(host);
  observeHost(host);

  await host.fetcher.start();
  await lease.acquire();
  await host.captures.recover();
  await host.hintedSnapshots.start();
  await host.uploader.start();
  await host.stepUploader.start();
  lease.announce();

  void reconciler.keepSweeping(hostCount);
  const reclaimer = new Reclaimer(sandboxes, vms, host.guestWaitMs);
  setInterval(reclaimer.look.bind(reclaimer), reclaimEveryMs);

  let baseState = (): BaseState => ({ isReady: false });
  await serveHttp(host, () => baseState());
  const [worker] = await createWorkers(config, log, [
    {
      taskQueue: hostQueue(hostId),
      activities: activitiesOf(host),
      maxConcurrentActivityTaskExecutions: 2000,
    },
  ]);
  baseState = keepTrying(() => ensureBaseTemplate(config, vms.driver.platform, host.catalog, host.client), log);
  log.info({ hostId, generation: lease.generation, sandboxes: sandboxes.all().length }, 'polling');
  await worker?.run();
}
