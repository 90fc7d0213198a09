import { readFileSync } from 'node:fs';

export function megabytesIn(path: string, field: string): number {
  try {
    return Number(new RegExp(`^${field}:\\s+(\\d+) kB`, 'm').exec(readFileSync(path, 'utf8'))?.[1] ?? 0) / 1024;
  } catch {
    return 0; // The process has just exited.
  }
}

/** What a process shares with no other. For a VMM, that is its guest's dirty pages and its own heap. */
export const privateMbOf = (pid: number | undefined): number =>
  pid === undefined ? 0 : megabytesIn(`/proc/${pid}/status`, 'RssAnon');
