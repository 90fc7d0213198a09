import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import type { Config } from '../../domain/process/config.js';
import { sha256 } from '../../domain/keys.js';

export const packageRoot = fileURLToPath(new URL('../../..', import.meta.url));
export const baseImageRecipe = join(packageRoot, 'infra/setup/base-image.sh');
/** Apart from the recipes, since whom the build trusts changes nothing in an image. */
export const withDebianKeys = ['sh', join(packageRoot, 'infra/setup/with-debian-keys.sh')];
export const baseDiskMb = 8192;

export const guestModules = [
  'virtio_mmio',
  'virtio_blk',
  'virtio_console',
  'virtio_net',
  'virtio_balloon',
  'vmw_vsock_virtio_transport',
];

const digestOf = (...inputs: (string | Buffer)[]): string => sha256(inputs.map(sha256).join()).slice(0, 12);

/** Where set-up puts what guests boot from. Folders are named by their inputs, so a changed input is rebuilt. */
export function guestFiles(config: Pick<Config, 'cacheDir' | 'kernel'>) {
  const imageVersion = digestOf(readFileSync(baseImageRecipe), String(baseDiskMb));
  const agentFolder = join(packageRoot, 'native/agent');
  const agentSources = readdirSync(agentFolder)
    .sort()
    .map((name) => readFileSync(join(agentFolder, name)));
  const version = digestOf(imageVersion, guestModules.join(), ...agentSources);
  const imageFolder = join(config.cacheDir, `image-${imageVersion}`);
  const initramfsFolder = join(config.cacheDir, `initramfs-${version}`);
  return {
    version,
    imageFolder,
    initramfsFolder,
    image: join(imageFolder, 'base.ext4'),
    modules: join(imageFolder, 'modules'),
    kernel: config.kernel ?? join(imageFolder, 'vmlinux'),
    initramfs: join(initramfsFolder, 'initramfs.cpio'),
  };
}
