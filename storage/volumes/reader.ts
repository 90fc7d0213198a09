import { ignore } from '../../domain/async.js';
import { blockBytes, blockName, blocksOf, type Entry, namesIn, namesOf, PathError, rootKey } from './entries.js';
import type { VolumeObjects } from './objects.js';
import type { Draft } from './tree.js';

export interface Place {
  readonly key: string;
  readonly entry: Entry | undefined;
  /** The root has none. */
  readonly parent?: { readonly key: string; readonly entry: Entry };
}

/** Reads one version of a volume. No path is followed through a symbolic link. */
export class VolumeReader {
  constructor(
    protected readonly objects: VolumeObjects,
    protected readonly draft: Draft,
  ) {}

  /** Only the last name may be missing. */
  protected async locate(path: string): Promise<Place> {
    let place: Place = { key: rootKey, entry: (await this.draft.get(rootKey)) as Entry };
    for (const name of namesOf(path)) {
      const { entry } = place;
      if (entry?.type !== 'directory') throw new PathError(entry ? 'ENOTDIR' : 'ENOENT', path);
      const key = namesIn(entry) + name;
      place = { key, entry: (await this.draft.get(key)) as Entry | undefined, parent: { key: place.key, entry } };
    }
    return place;
  }

  protected async find(path: string, type?: 'file' | 'directory'): Promise<Place & { entry: Entry }> {
    const { entry, ...place } = await this.locate(path);
    if (!entry) throw new PathError('ENOENT', path);
    if ((type ?? entry.type) === entry.type) return { ...place, entry };
    if (type === 'directory') throw new PathError('ENOTDIR', path);
    throw new PathError(entry.type === 'directory' ? 'EISDIR' : 'EINVAL', path);
  }

  async stat(path: string, type?: 'file' | 'directory'): Promise<Entry> {
    return (await this.find(path, type)).entry;
  }

  /** By name, from the first beyond `after`. */
  async list(folder: Entry, after?: string, limit?: number): Promise<[name: string, entry: Entry][]> {
    return (await this.draft.list(namesIn(folder), after, limit)) as [string, Entry][];
  }

  /** It may be short or empty, and the rest is then zeros. */
  async block(file: Entry, index: number): Promise<Buffer> {
    const id = (await this.draft.get(blocksOf(file) + blockName(index))) as string | undefined;
    return id === undefined ? Buffer.of() : this.objects.get(id);
  }

  /** In pieces, up to the file's end. */
  async *read(file: Entry, offset = 0, bytes = Infinity): AsyncGenerator<Buffer, void> {
    const end = Math.min(file.size, offset + bytes);
    let coming: Promise<Buffer> | undefined;
    for (let at = offset; at < end;) {
      const index = Math.floor(at / blockBytes);
      const start = at % blockBytes;
      const length = Math.min(end - at, blockBytes - start);
      const block = coming ?? this.block(file, index);
      at += length;
      coming = at < end ? this.block(file, index + 1) : undefined;
      coming?.catch(ignore);
      const piece = (await block).subarray(start, start + length);
      yield piece.length === length ? piece : Buffer.concat([piece], length);
    }
  }
}
