/**
 * Starts programs from another thread, with `posix_spawn`. Node's own `spawn` forks on the event loop, which stops a
 * worker while its page tables are copied, and then again at its first write to each page.
 */
import { deferred, type Deferred } from '../domain/async.js';
import { addon } from '../native/addon.js';

export interface Surroundings {
  readonly variables: Readonly<Record<string, string>>;
  readonly folder: string;
  /** Descriptors for its input, output and errors. They, and `network`, must stay open until it has started. */
  readonly streams: readonly [number, number, number];
  /** A descriptor of a network namespace. */
  readonly network?: number;
}

export interface Spawned {
  readonly pid: number;
  /** Its wait status, which is 0 for success. This does not keep the event loop running. */
  readonly exit: Promise<number>;
}

const children = new Map<number, Deferred<number>>();

function reap(pid: number): void {
  const status = addon().reap(pid);
  if (status === undefined) return;
  children.get(pid)?.resolve(status);
  children.delete(pid);
}

function reapAll(): void {
  for (const pid of children.keys()) reap(pid);
}

/** The command starts with the program's path. It runs in a session of its own. */
export async function spawn(command: readonly string[], surroundings: Surroundings): Promise<Spawned> {
  const { variables, folder, streams, network = -1 } = surroundings;
  if (!process.listeners('SIGCHLD').includes(reapAll)) process.on('SIGCHLD', reapAll);
  const assignments = Object.entries(variables).map(([name, value]) => `${name}=${value}`);
  const pid = await addon().spawn(command, assignments, folder, ...streams, network);
  const exit = deferred<number>();
  children.set(pid, exit);
  // Its signal may have come first.
  reap(pid);
  return { pid, exit: exit.promise };
}
