import { mkdir, open, readdir, readFile, rm, rmdir, stat } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { ignore, mapLimited } from '../../domain/async.js';
import { CoppiceError, errnoOf, messageOf } from '../../domain/errors.js';
import { sha256 } from '../../domain/keys.js';
import { addon } from '../../native/addon.js';
import { ifMissing, syncPath, temporarySuffix, writeDurably } from '../files.js';
import type { Entry, Listed, ObjectStore, StoredObject } from './object-store.js';

/** These need an operator. A full disk may get room by itself. */
const refusalCodes = new Set(['EACCES', 'EPERM', 'EROFS']);

const maxLockWaitMs = 30_000;
const abandonedAfterMs = 3600_000;
/** A folder this deep belongs to one build, episode or tree, and goes with its last file. */
const ownFolderDepth = 3;
const writeAttempts = 3;

async function writeWithFolders(path: string, data: Uint8Array): Promise<void> {
  const firstMade = await mkdir(dirname(path), { recursive: true });
  for (let made = dirname(path); firstMade && made.length >= firstMade.length; made = dirname(made)) {
    await syncPath(dirname(made));
  }
  await writeDurably(path, data);
}

export class FolderStore implements ObjectStore {
  constructor(private readonly root: string) {}

  async #at<Value>(key: string, work: (path: string) => Promise<Value>): Promise<Value> {
    if (key.split('/').includes('..')) throw new CoppiceError('BadRequest', `${key} is not a valid key`);
    try {
      return await work(join(this.root, key));
    } catch (error) {
      const isRefusal = refusalCodes.has((error as NodeJS.ErrnoException).code ?? '');
      throw new CoppiceError(
        isRefusal ? 'StoreRefused' : 'Unavailable',
        `The object store failed: ${messageOf(error)}`,
      );
    }
  }

  get(key: string): Promise<StoredObject | undefined> {
    return this.#at(key, async (path) => {
      const data = await readFile(path).catch(ifMissing);
      return data && { data, version: sha256(data) };
    });
  }

  getRange(key: string, offset: number, bytes: number): Promise<Buffer | undefined> {
    return this.#at(key, async (path) => {
      const file = await open(path).catch(ifMissing);
      if (!file) return undefined;
      try {
        const { buffer, bytesRead } = await file.read(Buffer.allocUnsafe(bytes), 0, bytes, offset);
        return buffer.subarray(0, bytesRead);
      } finally {
        await file.close();
      }
    });
  }

  put(key: string, data: Uint8Array): Promise<void> {
    return this.#at(key, async (path) => {
      for (let attempt = 1; ; attempt++) {
        try {
          return await writeWithFolders(path, data);
        } catch (error) {
          // Its folder has just gone with another's delete.
          if (errnoOf(error) !== 'ENOENT' || attempt === writeAttempts) throw error;
        }
      }
    });
  }

  putIf(key: string, data: Uint8Array, version: string | undefined): Promise<boolean> {
    return this.#at(`locks/${sha256(key).slice(0, 2)}`, async (lockPath) => {
      await mkdir(dirname(lockPath), { recursive: true });
      const lock = await open(lockPath, 'a');
      try {
        for (const deadline = Date.now() + maxLockWaitMs; !addon().tryLock(lock.fd); await sleep(2)) {
          if (Date.now() > deadline) throw new Error(`${lockPath} stays locked`);
        }
        if ((await this.get(key))?.version !== version) return false;
        await this.put(key, data);
        return true;
      } finally {
        await lock.close();
      }
    });
  }

  delete(key: string): Promise<void> {
    return this.#at(key, async (path) => {
      await rm(path, { force: true });
      if (key.split('/').length > ownFolderDepth) await rmdir(dirname(path)).catch(ignore);
    });
  }

  async list(prefix: string): Promise<Listed[]> {
    return (await this.page(prefix, undefined, Infinity)).map(({ key, bytes }) => ({ key, bytes }));
  }

  page(prefix: string, after: string | undefined, limit: number): Promise<Entry[]> {
    return this.#at(prefix, async () => {
      const entries: Entry[] = [];
      const keys = this.#keysIn(prefix.slice(0, prefix.lastIndexOf('/') + 1), prefix, after ?? '');
      for (let isOver = false; !isOver && entries.length < limit;) {
        const batch: string[] = [];
        while (!isOver && entries.length + batch.length < limit) {
          const next = await keys.next();
          if (next.done) isOver = true;
          else batch.push(next.value);
        }
        for (const entry of await mapLimited(batch, 8, (key) => this.#entryOf(key))) if (entry) entries.push(entry);
      }
      return entries;
    });
  }

  async *#keysIn(folder: string, prefix: string, after: string): AsyncGenerator<string, void> {
    const children = (await readdir(join(this.root, folder), { withFileTypes: true }).catch(ifMissing)) ?? [];
    const keys = children
      .map((child) => `${folder}${child.name}${child.isDirectory() ? '/' : ''}`)
      .filter((key) => key.startsWith(prefix) && (key > after || (key.endsWith('/') && after.startsWith(key))));
    for (const key of keys.sort()) {
      if (key.endsWith('/')) yield* this.#keysIn(key, prefix, after);
      else yield key;
    }
  }

  async #entryOf(key: string): Promise<Entry | undefined> {
    const path = join(this.root, key);
    const facts = await stat(path).catch(ifMissing);
    if (!facts?.isFile()) return undefined;
    const { size: bytes, mtimeMs: modifiedAt, ino } = facts;
    if (!key.endsWith(temporarySuffix)) return { key, bytes, modifiedAt, stamp: `${ino} ${modifiedAt}` };
    // Left by a writer that was killed. Nothing else would ever find it.
    if (Date.now() - modifiedAt > abandonedAfterMs) await rm(path, { force: true });
    return undefined;
  }
}
