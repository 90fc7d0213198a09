import { mkdirSync } from 'node:fs';
import { createRequire } from 'node:module';
import { availableParallelism } from 'node:os';
import { dirname, join, relative } from 'node:path';
import type { DriverName } from '../../domain/fleet/machine.js';
import type { Config } from '../../domain/process/config.js';
import { chooseDriver } from '../../host/vmm/choose.js';
import { nativeBuildDirectory } from '../../native/addon.js';
import { buildKitImage } from './buildkit-image.js';
import { packageRoot } from './guest-files.js';
import { ensureGuestFiles } from './guest.js';
import { ensureFirecracker, ensureTemporal } from './programs.js';
import { run, step, takeLock } from './steps.js';
import {
  buildRequirements,
  ensurePackages,
  hostRequirements,
  qemuRequirement,
  type Requirement,
} from './system-packages.js';

export interface Needs {
  readonly temporal: boolean;
  readonly vms: boolean;
  /** The machine that will run it is not this one, so all VMMs are installed. */
  readonly image?: boolean;
  /** Made now, and not when a Dockerfile first needs it. */
  readonly buildKit?: boolean;
}

interface Installer {
  readonly packages: readonly Requirement[];
  /** For what no Debian package has. */
  readonly download?: (config: Config) => Promise<void>;
}

const vmmInstallers: Readonly<Record<DriverName, Installer>> = {
  firecracker: { packages: [], download: ensureFirecracker },
  qemu: { packages: [qemuRequirement] },
};

function installersFor(config: Config, { vms, image }: Needs): Installer[] {
  if (image) return Object.values(vmmInstallers);
  return vms ? [vmmInstallers[chooseDriver(config.vmm).driver]] : [];
}

export function requirementsFor(config: Config, needs: Needs): Requirement[] {
  const forVmms = installersFor(config, needs).flatMap(({ packages }) => packages);
  return [...buildRequirements, ...(needs.vms ? hostRequirements : []), ...forVmms];
}

async function ensureNativeBuild(): Promise<void> {
  const cwd = join(packageRoot, 'native');
  const folderOf = (name: string): string => dirname(createRequire(import.meta.url).resolve(`${name}/package.json`));
  mkdirSync(nativeBuildDirectory, { recursive: true });
  const make = [
    'make',
    '--silent',
    `--jobs=${availableParallelism()}`,
    // Relative, because make cannot take a space in a target's path.
    `OUT=${relative(cwd, nativeBuildDirectory)}`,
    `NODE_API_HEADERS=${join(folderOf('node-api-headers'), 'include')}`,
    `NODE_ADDON_API=${folderOf('node-addon-api')}`,
  ];
  await run([...make, '--question'], { cwd }).catch(() => step('Building the native code', () => run(make, { cwd })));
}

/** Does whatever is missing, and nothing else. */
export async function setUp(config: Config, needs: Needs): Promise<void> {
  if (process.platform !== 'linux' || process.arch !== 'x64') {
    throw new Error(`Coppice runs on x86-64 Linux, and this is ${process.platform} on ${process.arch}.`);
  }
  const lock = await takeLock('setup');
  try {
    await ensurePackages(requirementsFor(config, needs));
    if (needs.temporal) await ensureTemporal(config);
    for (const { download } of installersFor(config, needs)) await download?.(config);
    await ensureNativeBuild();
    if (needs.vms && !needs.image) await ensureGuestFiles(config);
    if (needs.buildKit) await buildKitImage(config).ensure();
  } finally {
    lock.close();
  }
}
