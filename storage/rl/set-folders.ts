/** The folders in which uploaded sets of tasks lie while they are read. */
import { execFile } from 'node:child_process';
import { lstat, mkdtemp, readdir, realpath, rm } from 'node:fs/promises';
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
  for (const name of (await readdir(parent())).filter((each) => each.startsWith(prefix))) {
    const pid = parseInt(name.slice(prefix.length));
    const folder = join(parent(), name);
    const facts = await lstat(folder).catch(ignore);
    // Another user could swap a folder of theirs for a link.
    const isOwn = facts?.isDirectory() && facts.uid === process.getuid?.();
    if (isOwn && (pid === process.pid || hasEnded(pid))) await removeSetFolder(folder).catch(ignore);
  }
}
