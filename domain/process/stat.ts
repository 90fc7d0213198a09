import { readFileSync } from 'node:fs';

/** The fields of a process's `stat` that follow its name: its state is the first. A thread is `<pid>/task/<id>`. */
export function statOf(pid: number | string): string[] {
  const stat = readFileSync(`/proc/${pid}/stat`, 'utf8');
  return stat.slice(stat.lastIndexOf(')') + 2).split(' ');
}
