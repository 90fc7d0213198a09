/** What a guest's volume server (native/volume) may ask, and the answers. */
import { isUtf8 } from 'node:buffer';
import { constants } from 'node:fs';
import { ignore } from '../../domain/async.js';
import type { Mount } from '../../domain/volumes/mount.js';
import { volumeLimits } from '../../domain/volumes/volume.js';
import type { VolumeContents } from '../../storage/volumes/contents.js';
import type { VolumeEditor } from '../../storage/volumes/editor.js';
import { blockBytes, type Entry, PathError } from '../../storage/volumes/entries.js';
import type { Meter } from '../../storage/volumes/objects.js';
import type { VolumeReader } from '../../storage/volumes/reader.js';

/** So many fit the guest's buffer, whatever their names. */
const entriesPerList = 800;
export const blocksAhead = 4;
const lastTime = Date.UTC(9999, 0);

export interface Call {
  readonly operation: number;
  readonly path: Buffer;
  /** A negative one is not given. */
  readonly numbers: readonly (number | undefined)[];
  readonly data: Buffer;
}

type Asked = Omit<Call, 'path'> & { readonly path: string };

const typeBits = { file: constants.S_IFREG, directory: constants.S_IFDIR, symlink: constants.S_IFLNK };

function textOf(data: Buffer): string {
  if (!isUtf8(data) || data.length > volumeLimits.pathBytes) throw new PathError('EINVAL', '');
  return data.toString();
}

const inodeOf = ({ id }: Entry): number => parseInt(id.slice(0, 12), 16);

/** A call names its file by path, which may have led to another since the guest opened it. 0 stands for any. */
async function openFile(reader: VolumeReader, { path, numbers: [, , inode] }: Asked): Promise<Entry> {
  const file = await reader.stat(path, 'file');
  if (inode && inode !== inodeOf(file)) throw new PathError('ESTALE', path);
  return file;
}

function encoded(entry: Entry): Buffer {
  const { type, mode, uid, gid, size, atime, mtime, ctime } = entry;
  const numbers = [inodeOf(entry), typeBits[type] | mode, uid, gid, size, atime, mtime, ctime].map(BigInt);
  return Buffer.from(BigInt64Array.from(numbers).buffer);
}

async function read(reader: VolumeReader, call: Asked): Promise<Buffer[]> {
  const [offset = 0, bytes = 0] = call.numbers;
  const file = await openFile(reader, call);
  const length = Math.min(bytes, blockBytes);
  const index = Math.floor((offset + length - 1) / blockBytes);
  // A reader that has come into a further block will most likely go on.
  if (index > 0 && offset <= index * blockBytes) {
    for (let ahead = 1; ahead <= blocksAhead; ahead++) reader.block(file, index + ahead).catch(ignore);
  }
  const pieces: Buffer[] = [];
  for await (const piece of reader.read(file, offset, length)) pieces.push(piece);
  return pieces;
}

/** By their numbers in native/volume/link.h. */
const reads: Readonly<Record<number, (reader: VolumeReader, call: Asked) => Promise<Buffer[]>>> = {
  1: async (reader, { path }) => [encoded(await reader.stat(path))],
  2: async (reader, { path, data }) => {
    const page = await reader.list(await reader.stat(path, 'directory'), textOf(data), entriesPerList);
    return page.flatMap(([name, entry]) => [encoded(entry), Buffer.from(`${name}\0`)]);
  },
  3: read,
  4: async (reader, { path }) => [Buffer.from((await reader.stat(path)).target ?? '')],
};

const bounded = (value: number | undefined, most: number): number | undefined => value && Math.min(value, most);
const attributesOf = ([mode, uid, gid, atime, mtime]: Call['numbers']) => ({
  mode: mode && mode & 0o7777,
  uid: bounded(uid, 2 ** 32 - 2),
  gid: bounded(gid, 2 ** 32 - 2),
  atime: bounded(atime, lastTime),
  mtime: bounded(mtime, lastTime),
});

function make(editor: VolumeEditor, { path, numbers, data }: Asked): Promise<unknown> {
  const type = (['file', 'directory', 'symlink'] as const).find(
    (each) => typeBits[each] === ((numbers[0] ?? 0) & constants.S_IFMT),
  );
  if (!type) throw new PathError('EINVAL', path);
  return editor.make(path, { ...attributesOf(numbers), type, target: type === 'symlink' ? textOf(data) : undefined });
}

const edits: Readonly<Record<number, (editor: VolumeEditor, call: Asked) => Promise<unknown>>> = {
  5: make,
  6: (editor, call) => openFile(editor, call).then(() => editor.write(call.path, call.numbers[0] ?? 0, call.data)),
  7: (editor, call) => openFile(editor, call).then(() => editor.truncate(call.path, call.numbers[0] ?? 0)),
  8: (editor, { path, numbers }) => editor.setAttributes(path, attributesOf(numbers)),
  9: (editor, { path }) => editor.remove(path),
  10: (editor, { path, numbers: [mayReplace], data }) => editor.rename(path, textOf(data), mayReplace === 1),
};

/** Gives nothing for a call that this mount does not take. The guest's own `ro` is no guard, since root can lift it. */
export async function answer(
  contents: VolumeContents,
  { volumeId, mode, version }: Mount,
  call: Call,
  meter: Meter,
): Promise<Buffer[] | undefined> {
  const asked = { ...call, path: textOf(call.path) };
  const reading = reads[call.operation];
  if (reading) return reading(await contents.open(volumeId, version, meter), asked);
  const edit = edits[call.operation];
  if (!edit || mode !== 'shared') return undefined;
  await contents.edit(volumeId, async (editor) => edit(editor, asked), meter);
  return [];
}
