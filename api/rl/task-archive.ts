/** Reads the tar archive in which a folder of a task's is uploaded. */
import { posix } from 'node:path';
import type { Readable } from 'node:stream';
import { Parser, type ReadEntry } from 'tar';
import { deferred } from '../../domain/async.js';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import { rlLimits } from '../../domain/rl/limits.js';
import { Bundle, type Entry } from '../../storage/rl/bundles.js';

const types: Readonly<Record<string, Entry['type']>> = {
  File: 'file',
  OldFile: 'file',
  Directory: 'folder',
  SymbolicLink: 'link',
};

function checkedEntry(entry: ReadEntry): Omit<Entry, 'content'> {
  const path = posix.normalize(entry.path).replace(/(.)\/$/, '$1');
  const type = types[entry.type];
  if (type === undefined) {
    throw new CoppiceError(
      'BadRequest',
      `${path} is a ${entry.type}; only files, folders and symbolic links are taken`,
    );
  }
  if (/^(\/|\.\.(\/|$))/.test(path)) throw new CoppiceError('BadRequest', `${path} is outside the archive's folder`);
  return { path, type, mode: (entry.mode ?? 0o644) & 0o7777 };
}

export function readArchive(body: Readable): Promise<Bundle> {
  const bundle = new Bundle("A task's files");
  const done = deferred<Bundle>();

  function refuse(error: unknown): void {
    body.unpipe().resume();
    if (error instanceof CoppiceError) done.reject(error);
    else done.reject(new CoppiceError('BadRequest', `The body is not a whole tar archive: ${messageOf(error)}`));
  }

  /** What a stream's listener throws would end the process. */
  function refuseIfThrows(work: () => void): void {
    try {
      work();
    } catch (error) {
      refuse(error);
    }
  }

  function take(entry: ReadEntry): void {
    const header = checkedEntry(entry);
    bundle.reserve(entry.size);
    const pieces: Buffer[] = [Buffer.from(entry.linkpath ?? '')];
    entry.on('data', (data) => void pieces.push(data));
    entry.on('end', () => {
      if (header.path !== '.') refuseIfThrows(() => bundle.add({ ...header, content: Buffer.concat(pieces) }));
    });
  }

  const parser = new Parser({ strict: true, onReadEntry: (entry) => refuseIfThrows(() => take(entry)) });
  parser.on('error', refuse).on('end', () => done.resolve(bundle));
  let bytes = 0;
  body.on('data', (data: Buffer) => {
    bytes += data.length;
    // Headers and padding count for nothing in a bundle, so an endless stream of them is stopped here.
    if (bytes > 2 * rlLimits.bundleBytes) refuseIfThrows(() => bundle.reserve(bytes));
  });
  body.on('error', refuse).pipe(parser);
  return done.promise;
}
