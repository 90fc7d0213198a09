import { posix } from 'node:path';
import { ignore } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { isGuestError } from './agent.js';
import { GuestProtocolError, text, u32 } from './fields.js';
import { isDirectory, isFile, listingBudget, maxPathLength } from './files.js';
import type { Guest } from './guest.js';

const maxFolders = 8192;
const maxEntries = 1_000_000;
const readBytes = 64 << 10;
/** Of the changes that one read finds in new folders. Each counts as its name and a little more. */
const maxFoundBytes = 16 << 20;
const bytesPerChange = 64;

const inotify = {
  modify: 0x2,
  attribute: 0x4,
  movedFrom: 0x40,
  movedTo: 0x80,
  create: 0x100,
  delete: 0x200,
  overflow: 0x4000,
  ignored: 0x8000,
  onlyFolder: 0x1000000,
  isFolder: 0x40000000,
};

const kinds = [
  ['create', inotify.create | inotify.movedTo],
  ['write', inotify.modify],
  ['remove', inotify.delete],
  ['rename', inotify.movedFrom],
  ['chmod', inotify.attribute],
] as const;
const watchMask = kinds.reduce((mask, [, bits]) => mask | bits, inotify.onlyFolder);

export interface FileChange {
  /** Relative to the watched folder. */
  readonly name: string;
  readonly kind: (typeof kinds)[number][0];
}

const tooManyChanges = (): CoppiceError =>
  new CoppiceError('Busy', 'Changes came faster than they were read; some are lost');

/** What a folder holds when its watch begins, as the changes that were missed. */
interface Findings {
  readonly changes: FileChange[];
  /** False for a folder that was moved here, whose files were written elsewhere. */
  readonly isNew: boolean;
}

/** An inotify descriptor in the guest. Changes queue in the guest's kernel until they are read. */
export class Watcher {
  readonly #folders = new Map<number, string>();
  /** Since the last read. The size of the table is no bound, because the guest chooses its keys. */
  #visits = 0;
  #budget = listingBudget(maxEntries);
  #foundBytes = 0;
  #isClosed = false;

  private constructor(
    private readonly guest: Guest,
    private readonly handle: Buffer,
    readonly root: string,
    private readonly recursive: boolean,
  ) {}

  static async open(guest: Guest, root: string, recursive: boolean): Promise<Watcher> {
    const watcher = new Watcher(guest, u32((await guest.agent('openWatcher')).u32()), root, recursive);
    try {
      await watcher.#watch('');
      return watcher;
    } catch (error) {
      watcher.close();
      throw error;
    }
  }

  /** What a new folder already holds was made before it could be watched, and is added to `found`. */
  async #watch(folder: string, found?: Findings): Promise<void> {
    const path = posix.join(this.root, folder);
    if (Math.max(this.#folders.size, this.#visits++) >= maxFolders || path.length > maxPathLength) {
      throw new CoppiceError(
        'Busy',
        `A watcher covers ${maxFolders} folders, with paths of up to ${maxPathLength} bytes`,
      );
    }
    this.#folders.set((await this.guest.agent('addWatch', this.handle, text(path), u32(watchMask))).u32(), folder);
    for (const entry of this.recursive ? await this.guest.files.list(path, this.#budget) : []) {
      if (entry.name.length > maxPathLength) throw new GuestProtocolError('The guest lists an impossible name');
      const name = posix.join(folder, entry.name);
      if (found) {
        found.changes.push({ name, kind: 'create' });
        if (found.isNew && isFile(entry.mode) && entry.size > 0n) found.changes.push({ name, kind: 'write' });
        this.#foundBytes += name.length + bytesPerChange;
        if (this.#foundBytes > maxFoundBytes) throw tooManyChanges();
      }
      if (isDirectory(entry.mode) && name.length > folder.length) await this.#watchIfThere(name, found);
    }
  }

  async #watchIfThere(folder: string, found?: Findings): Promise<void> {
    await this.#watch(folder, found).catch((error: unknown) => {
      if (!isGuestError(error, 'ENOENT', 'ENOTDIR')) throw error;
    });
  }

  async read(wait: boolean): Promise<FileChange[]> {
    if (this.#isClosed) throw new CoppiceError('NotFound', 'The watcher is closed');
    let data: Buffer;
    try {
      data = (await this.guest.agent('read', this.handle, u32(readBytes), u32(Number(wait)))).rest();
    } catch (error) {
      if (isGuestError(error, 'EAGAIN')) return [];
      throw error;
    }
    if (data.length > readBytes) throw new GuestProtocolError('The guest sent more file events than were asked for');
    const changes: FileChange[] = [];
    this.#visits = 0;
    this.#foundBytes = 0;
    this.#budget = listingBudget(maxEntries);
    for (let at = 0; at < data.length;) {
      if (at + 16 > data.length) throw new GuestProtocolError('The guest sent a file event that is cut short');
      const watch = data.readInt32LE(at);
      const mask = data.readUInt32LE(at + 4);
      const end = at + 16 + data.readUInt32LE(at + 12);
      const base = data.toString('utf8', at + 16, end).split('\0')[0] ?? '';
      at = end;
      if (mask & inotify.overflow) throw tooManyChanges();
      if (mask & inotify.ignored) this.#folders.delete(watch);
      const folder = this.#folders.get(watch);
      const kind = kinds.find(([, bits]) => mask & bits)?.[0];
      if (folder === undefined || kind === undefined || base === '') continue;
      const name = posix.join(folder, base);
      changes.push({ name, kind });
      if (this.recursive && kind === 'create' && mask & inotify.isFolder) {
        await this.#watchIfThere(name, { changes, isNew: (mask & inotify.create) !== 0 });
      }
    }
    return changes;
  }

  close(): void {
    if (!this.#isClosed) this.guest.agent('close', this.handle).catch(ignore);
    this.#isClosed = true;
  }
}
