/** What tests and benchmarks need beyond the product's own set-up. */
import { spawnSync } from 'node:child_process';
import { hash } from 'node:crypto';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { readConfig } from '../../dist/domain/process/config.js';
import { findOnPath } from '../../dist/host/find-on-path.js';
import { installFromCondaForge } from '../../dist/infra/setup/programs.js';
import { makeFolder, run, takeLock } from '../../dist/infra/setup/steps.js';
import { ensurePackages, program } from '../../dist/infra/setup/system-packages.js';
import { installRegistry } from './images.js';

const seaweedPrefix = () => join(readConfig(process.env).cacheDir, 'seaweedfs');

export function findSeaweed() {
  return existsSync(join(seaweedPrefix(), 'installed')) ? join(seaweedPrefix(), 'bin/weed') : findOnPath('weed');
}

export const withoutSeaweed = 'SKIPPED: no S3 server. Install micromamba, or put SeaweedFS (`weed`) on PATH.';

const minioPrefix = () => join(readConfig(process.env).cacheDir, 'minio');

export function findMinio() {
  return existsSync(join(minioPrefix(), 'installed')) ? join(minioPrefix(), 'bin/minio') : findOnPath('minio');
}

export const withoutMinio = 'SKIPPED: no MinIO. Install micromamba, or put `minio` on PATH.';

export const pythonSdks = ['2.68.0', '2.45.0'];
const pythonPrefix = (pythonSdk) => join(readConfig(process.env).cacheDir, `python-e2b-${pythonSdk}`);

export function findPython(pythonSdk = pythonSdks[0]) {
  return existsSync(join(pythonPrefix(pythonSdk), 'bin/python')) && join(pythonPrefix(pythonSdk), 'bin/python');
}

export const withoutPython = 'SKIPPED: what uses Python needs `python3` to be 3.11 or later.';

export async function installVenv(prefix, requirements) {
  if (existsSync(prefix)) return;
  const succeeds = (code) => spawnSync('python3', ['-c', code]).status === 0;
  await ensurePackages([{ name: 'python3-venv', what: "Python's venv", isMet: () => succeeds('import ensurepip') }]);
  if (!succeeds('import sys; assert sys.version_info >= (3, 11)')) return console.error(`\n!!! ${withoutPython}\n`);
  await makeFolder(prefix, `Installing ${requirements.join(' ')} for Python`, (folder) =>
    makeVenv(folder, requirements),
  );
}

export async function makeVenv(folder, requirements) {
  await run(['python3', '-m', 'venv', folder]);
  await run([join(folder, 'bin/python'), '-m', 'pip', 'install', '--quiet', ...requirements]);
}

/** What the package needs, and its checks. No framework is among them. */
const packageTools = ['httpx==0.29.0', 'pydantic==2.14.4', 'pytest==9.2.0', 'ruff==0.17.8', 'mypy==2.5.0'];
export const packagePrefix = () =>
  join(readConfig(process.env).cacheDir, `python-package-${hash('sha256', packageTools.join()).slice(0, 12)}`);

export const findPackagePython = () => existsSync(packagePrefix()) && join(packagePrefix(), 'bin/python');

export async function installClients() {
  for (const pythonSdk of pythonSdks) await installVenv(pythonPrefix(pythonSdk), [`e2b==${pythonSdk}`]);
  await installRegistry();
  // Elsewhere that package may be only a pointer to a store of apps, and the console's test is then skipped.
  await ensurePackages([program('chromium')]).catch((error) => console.error(`\n!!! ${error.message}\n`));
}

/** For hosts in namespaces of their own, around an S3 server. */
export async function installClusterTools() {
  await ensurePackages([program('ip', 'iproute2'), program('nsenter', 'util-linux')]);
  if (!findSeaweed() && findOnPath('micromamba')) await installFromCondaForge(seaweedPrefix(), 'seaweedfs');
  if (!findSeaweed()) console.error(`\n!!! ${withoutSeaweed} The S3 and cluster tests will not run.\n`);
}

export async function installTools() {
  await installClusterTools();
  await ensurePackages([program('openssl'), program('jq')]);
  const lock = await takeLock('python-package');
  await installVenv(packagePrefix(), packageTools).finally(() => lock.close());
  if (!findMinio() && findOnPath('micromamba')) await installFromCondaForge(minioPrefix(), 'minio-server');
  if (!findMinio()) console.error(`\n!!! ${withoutMinio}\n`);
}
