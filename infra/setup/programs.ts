/** Programs that no Debian package has. */
import { existsSync, readFileSync, renameSync, rmSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import type { Config } from '../../domain/process/config.js';
import { sha256 } from '../../domain/keys.js';
import { findOnPath } from '../../host/find-on-path.js';
import { downloadedFirecracker, findFirecracker } from '../../host/vmm/choose.js';
import { pinnedFirecracker } from '../../host/vmm/firecracker.js';
import { makeFolder, run, step } from './steps.js';
import { downloadRequirements, ensurePackages } from './system-packages.js';

const temporalRelease = '1.7.0';

/** Checks the archive against the list of checksums that is published beside it. */
export async function downloadRelease(url: string, checksumsUrl: string, folder: string): Promise<void> {
  await ensurePackages(downloadRequirements);
  const curl = ['curl', '--fail', '--silent', '--show-error', '--location', '--retry', '3', '--connect-timeout', '20'];
  const archive = join(folder, basename(url));
  await run([...curl, '--output', archive, url]);
  const lines = (await run([...curl, checksumsUrl])).toString().split('\n');
  const expected = lines.find((line) => line.trim().endsWith(basename(url)))?.split(/\s/)[0];
  if (sha256(readFileSync(archive)) !== expected) throw new Error(`${url} does not match its published checksum`);
  await run(['tar', '--extract', '--gzip', '--no-same-owner', '--file', archive, '--directory', folder]);
  rmSync(archive);
}

/** A conda environment cannot be moved, so a marker says when it is whole. */
export async function installFromCondaForge(prefix: string, ...names: string[]): Promise<void> {
  const marker = join(prefix, 'installed');
  if (existsSync(marker)) return;
  await step(`Installing ${names.join(', ')} from conda-forge`, async () => {
    rmSync(prefix, { recursive: true, force: true });
    await run([
      'micromamba',
      'create',
      '--yes',
      '--quiet',
      '--prefix',
      prefix,
      '--override-channels',
      '-c',
      'conda-forge',
      ...names,
    ]);
    await run(['touch', marker]);
  });
}

const condaTemporal = (config: Config): string => join(config.cacheDir, 'temporal-conda');
const releasedTemporal = (config: Config): string => join(config.cacheDir, `temporal-${temporalRelease}`);

export function findTemporal(config: Config): string | undefined {
  const fromConda = existsSync(join(condaTemporal(config), 'installed')) && join(condaTemporal(config), 'bin/temporal');
  const released = existsSync(releasedTemporal(config)) && join(releasedTemporal(config), 'temporal');
  return config.temporalCli ?? findOnPath('temporal') ?? [fromConda, released].find((path) => path !== false);
}

export async function ensureTemporal(config: Config): Promise<void> {
  if (findTemporal(config)) return;
  if (findOnPath('micromamba')) return installFromCondaForge(condaTemporal(config), 'temporalio-cli');
  const release = `https://github.com/temporalio/cli/releases/download/v${temporalRelease}`;
  await makeFolder(releasedTemporal(config), `Downloading the Temporal CLI ${temporalRelease}`, (folder) =>
    downloadRelease(
      `${release}/temporal_cli_${temporalRelease}_linux_amd64.tar.gz`,
      `${release}/checksums.txt`,
      folder,
    ),
  );
}

export async function ensureFirecracker(config: Config): Promise<void> {
  if (findFirecracker(config)) return;
  const version = `v${pinnedFirecracker}`;
  const url = `https://github.com/firecracker-microvm/firecracker/releases/download/${version}/firecracker-${version}-x86_64.tgz`;
  await makeFolder(dirname(downloadedFirecracker(config)), `Downloading Firecracker ${version}`, async (folder) => {
    await downloadRelease(url, `${url}.sha256.txt`, folder);
    const unpacked = join(folder, `release-${version}-x86_64`);
    for (const name of ['firecracker', 'jailer']) {
      renameSync(join(unpacked, `${name}-${version}-x86_64`), join(folder, name));
    }
    rmSync(unpacked, { recursive: true });
  });
}
