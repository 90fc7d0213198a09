/** Turns a pulled image into a disk. */
import { lstat, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { buildLimits } from '../../domain/templates/build.js';
import { CoppiceError } from '../../domain/errors.js';
import { pulledImage } from './image-layout.js';
import { runProgram, type Workplace } from './programs.js';

export interface ImageDisk {
  readonly file: string;
  readonly diskMb: number;
}

/** The twentieth is for the file system's own tables. Free space is a hole, and costs nothing. */
export const diskMbFor = (imageMb: number, minFreeDiskMb: number): number =>
  256 * Math.ceil((1.05 * (imageMb + buildLimits.workingDiskMb + minFreeDiskMb)) / 256);

export const inodesPerMb = 64;
export const cannotUnpack = 'Cannot unpack the image';

/** With `roomMb` the disk is for an image of that size, whatever this one's is. Without it, the layout is used up. */
export async function makeDisk(place: Workplace, minFreeDiskMb: number, roomMb?: number): Promise<ImageDisk> {
  const run = async (...command: string[]) => (await runProgram(place, cannotUnpack, command)).toString();
  // umoci resolves every path of a layer inside the tree, as if that were the root.
  await run('umoci', '--log=error', 'raw', 'unpack', '--image', pulledImage, 'root');
  if (roomMb === undefined) await rm(join(place.folder, 'layout'), { recursive: true });
  if (!(await lstat(join(place.folder, 'root'))).isDirectory()) {
    throw new CoppiceError('BadRequest', "The image's root is not a folder");
  }

  const measure = async (...flags: string[]) => Number.parseInt(await run('du', '--summarize', ...flags, 'root'));
  const files = await measure('--inodes');
  // Each file takes up to a block more than its length.
  const imageMb = (await measure('--apparent-size', '--block-size=1M')) + Math.ceil(files / 256);
  const limitMb = roomMb ?? buildLimits.imageMb;
  if (imageMb > limitMb) {
    throw new CoppiceError('BadRequest', `The image unpacks to ${imageMb} MiB; the limit is ${limitMb}`);
  }
  const diskMb = diskMbFor(roomMb ?? imageMb, minFreeDiskMb);
  const layout = ['-t', 'ext4', '-b', '4096', '-m', '0', '-J', 'size=32', '-N', String(files + inodesPerMb * diskMb)];
  // Tables are zeroed now, or every guest would do it again in the background.
  const eagerly = ['-E', 'lazy_itable_init=0,lazy_journal_init=0'];
  await run('mke2fs', '-q', ...layout, ...eagerly, '-d', 'root', 'disk', `${diskMb}M`);
  await run('rm', '-rf', '--one-file-system', 'root');
  return { file: join(place.folder, 'disk'), diskMb };
}

/**
 * The mount is in a namespace that ends with the script, however that ends. It skips the journal, which would store every
 * change twice. As under Docker, no layer has a say about the root itself.
 */
const addLayerScript = `set -e
  mkdir -p mounted
  mount -t ext4 -o loop,noload,nodev,nosuid,noexec -- "$1" mounted
  umoci --log=error raw unpack --image ${pulledImage} mounted
  chown 0:0 mounted && chmod 755 mounted
  stat --file-system --format='%a %d' mounted
  umount mounted`;

/**
 * Unpacks the layout's image over the files of a disk. Only `makeDisk` and this may ever have written that disk, since the
 * host's kernel must read no file system that a guest has had.
 */
export async function addToDisk(place: Workplace, diskFile: string, minFreeDiskMb: number): Promise<void> {
  const command = ['unshare', '--mount', '--pid', '--fork', '--kill-child', 'sh', '-c', addLayerScript, 'sh', diskFile];
  const [blocks = 0, inodes = 0] = (await runProgram(place, cannotUnpack, command)).toString().split(' ').map(Number);
  if (Math.min(blocks / 256, inodes / inodesPerMb) < buildLimits.workingDiskMb + minFreeDiskMb) {
    throw new CoppiceError('BadRequest', 'The image unpacks to more than its size suggests');
  }
}
