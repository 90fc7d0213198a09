/** Finds a VMM from its folder, so that a process which did not start it can still watch or end it. */
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { errnoOf } from '../domain/errors.js';
import { statOf } from '../domain/process/stat.js';
import { addon } from '../native/addon.js';

const maxExitWaitMs = 10_000;

/** Pids are reused, so the start time must also be the one that the jail wrote down. */
function findProcess(folder: string): { pid: number; isZombie: boolean } | undefined {
  try {
    const [pid, startedAt] = readFileSync(join(folder, 'pid'), 'utf8').split(' ').map(Number);
    if (pid === undefined || !(pid > 1)) return undefined;
    const fields = statOf(pid);
    return Number(fields[19]) === startedAt ? { pid, isZombie: fields[0] === 'Z' } : undefined;
  } catch {
    return undefined;
  }
}

export function pidOfVm(folder: string): number | undefined {
  const found = findProcess(folder);
  return found?.isZombie ? undefined : found?.pid;
}

/** A zombie is signalled too: its other threads may be running. */
export function signalVm(folder: string, signal: NodeJS.Signals): void {
  const pid = findProcess(folder)?.pid;
  if (pid === undefined) return;
  try {
    // Its first thread may be waiting for the store, and would not pass a stop on to the guest's processors.
    if (signal === 'SIGSTOP') addon().stopThreads(pid);
    else process.kill(pid, signal);
  } catch (error) {
    if (errnoOf(error) !== 'ESRCH') throw error;
  }
}

/** A killed process runs no more guest code, so giving up the wait is safe. */
export async function awaitVmExit(folder: string): Promise<void> {
  const deadline = performance.now() + maxExitWaitMs;
  while (pidOfVm(folder) !== undefined && performance.now() < deadline) await sleep(3);
}
