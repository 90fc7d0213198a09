/** Brings a guest's mounts in line with its sandbox's. A fork or a resume finds them made, and costs one read. */
import { z } from 'zod';
import { ignore } from '../../domain/async.js';
import { CoppiceError, errnoOf, unsupported } from '../../domain/errors.js';
import { sha256 } from '../../domain/keys.js';
import { parseJson } from '../../domain/rl/any-json.js';
import type { Mount } from '../../domain/volumes/mount.js';
import { volumeLimits } from '../../domain/volumes/volume.js';
import { hiddenFolder, root } from '../guest/conventions.js';
import type { Guest } from '../guest/guest.js';
import { Keeper } from '../rl/keeper.js';
import { keyOfMount } from './server.js';

const folder = `${hiddenFolder}/volumes`;
const program = `${folder}/volume`;
const listFile = `${folder}/mounted`;
const maxListBytes = 64 << 10;

const mountedSchema = z
  .array(z.object({ key: z.string(), path: z.string() }))
  .max(volumeLimits.mountsPerSandbox)
  .catch([]);

/** On the guest's disk, so that it is forked and kept with it. A snapshot's changes lie over any later version too. */
const changesFolderOf = ({ volumeId, path }: Mount): string =>
  `/.coppice/volumes/${sha256(volumeId + path).slice(0, 16)}`;

/** Gives its complaint, if it fails. */
async function run(keeper: Keeper, args: string[]): Promise<string | undefined> {
  let complaint = '';
  const { command } = await keeper.spawn({ cmd: program, args }, ({ data }) => {
    complaint = (complaint + data.toString()).slice(0, 500);
  });
  return (await command.exit).code === 0 ? undefined : complaint.trim();
}

export async function mountVolumes(guest: Guest, mounts: readonly Mount[]): Promise<void> {
  const present = mountedSchema.parse(
    parseJson(String(await guest.files.readSmall(listFile, maxListBytes).catch(ignore))),
  );
  const wanted = mounts
    .map((mount) => ({ ...mount, key: keyOfMount(mount) }))
    .sort((a, b) => a.path.length - b.path.length);
  const listed = wanted.map(({ key, path }) => ({ key, path }));
  if (JSON.stringify(present) === JSON.stringify(listed)) return;

  // All go, since one may lie inside another.
  const keeper = new Keeper(guest);
  await keeper.putProgram('volume', program).catch((error: unknown) => {
    throw errnoOf(error) === 'ENOENT' ? unsupported('volumes on a host that was set up without libfuse3.a') : error;
  });
  for (const { path } of present.toReversed()) await run(keeper, ['unmount', path]);
  for (const mount of wanted) {
    const { key, name, path, mode } = mount;
    const complaint = await run(keeper, [
      'mount',
      key,
      path,
      mode,
      ...(mode === 'copy-on-write' ? [changesFolderOf(mount)] : []),
    ]);
    if (complaint !== undefined) {
      throw new CoppiceError('BadRequest', `Cannot mount the volume ${name} at ${path}: ${complaint}`);
    }
  }
  await guest.files.write(listFile, root, [Buffer.from(JSON.stringify(listed))]);
}
