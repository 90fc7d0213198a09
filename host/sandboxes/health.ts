import { within } from '../../domain/async.js';
import type { Health } from '../../domain/http/envd.js';
import type { Guest } from '../guest/guest.js';

const minDiskBytes = 1 << 20;
const minMemoryShare = 0.02;
const maxProcessShare = 0.4;

async function ask({ files, ready }: Guest): Promise<Health> {
  await ready;
  const read = async (path: string): Promise<string> => (await files.readSmall(`/proc/${path}`, 64 << 10)).toString();
  const paths = ['meminfo', 'loadavg', 'sys/kernel/threads-max', 'mounts'];
  const [disk, [memory = '', load = '', maxThreads, mounts = '']] = await Promise.all([
    files.diskUsage(),
    Promise.all(paths.map(read)),
  ]);
  const kb = (field: string): number => Number(new RegExp(`^${field}: +(\\d+)`, 'm').exec(memory)?.[1]);
  // One user may have half of the kernel's threads.
  if (Number(/\/(\d+)/.exec(load)?.[1]) > maxProcessShare * Number(maxThreads)) return 'too many processes';
  if (kb('MemAvailable') < minMemoryShare * kb('MemTotal')) return 'out of memory';
  if (disk.freeBytes < minDiskBytes) return 'disk full';
  return /^\S+ \/ ext4 ro,/m.test(mounts) ? 'disk read-only' : 'ok';
}

/** By the guest's own account. One question is open at a time, however many wait for it. */
export class HealthCheck {
  #question: Promise<Health> | undefined;

  constructor(private readonly guest: Guest) {}

  read(waitMs: number): Promise<Health> {
    this.#question ??= ask(this.guest).finally(() => {
      this.#question = undefined;
    });
    return within(waitMs, "The guest's answer", this.#question).catch(() => 'unresponsive');
  }
}
