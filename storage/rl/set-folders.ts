/** The folders in which uploaded sets of tasks lie while they are read. */
import { execFile } from 'node:child_process';
import { mkdtemp, readdir, realpath, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { ignore } from '../../domain/async.js';
import { errnoOf } from '../../domain/errors.js';

const prefix = 'coppice-task-set-';

/** /tmp is often in memory. */
const parent = (): string => process.env.TMPDIR || '/var/tmp';

export async function makeSetFolder(): Promise<string> {
  return realpath(await mkdtemp(join(parent(), `${prefix}${process.pid}-`)));
}

export async function removeSetFolder(folder: string): Promise<void> {
  // A set's folders may be read-only. This follows no link.
  await promisify(execFile)('chmod', ['-R', 'u+rwX', '--', folder]).catch(ignore);
  await rm(folder, { recursive: true, force: true, maxRetries: 3 });
}

function hasEnded(pid: number): boolean {
  try {
    return !process.kill(pid, 0);
  } catch (error) {
    return errnoOf(error) === 'ESRCH';
  }
}

/** Those of processes that were killed. For a process that has made none yet: in a container, it has their pid. */
export async function removeAbandonedSetFolders(): Promise<void> {
  for (const entry of await readdir(parent(), { withFileTypes: true })) {
    const pid = entry.isDirectory() && entry.name.startsWith(prefix) && parseInt(entry.name.slice(prefix.length));
    if (pid && (pid === process.pid || hasEnded(pid))) await removeSetFolder(join(parent(), entry.name)).catch(ignore);
  }
}
