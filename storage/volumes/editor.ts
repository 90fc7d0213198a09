import { posix } from 'node:path';
import { volumeLimits } from '../../domain/volumes/volume.js';
import {
  type Attributes,
  blockBytes,
  blockName,
  blocksOf,
  type Entry,
  type Making,
  namesIn,
  namesOf,
  newEntry,
  PathError,
} from './entries.js';
import type { VolumeObjects } from './objects.js';
import { type Place, VolumeReader } from './reader.js';
import type { Draft } from './tree.js';

export interface Totals {
  readonly bytes: number;
  readonly entries: number;
}

/** A file's blocks, stored ahead of the change that makes them part of the volume. */
export interface Content {
  readonly size: number;
  readonly blockIds: readonly string[];
}

export async function storeContent(
  objects: VolumeObjects,
  path: string,
  source: AsyncIterable<Buffer>,
): Promise<Content> {
  const blockIds: string[] = [];
  let pieces: Buffer[] = [];
  let size = 0;
  for await (const piece of source) {
    pieces.push(piece);
    size += piece.length;
    if (size > volumeLimits.fileBytes) throw new PathError('EFBIG', path);
    while (size >= (blockIds.length + 1) * blockBytes) {
      const gathered = Buffer.concat(pieces);
      pieces = [gathered.subarray(blockBytes)];
      blockIds.push(await objects.put(gathered.subarray(0, blockBytes)));
    }
  }
  if (size % blockBytes > 0) blockIds.push(await objects.put(Buffer.concat(pieces)));
  return { size, blockIds };
}

/** Changes a draft. After a failure the draft must be thrown away. */
export class VolumeEditor extends VolumeReader {
  constructor(
    objects: VolumeObjects,
    draft: Draft,
    public totals: Totals,
  ) {
    super(objects, draft);
  }

