/** The commands that run Coppice: all of it, or one role. */
import { fstatSync } from 'node:fs';
import { hostname } from 'node:os';
import { join } from 'node:path';
import { type Config, isBucket, required } from '../domain/process/config.js';
import { type Choice, chooseDriver } from '../host/vmm/choose.js';
import { findTemporal } from '../infra/setup/programs.js';
import { setUp } from '../infra/setup/setup.js';
import { isRoot } from '../infra/setup/steps.js';
import { devServerCommand } from '../infra/temporal-dev-server.js';
import { runRole } from '../workers/roles.js';
import { LocalCluster, serviceOf } from './local-cluster.js';
import { apiUrlOf, reachableAddress, rememberPort, sdkExports, withLocalSecrets } from './local-settings.js';
import { rerunAsRoot } from './root.js';
import { drainBeforeStop, undoDrainAtStop } from './shutdown-drain.js';

const portOffsets = { temporal: 1, temporalUi: 2, firstHost: 3 };

export const describeChoice = ({ driver, usesKvm, reason }: Choice): string =>
  `${driver}${usesKvm ? ' with KVM' : ', emulating the processor'}, because ${reason}`;

/** A file or systemd's journal, which would keep the API key. */
const isOutputLogged = (): boolean =>
  fstatSync(1).isFile() || (process.env.JOURNAL_STREAM?.endsWith(`:${fstatSync(1).ino}`) ?? false);
const keyHint = '`coppice env` prints the variables for the E2B SDKs, with the API key.';

export async function up(given: Config): Promise<void> {
  const ownsTemporal = given.temporalAddress === undefined;
  const choice = chooseDriver(given.vmm);
  await setUp(given, { temporal: ownsTemporal, vms: true });
  const local = withLocalSecrets(given);
  if (!isRoot()) await rerunAsRoot(local, process.argv.slice(1));

  const { dataDir, port, listen } = local;
  const temporalPort = port + portOffsets.temporal;
  const uiPort = port + portOffsets.temporalUi;
  const config = {
    ...local,
    temporalUiUrl: local.temporalUiUrl ?? (ownsTemporal ? `http://127.0.0.1:${uiPort}` : undefined),
    store: local.store ?? join(dataDir, 'store'),
    temporalAddress: local.temporalAddress ?? `127.0.0.1:${temporalPort}`,
  };
  const monitorPortOf = (offset: number) => config.monitorPort && config.monitorPort + offset;
  const hosts = Array.from({ length: config.hosts }, (_, index) => {
    const hostPort = port + portOffsets.firstHost + index;
    // Hosts that share a machine each measure its free memory, so none needs a share of it.
    return {
      ...config,
      hostId: `local-${index + 1}`,
      hostPort,
      monitorPort: monitorPortOf(2 + index),
      hostUrl: `http://127.0.0.1:${hostPort}`,
      listen: '127.0.0.1',
    };
  });
  // Always on loopback: the dev server has no authentication.
  const devServer = { databaseFile: join(dataDir, 'temporal.sqlite'), ip: '127.0.0.1', port: temporalPort, uiPort };
  const temporal = {
    name: 'temporal',
    command: devServerCommand({ ...devServer, program: findTemporal(config) ?? '' }),
  };

  console.error(`==> Starting on ${dataDir}`);
  await new LocalCluster({
    config: { ...config, listen },
    hosts,
    others: [
      ...(ownsTemporal ? [temporal] : []),
      serviceOf('api', 'api', config),
      serviceOf('worker', 'worker', { ...config, monitorPort: monitorPortOf(1) }),
    ],
    ports: [port, ...(ownsTemporal ? [temporalPort, uiPort] : []), ...hosts.map(({ hostPort }) => hostPort)],
    saveTo: 'local',
    isReady: () =>
      fetch(`${apiUrlOf(config)}/health`).then(
        ({ ok }) => ok,
        () => false,
      ),
    onReady() {
      rememberPort(config);
      const ui = ownsTemporal ? `http://127.0.0.1:${uiPort}` : `that of ${config.temporalAddress}`;
      console.log(`\nCoppice is ready.\n  VMs          ${describeChoice(choice)}\n  Temporal UI  ${ui}`);
      console.log(`  Console      ${apiUrlOf(config)}/console`);
      console.log(`  Logs         ${join(dataDir, 'logs')}\n\n${isOutputLogged() ? keyHint : sdkExports(config)}\n`);
      console.log('Ctrl-C pauses running sandboxes to disk and stops.');
    },
  }).run();
}

function requireCluster(config: Config): void {
  for (const key of ['temporalAddress', 'store', 'secret'] as const) required(config, key);
}

export async function serveRole(role: 'api' | 'worker', config: Config): Promise<void> {
  requireCluster(config);
  if (role === 'api') required(config, 'apiKey');
  // A folder store takes its locks through the addon. A bucket needs no native code.
  if (!isBucket(config)) await setUp(config, { temporal: false, vms: false });
  await runRole(role, config);
}

export async function serveHost(given: Config): Promise<void> {
  requireCluster(given);
  if (given.listen === '0.0.0.0') required(given, 'hostUrl');
  const choice = chooseDriver(given.vmm);
  await setUp(given, { temporal: false, vms: true });
  if (!isRoot()) await rerunAsRoot(given, process.argv.slice(1));
  const hostId =
    given.hostId ??
    hostname()
      .toLowerCase()
      .replace(/[^a-z0-9.-]/g, '-')
      .slice(0, 63);
  const hostPort = given.hostPort ?? given.port + portOffsets.firstHost;
  const config = {
    ...given,
    hostId,
    hostPort,
    hostUrl: given.hostUrl ?? `http://${reachableAddress(given)}:${hostPort}`,
  };
  await new LocalCluster({
    config,
    hosts: [config],
    others: [],
    ports: [hostPort],
    saveTo: 'durable',
    isReady: () =>
      undoDrainAtStop(config).then(
        () => true,
        () => false,
      ),
    beforeStop: () => drainBeforeStop(config),
    onReady() {
      console.log(`Host ${hostId} is ready at ${config.hostUrl}: ${describeChoice(choice)}.`);
    },
  }).run();
}
