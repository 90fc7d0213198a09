/** `npm run test:firecracker`: the driver suite, the main scenarios and the faults, on the real Firecracker binary. */
import { execFileSync } from 'node:child_process';
import { readConfig } from '../dist/domain/process/config.js';
import { findFirecracker, kvmObstacle } from '../dist/host/vmm/choose.js';
import { findTemporal } from '../dist/infra/setup/programs.js';
import { setUp } from '../dist/infra/setup/setup.js';
import { EmulatedHost, emulatedTimeScale } from './support/emulated-host.js';
import { becomeRoot, runIsolated } from './support/isolate.js';
import { installOwnTools } from './support/own-tools.js';
import { installTools } from './support/tools.js';

const suites = [
  'test/vm/driver.test.js',
  'test/vm/in-place.test.js',
  'test/vm/cold-start.test.js',
  'test/vm/standbys.test.js',
  'test/system/scenarios.test.js',
  'test/long/stack-forks.test.js',
  'test/long/layers.test.js',
  'test/long/volumes.test.js',
  'test/long/header-rules.test.js',
  'test/long/bandwidth.test.js',
  'test/long/selftest.test.js',
  'test/long/crashes.test.js',
  'test/long/recovery.test.js',
  'test/system/chaos.test.js',
];

const obstacle = kvmObstacle();
const config = readConfig(process.env);
if (obstacle === undefined) await setUp({ ...config, vmm: 'firecracker' }, { temporal: true, vms: true });
const firecracker = findFirecracker(config);
if (!firecracker) {
  console.error('No Firecracker binary was found. Put it on PATH, or name it in COPPICE_FIRECRACKER.');
  process.exit(1);
}
const named = process.argv.slice(2).filter((argument) => !argument.startsWith('-'));
const files = named.length > 0 ? named : suites;
await installTools();
await installOwnTools(files);
await becomeRoot();

const version = execFileSync(firecracker, ['--version'], { encoding: 'utf8' }).split('\n')[0];
console.log(`${version}, ${obstacle === undefined ? 'on KVM' : `inside an emulated KVM host, because ${obstacle}`}`);
const flags = process.argv.slice(2).filter((argument) => argument.startsWith('-'));
const variables = {
  COPPICE_VMM: 'firecracker',
  COPPICE_FIRECRACKER: firecracker,
  COPPICE_CACHE_DIR: config.cacheDir,
  COPPICE_TEMPORAL_CLI: findTemporal(config),
};

async function runSuite(file) {
  const command = [process.execPath, '--test', '--test-reporter=spec', ...flags, file];
  if (obstacle === undefined) return runIsolated(command, variables);
  // Temporal takes minutes to start in there, so only the hosts of a scenario go inside.
  if (!file.includes('/vm/')) {
    return runIsolated(command, { ...variables, TEST_HOSTS: 'emulated', COPPICE_TIME_SCALE: emulatedTimeScale });
  }
  const host = await EmulatedHost.start();
  return host
    .run(command, variables, ({ channel, data }) => void process[channel].write(data))
    .finally(() => host.stop());
}

let worst = 0;
for (const file of files) worst = (await runSuite(file)) || worst;
process.exit(worst);
