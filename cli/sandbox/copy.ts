import {
  createReadStream,
  createWriteStream,
  existsSync,
  mkdirSync,
  realpathSync,
  renameSync,
  rmSync,
  type Stats,
  statSync,
} from 'node:fs';
import { basename, join, posix, resolve } from 'node:path';
import { text } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { create, extract } from 'tar';
import { isSpecial, notAFile } from '../../client/file-kinds.js';
import { randomId } from '../../domain/keys.js';
import { plain } from '../output.js';
import type { Guest } from './guest.js';

type Counted = (content: AsyncIterable<Buffer>) => AsyncIterable<Buffer>;

const isFolderHere = (path: string): boolean => statSync(path, { throwIfNoEntry: false })?.isDirectory() ?? false;

async function isFolderThere(guest: Guest, path: string): Promise<boolean> {
  return (await text(guest.run('[ ! -d "$1" ] || echo yes', path))) !== '';
}

/** As with `cp -r`: into the target if that is a folder, and otherwise as the target. */
export async function copyIn(guest: Guest, from: string, to: string, counted: Counted): Promise<void> {
  if (!existsSync(from)) throw new Error(`There is no file or folder ${from}`);
  const target = to.endsWith('/') || (await isFolderThere(guest, to)) ? posix.join(to, basename(resolve(from))) : to;
  if (!isFolderHere(from)) {
    await guest.write(target, counted(createReadStream(from)));
    if (statSync(from).mode & 0o111) await text(guest.run('chmod +x -- "$1"', target));
    return;
  }
  const archive = `/var/tmp/coppice-${randomId()}.tar`;
  const filter = (path: string, facts: unknown): boolean => {
    if (!isSpecial(facts as Stats)) return true;
    console.error(plain(`Left out: ${notAFile(`"${join(from, path)}"`, facts as Stats)}`));
    return false;
  };
  await guest.write(archive, counted(create({ cwd: from, portable: true, filter }, ['.'])));
  await text(
    guest.run('mkdir -p -- "$2" && tar -xf "$1" -C "$2"; status=$?; rm -f "$1"; exit $status', archive, target),
  );
}

export async function copyOut(guest: Guest, from: string, to: string, counted: Counted): Promise<void> {
  const name = posix.basename(from);
  if (to.endsWith('/')) mkdirSync(to, { recursive: true });
  const target = isFolderHere(to) && name !== '..' ? join(to, name) : to;
  if (await isFolderThere(guest, from)) {
    mkdirSync(target, { recursive: true });
    // The guest made this archive. `tar` writes nothing outside the folder or through a link, and is given no owners or special modes.
    const onReadEntry = (entry: { mode?: number }): void => {
      if (entry.mode) entry.mode &= 0o777;
    };
    let problems = 0;
    const onwarn = (_code: string, message: string): void => {
      problems++;
      console.error(`Left out: ${plain(message)}`);
    };
    // Synchronous, since `tar` can forget to ask for more after it has pushed back.
    const unpacking = extract({ cwd: target, sync: true, preserveOwner: false, onReadEntry, onwarn });
    for await (const piece of counted(guest.run('tar -cf - -C "$1" .', from))) unpacking.write(piece);
    unpacking.end();
    if (problems > 0) throw new Error(`${problems} of the folder's entries could not be copied`);
    return;
  }
  await writeFileHere(target, counted(await guest.read(from)));
}

async function writeFileHere(path: string, content: AsyncIterable<Buffer>): Promise<void> {
  const old = statSync(path, { throwIfNoEntry: false });
  // Such as /dev/null or a pipe, which a rename would replace.
  if (old && !old.isFile()) return pipeline(content, createWriteStream(path));
  const target = old ? realpathSync(path) : path;
  // So that a copy which fails leaves an older file as it was.
  const partial = `${target}.${randomId()}`;
  try {
    await pipeline(content, createWriteStream(partial, { mode: old && old.mode & 0o777 }));
    renameSync(partial, target);
  } finally {
    rmSync(partial, { force: true });
  }
}
