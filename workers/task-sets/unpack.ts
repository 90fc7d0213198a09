/** Unpacks an uploaded set of tasks, so that nothing in it can write outside its folder, or be followed out of it. */
import { chmodSync, closeSync, linkSync, mkdirSync, openSync, symlinkSync, writeFileSync } from 'node:fs';
import { dirname, join, posix } from 'node:path';
import type { Readable } from 'node:stream';
import { Parser, type ReadEntry } from 'tar';
import { cutLink } from '../../client/links.js';
import { deferred } from '../../domain/async.js';
import { CoppiceError, errnoOf, hasType, messageOf } from '../../domain/errors.js';
import { taskSetLimits } from '../../domain/rl/task-set.js';

type Limits = Readonly<Record<'bytes' | 'entries' | 'optionsBytes', number>>;

export const optionsName = 'options.json';
export const sourceName = 'source';

const refusal = (message: string): CoppiceError => new CoppiceError('BadRequest', message);

const faultsOfEntries: Readonly<Record<string, string>> = {
  EEXIST: 'is in the archive twice, or lies under a file or a link',
  ENOTDIR: 'lies under a file',
  ENAMETOOLONG: 'has a name or a link that is too long',
  ENOENT: 'is a link to nothing, or a hard link to no earlier file',
  EPERM: 'is a hard link to a folder',
};

function checkedPath(given: string): string {
  const path = posix.normalize(given).replace(/(.)\/$/, '$1');
  if (['.', optionsName, sourceName].includes(path) || path.startsWith(`${sourceName}/`)) return path;
  throw refusal(`The archive may hold only ${optionsName} and ${sourceName}/, and has ${given}`);
}

/**
 * Whether a link stays under source/<name>/. Its parents are real folders, so leading `..` can be counted. Any later
 * `..` would start from wherever another link leads.
 */
function staysInside(path: string, text: string): boolean {
  const parts = text.split('/').filter((part) => part !== '' && part !== '.');
  const climbs = parts.lastIndexOf('..') + 1;
  const depth = path.split('/').length - 3;
  return !text.startsWith('/') && climbs <= depth && parts.slice(0, climbs).every((part) => part === '..');
}

class Unpacker {
  /** Made last, so that nothing is written through one. */
  readonly #links: { path: string; text: string }[] = [];
  /** Set last, since a folder may be read-only. */
  readonly #folderModes = new Map<string, number>();
  #bytes = 0;
  #entries = 0;

  constructor(
    private readonly folder: string,
    private readonly limits: Limits,
  ) {}

  /** Names the entry, and not the server's path. */
  #make(path: string, make: (target: string) => void): void {
    try {
      make(join(this.folder, path));
    } catch (error) {
      const fault = faultsOfEntries[errnoOf(error) ?? ''];
      throw fault === undefined ? error : refusal(`${path} ${fault}`);
    }
  }

  requireWithinLimit(bytes: number): void {
    if (bytes > this.limits.bytes) throw refusal(`A task set may have at most ${this.limits.bytes} bytes; split it`);
  }

  #count(path: string, size: number): void {
    const { entries, optionsBytes } = this.limits;
    this.#bytes += size;
    this.requireWithinLimit(this.#bytes);
    if (++this.#entries > entries) throw refusal(`A task set may have at most ${entries} entries; split it`);
    if (path === optionsName && size > optionsBytes) throw refusal(`${path} may have at most ${optionsBytes} bytes`);
  }

  #writeFile(target: string, entry: ReadEntry): void {
    const file = openSync(target, 'wx');
    chmodSync(target, (entry.mode ?? 0o644) & 0o7777);
    entry.on('data', (data) => writeFileSync(file, data));
    entry.on('end', () => closeSync(file));
  }

  take(entry: ReadEntry): void {
    const { type, linkpath = '' } = entry;
    const path = checkedPath(entry.path);
    const isInSet = path.split('/').length > 2;
    this.#count(path, entry.size);
    this.#make(path, (target) => {
      mkdirSync(type === 'Directory' ? target : dirname(target), { recursive: true });
      if (type === 'File' || type === 'OldFile') this.#writeFile(target, entry);
      else if (type === 'Directory') this.#folderModes.set(path, (entry.mode ?? 0o755) & 0o7777);
      else if (type === 'SymbolicLink' && isInSet) this.#links.push({ path, text: linkpath });
      else if (type === 'Link' && isInSet) linkSync(join(this.folder, checkedPath(linkpath)), target);
      else throw refusal(`${path} is a ${type}; only files, folders and the links inside a folder are taken`);
    });
    entry.resume();
  }

  finish(): void {
    for (const { path, text } of this.#links) {
      this.#make(path, (target) => symlinkSync(staysInside(path, text) ? text : cutLink(text), target));
    }
    // The unpacking folder and source/ stay private to the server.
    const folders = [...this.#folderModes].filter(([path]) => path.includes('/'));
    for (const [path, mode] of folders.sort(([a], [b]) => b.length - a.length)) {
      this.#make(path, (target) => chmodSync(target, mode));
    }
  }
}

/** Blocks its process. `folder` must be empty. */
export async function unpack(archive: Readable, folder: string, limits: Limits = taskSetLimits): Promise<void> {
  const unpacker = new Unpacker(folder, limits);
  // Sizes are limited instead: a file of zeros is no fault.
  const parser = new Parser({
    strict: true,
    maxDecompressionRatio: Infinity,
    onReadEntry: (entry) => unpacker.take(entry),
  });
  const ended = deferred();
  const seen = { hasEnd: false };
  parser.on('ignoredEntry', ({ path, type }: ReadEntry) => {
    throw refusal(`${path} is a ${type}, which is not taken`);
  });
  parser.on('eof', () => {
    seen.hasEnd = true;
  });
  parser.on('error', (error) => {
    throw refusal(`The body is not a whole tar archive: ${messageOf(error)}`);
  });
  parser.on('end', ended.resolve);
  let bytes = 0;
  try {
    for await (const data of archive as AsyncIterable<Buffer>) {
      bytes += data.length;
      unpacker.requireWithinLimit(bytes);
      parser.write(data);
    }
    parser.end();
    await ended.promise;
  } catch (error) {
    if (hasType(error, 'BadRequest', 'NoDiskSpace')) throw error;
    throw refusal(`The archive cannot be unpacked: ${messageOf(error)}`);
  }
  if (!seen.hasEnd) throw refusal('The body is not a whole tar archive: its end is missing');
  unpacker.finish();
}
