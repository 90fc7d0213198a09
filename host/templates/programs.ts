import { execFile } from 'node:child_process';
import { type StatsFs, statfsSync } from 'node:fs';
import { statfs } from 'node:fs/promises';
import { ignore } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { hideSecrets } from '../../domain/process/secrets.js';
import { printable } from './log.js';

const reservedDiskBytes = 1 << 30;
const checkDiskEveryMs = 250;
const maxOutputBytes = 8 << 20;
/** Not the worker's own settings, which hold its secrets. */
const inherited = /^(PATH|HOME|XDG_RUNTIME_DIR|REGISTRY_AUTH_FILE|SSL_CERT_(FILE|DIR)|(HTTPS?|NO)_PROXY)$/i;

export interface Workplace {
  readonly folder: string;
  readonly signal: AbortSignal;
}

export const noRoomForImage = (): CoppiceError =>
  new CoppiceError('NoDiskSpace', "The image would leave less than 1 GiB free on the host's disk");

const spareBytesOf = ({ bavail, bsize }: StatsFs): number => bavail * bsize - reservedDiskBytes;

/** For a write that cannot be stopped once it has begun. */
export const spareDiskBytes = ({ folder }: Workplace): number => spareBytesOf(statfsSync(folder));

/** Stops the work before it fills the disk that running sandboxes need too. A small archive can unpack to any size. */
export async function guardingDisk<Value>(
  { folder, signal }: Workplace,
  work: (place: Workplace) => Promise<Value>,
): Promise<Value> {
  const full = new AbortController();
  const timer = setInterval(() => {
    statfs(folder).then((disk) => {
      if (spareBytesOf(disk) < 0) full.abort(noRoomForImage());
    }, ignore);
  }, checkDiskEveryMs);
  try {
    return await work({ folder, signal: AbortSignal.any([signal, full.signal]) });
  } catch (error) {
    throw full.signal.aborted ? full.signal.reason : error;
  } finally {
    clearInterval(timer);
  }
}

/** Runs a program on the host, with no shell, and returns its output. It dies with this worker. */
export function runProgram(
  { folder, signal }: Workplace,
  failure: string,
  command: readonly string[],
): Promise<Buffer> {
  const env = Object.fromEntries(Object.entries(process.env).filter(([name]) => inherited.test(name)));
  const options = {
    cwd: folder,
    env: { ...env, PATH: `${process.env.PATH ?? ''}:/usr/sbin:/sbin`, TMPDIR: folder },
    encoding: 'buffer',
    maxBuffer: maxOutputBytes,
    killSignal: 'SIGKILL',
    signal,
  } as const;
  return new Promise((resolve, reject) => {
    execFile('setpriv', ['--pdeathsig', 'KILL', ...command], options, (error, stdout, stderr) => {
      if (!error) return resolve(stdout);
      if (signal.aborted) return reject(signal.reason as Error);
      const lastLine = stderr.toString().trim().split('\n').at(-1) ?? '';
      const cause = /msg="(.*)"/.exec(lastLine)?.[1]?.replaceAll('\\"', '"') ?? lastLine.replace(/^⨯ /, '');
      reject(new CoppiceError('BadRequest', `${failure}: ${printable(hideSecrets(cause || error.message))}`));
    });
  });
}
