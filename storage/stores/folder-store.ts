import { mkdir, open, readdir, readFile, rm, stat } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { mapLimited } from '../../domain/async.js';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import { sha256 } from '../../domain/keys.js';
import { addon } from '../../native/addon.js';
import { ifMissing, syncPath, temporarySuffix, writeDurably } from '../files.js';
import type { Listed, ObjectStore, StoredObject } from './object-store.js';

/** These need an operator. A full disk may get room by itself. */
const refusalCodes = new Set(['EACCES', 'EPERM', 'EROFS']);

const maxLockWaitMs = 30_000;
const abandonedAfterMs = 3600_000;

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
      const firstMade = await mkdir(dirname(path), { recursive: true });
      for (let made = dirname(path); firstMade && made.length >= firstMade.length; made = dirname(made)) {
        await syncPath(dirname(made));
      }
      await writeDurably(path, data);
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
    return this.#at(key, (path) => rm(path, { force: true }));
  }

  list(prefix: string): Promise<Listed[]> {
    return this.#at(prefix, async (folder) => {
      const names = (await readdir(folder, { recursive: true }).catch(ifMissing)) ?? [];
      const listed = await mapLimited(names.sort(), 8, async (name) => {
        const facts = await stat(join(folder, name)).catch(ifMissing);
        if (!facts?.isFile()) return [];
        if (!name.endsWith(temporarySuffix)) return [{ key: prefix + name, bytes: facts.size }];
        // Left by a writer that was killed. Nothing else would ever find it.
        if (Date.now() - facts.mtimeMs > abandonedAfterMs) await rm(join(folder, name), { force: true });
        return [];
      });
      return listed.flat();
    });
  }
}