  #set(path: string, { key, entry: earlier }: Place, entry: Entry | undefined): void {
    const bytes = this.totals.bytes + (entry?.size ?? 0) - (earlier?.size ?? 0);
    const entries = this.totals.entries + Number(Boolean(entry)) - Number(Boolean(earlier));
    if ((entry?.size ?? 0) > volumeLimits.fileBytes) throw new PathError('EFBIG', path);
    if (bytes > volumeLimits.bytes || entries > volumeLimits.entries) throw new PathError('ENOSPC', path);
    this.totals = { bytes, entries };
    this.draft.changes.set(key, entry);
  }

  /** Programs such as Python's importer learn from a folder's time that its names have changed. */
  #setName(path: string, place: Place, entry: Entry | undefined): void {
    if (!place.parent) throw new PathError('EINVAL', path);
    this.#set(path, place, entry);
    this.draft.changes.set(place.parent.key, { ...place.parent.entry, mtime: Date.now(), ctime: Date.now() });
  }

  async #dropBlocks(file: Entry, from = 0): Promise<void> {
    for (const [name] of await this.draft.list(blocksOf(file), from > 0 ? blockName(from - 1) : '')) {
      this.draft.changes.set(blocksOf(file) + name, undefined);
    }
  }

  async make(path: string, making: Making): Promise<Entry> {
    const place = await this.locate(path);
    if (place.entry) throw new PathError('EEXIST', path);
    const entry = newEntry(making);
    this.#setName(path, place, entry);
    return entry;
  }

  /** Also those above it, which get the same owner. One that exists stays as it is. */
  async makeFolders(path: string, making: Omit<Making, 'type'>): Promise<Entry> {
    const names = namesOf(path);
    for (const depth of names.keys()) {
      const each = `/${names.slice(0, depth + 1).join('/')}`;
      if (!(await this.locate(each)).entry) await this.make(each, { ...making, type: 'directory' });
    }
    return this.stat(path, 'directory');
  }

  /** With `force` it makes the folders above, and replaces a file, which keeps what `making` does not give. */
  async putFile(
    path: string,
    making: Omit<Making, 'type'>,
    { size, blockIds }: Content,
    force: boolean,
  ): Promise<Entry> {
    if (force) await this.makeFolders(posix.dirname(path), { uid: making.uid, gid: making.gid });
    const place = await this.locate(path);
    if (place.entry && !force) throw new PathError('EEXIST', path);
    const earlier = place.entry && (await this.stat(path, 'file'));
    if (earlier) await this.#dropBlocks(earlier);
    const { mode = earlier?.mode, uid = earlier?.uid, gid = earlier?.gid } = making;
    const entry = { ...newEntry({ type: 'file', mode, uid, gid }), size };
    this.#setName(path, place, entry);
    for (const [index, id] of blockIds.entries()) this.draft.changes.set(blocksOf(entry) + blockName(index), id);
    return entry;
  }

  async setAttributes(path: string, given: Partial<Attributes>): Promise<Entry> {
    const place = await this.find(path);
    const { entry: was } = place;
    const { mode = was.mode, uid = was.uid, gid = was.gid, atime = was.atime, mtime = was.mtime } = given;
    const entry = { ...was, mode, uid, gid, atime, mtime, ctime: Date.now() };
    this.#set(path, place, entry);
    return entry;
  }

  #resize(path: string, place: Place & { entry: Entry }, size: number): void {
    this.#set(path, place, { ...place.entry, size, mtime: Date.now(), ctime: Date.now() });
  }

  async #putBlock(file: Entry, index: number, data: Buffer): Promise<void> {
    this.draft.changes.set(blocksOf(file) + blockName(index), await this.objects.put(data));
  }

  async write(path: string, offset: number, data: Buffer): Promise<void> {
    const place = await this.find(path, 'file');
    const { entry: file } = place;
    if (data.length === 0) return;
    this.#resize(path, place, Math.max(file.size, offset + data.length));
    for (let done = 0; done < data.length;) {
      const index = Math.floor((offset + done) / blockBytes);
      const start = (offset + done) % blockBytes;
      const piece = data.subarray(done, done + blockBytes - start);
      const earlier = piece.length === blockBytes ? Buffer.of() : await this.block(file, index);
      const block = Buffer.concat([earlier], Math.max(earlier.length, start + piece.length));
      piece.copy(block, start);
      await this.#putBlock(file, index, block);
      done += piece.length;
    }
  }

  async truncate(path: string, size: number): Promise<void> {
    const place = await this.find(path, 'file');
    const { entry: file } = place;
    this.#resize(path, place, size);
    if (size >= file.size) return;
    await this.#dropBlocks(file, Math.ceil(size / blockBytes));
    // Or the bytes beyond the end would come back when the file grows.
    const index = Math.floor(size / blockBytes);
    const last = await this.block(file, index);
    if (last.length > size % blockBytes) await this.#putBlock(file, index, last.subarray(0, size % blockBytes));
  }

  /** Without `isRecursive`, a folder must be empty. */
  async remove(path: string, isRecursive = false): Promise<void> {
    const place = await this.find(path);
    if (!isRecursive && (await this.list(place.entry, '', 1)).length > 0) throw new PathError('ENOTEMPTY', path);
    // All is listed first, since each change makes a draft's lists slower.
    const doomed: (Place & { entry: Entry })[] = [place];
    const blockKeys: string[] = [];
    for (const { entry: each } of doomed) {
      for (const [name, entry] of each.type === 'directory' ? await this.list(each) : []) {
        doomed.push({ key: namesIn(each) + name, entry });
      }
      for (const [name] of each.type === 'file' ? await this.draft.list(blocksOf(each)) : []) {
        blockKeys.push(blocksOf(each) + name);
      }
    }
    this.#setName(path, place, undefined);
    for (const each of doomed.slice(1)) this.#set(path, each, undefined);
    for (const key of blockKeys) this.draft.changes.set(key, undefined);
  }

  async rename(from: string, to: string, mayReplace: boolean): Promise<void> {
    const { entry, key } = await this.find(from);
    const target = await this.locate(to);
    if (target.key === key) return;
    if (`${namesOf(to).join('/')}/`.startsWith(`${namesOf(from).join('/')}/`)) throw new PathError('EINVAL', to);
    if (target.entry) {
      if (!mayReplace) throw new PathError('EEXIST', to);
      const isFolder = entry.type === 'directory';
      if (isFolder !== (target.entry.type === 'directory')) throw new PathError(isFolder ? 'ENOTDIR' : 'EISDIR', to);
      await this.remove(to);
    }
    this.#setName(from, await this.find(from), undefined);
    this.#setName(to, await this.locate(to), { ...entry, ctime: Date.now() });
  }
}
