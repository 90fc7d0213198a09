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

export async function makeDisk(place: Workplace, minFreeDiskMb: number): Promise<ImageDisk> {
  const run = async (...command: string[]) => (await runProgram(place, 'Cannot unpack the image', command)).toString();
  // umoci resolves every path of a layer inside the tree, as if that were the root.
  await run('umoci', '--log=error', 'raw', 'unpack', '--image', pulledImage, 'root');
  await rm(join(place.folder, 'layout'), { recursive: true });
  if (!(await lstat(join(place.folder, 'root'))).isDirectory()) {
    throw new CoppiceError('BadRequest', "The image's root is not a folder");
  }

  const measure = async (...flags: string[]) => Number.parseInt(await run('du', '--summarize', ...flags, 'root'));
  const files = await measure('--inodes');
  // Each file takes up to a block more than its length.
  const imageMb = (await measure('--apparent-size', '--block-size=1M')) + Math.ceil(files / 256);
  if (imageMb > buildLimits.imageMb) {
    throw new CoppiceError('BadRequest', `The image unpacks to ${imageMb} MiB; the limit is ${buildLimits.imageMb}`);
  }
  // The twentieth is for the file system's own tables. Free space is a hole, and costs nothing.
  const diskMb = 256 * Math.ceil((1.05 * (imageMb + buildLimits.workingDiskMb + minFreeDiskMb)) / 256);
  const layout = ['-t', 'ext4', '-b', '4096', '-m', '0', '-J', 'size=32', '-N', String(files + 64 * diskMb)];
  // Tables are zeroed now, or every guest would do it again in the background.
  const eagerly = ['-E', 'lazy_itable_init=0,lazy_journal_init=0'];
  await run('mke2fs', '-q', ...layout, ...eagerly, '-d', 'root', 'disk', `${diskMb}M`);
  await run('rm', '-rf', '--one-file-system', 'root');
  return { file: join(place.folder, 'disk'), diskMb };
}
