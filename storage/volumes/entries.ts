/** What a volume's tree holds: an entry for each name in each folder, and an object's id for each block of each file. */
import { randomBytes } from 'node:crypto';
import { CoppiceError, type ErrorType } from '../../domain/errors.js';
import { volumeLimits } from '../../domain/volumes/volume.js';

export const blockBytes = 2 << 20;

export interface Attributes {
  readonly mode: number;
  readonly uid: number;
  readonly gid: number;
  /** In milliseconds, like the other times. */
  readonly atime: number;
  readonly mtime: number;
}

export interface Entry extends Attributes {
  /** Its children or its blocks are kept under this, so a rename moves none of them. */
  readonly id: string;
  readonly type: 'file' | 'directory' | 'symlink';
  readonly size: number;
  readonly ctime: number;
  readonly target?: string;
}

export type Making = Pick<Entry, 'type' | 'target'> & Partial<Pick<Entry, 'mode' | 'uid' | 'gid'>>;

/** As in E2B: any user of a guest can change what the content routes have made. */
const usualOwner = 9090;

export function newEntry({
  type,
  target,
  mode = type === 'file' ? 0o666 : 0o777,
  uid = usualOwner,
  gid = usualOwner,
}: Making): Entry {
  const now = Date.now();
  const size = Buffer.byteLength(target ?? '');
  return { id: randomBytes(8).toString('hex'), type, target, size, mode, uid, gid, atime: now, mtime: now, ctime: now };
}

export const rootKey = '/';
export const blockKeysStart = 'b/';
export const namesIn = (folder: Entry): string => `n/${folder.id}/`;
export const blocksOf = (file: Entry): string => `${blockKeysStart}${file.id}/`;
export const blockName = (index: number): string => String(index).padStart(6, '0');

const faults = {
  ENOENT: ['NotFound', 'was not found'],
  EEXIST: ['WrongState', 'already exists'],
  ESTALE: ['WrongState', 'has been replaced'],
  ENOTEMPTY: ['WrongState', 'is not empty'],
  ENOTDIR: ['BadRequest', 'is not a directory'],
  EISDIR: ['BadRequest', 'is a directory'],
  EINVAL: ['BadRequest', 'cannot be used for that'],
  ENAMETOOLONG: [
    'BadRequest',
    `may have at most ${volumeLimits.pathBytes} bytes, and each name ${volumeLimits.nameBytes}`,
  ],
  EFBIG: ['BadRequest', `may hold at most ${volumeLimits.fileBytes} bytes`],
  ENOSPC: [
    'NoDiskSpace',
    `does not fit: a volume holds at most ${volumeLimits.bytes} bytes in ${volumeLimits.entries} entries`,
  ],
} as const satisfies Record<string, readonly [ErrorType, string]>;

/** A route answers with its type, and a mount with its errno. */
export class PathError extends CoppiceError {
  constructor(
    readonly errno: keyof typeof faults,
    path: string,
  ) {
    super(faults[errno][0], `The path ${path} ${faults[errno][1]}`);
  }
}

/** Of a normalised path. */
export function namesOf(path: string): string[] {
  const names = path.split('/').filter(Boolean);
  if (names.some((name) => name === '.' || name === '..' || name.includes('\0'))) throw new PathError('EINVAL', path);
  if (
    Buffer.byteLength(path) > volumeLimits.pathBytes ||
    names.some((name) => Buffer.byteLength(name) > volumeLimits.nameBytes)
  ) {
    throw new PathError('ENAMETOOLONG', path);
  }
  return names;
}
