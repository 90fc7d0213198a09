/** Limits on each VMM's processor time, memory and threads: in cgroup v2, or in v1 where that has the controllers. */
import { existsSync, mkdirSync, readdirSync, readFileSync, rmdirSync, statSync, writeFileSync } from 'node:fs';
import { mkdir, writeFile } from 'node:fs/promises';
import { join, relative } from 'node:path';
import { CoppiceError, errnoOf, messageOf } from '../../domain/errors.js';
import type { Platform, Size } from '../../domain/fleet/machine.js';
import { codeCacheMb } from './code-cache.js';

const controllers = ['cpu', 'memory', 'pids'] as const;
type Controller = (typeof controllers)[number];

const periodUs = 100_000;
/** For the VMM's own threads, beside the guest's processors. */
const spareCpus = 0.5;
const spareThreads = 128;
/** The VMM's own heap. Page tables grow with the guest. */
const spareMemoryMb = 384;
const staleAfterMs = 60_000;

interface Limits {
  readonly quotaUs: number;
  readonly memoryBytes: number;
  readonly threads: number;
}

export function limitsOf({ cpuCount, memoryMb }: Size, { cpu }: Platform): Limits {
  const codeMb = cpu === 'emulated' ? codeCacheMb(memoryMb) : 0;
  return {
    quotaUs: (cpuCount + spareCpus) * periodUs,
    memoryBytes: (memoryMb + codeMb + spareMemoryMb + Math.ceil(memoryMb / 64)) * 2 ** 20,
    threads: cpuCount + spareThreads,
  };
}

function settingsOf(controller: Controller, version: 1 | 2, limits: Limits): Record<string, number | string> {
  const { quotaUs, memoryBytes, threads } = limits;
  if (controller === 'pids') return { 'pids.max': threads };
  if (controller === 'memory') return { [version === 2 ? 'memory.max' : 'memory.limit_in_bytes']: memoryBytes };
  return version === 2 ? { 'cpu.max': `${quotaUs} ${periodUs}` } : { 'cpu.cfs_quota_us': quotaUs };
}

interface Parent {
  readonly controller: Controller;
  readonly version: 1 | 2;
  readonly path: string;
}

const wordsIn = (path: string): string[] => readFileSync(path, 'utf8').split(/\s+/).filter(Boolean);

function delegate(root: string, controller: Controller): string {
  // In a container the root is an ordinary group, which may have either processes or limited children.
  if (existsSync(join(root, 'cgroup.type'))) {
    mkdirSync(join(root, 'init'), { recursive: true });
    for (const pid of wordsIn(join(root, 'cgroup.procs'))) {
      try {
        writeFileSync(join(root, 'init/cgroup.procs'), pid);
      } catch (error) {
        if (errnoOf(error) !== 'ESRCH') throw error;
      }
    }
  }
  const path = join(root, 'coppice');
  mkdirSync(path, { recursive: true });
  for (const group of [root, path]) writeFileSync(join(group, 'cgroup.subtree_control'), `+${controller}`);
  return path;
}

function findParent(controller: Controller): Parent {
  const mounts = readFileSync('/proc/self/mountinfo', 'utf8').matchAll(
    /^\S+ \S+ \S+ (\S+) (\S+) .*- (cgroup2?) \S+ (\S+)$/gm,
  );
  for (const [, top = '', point = '', type, options = ''] of mounts) {
    if (type === 'cgroup2' && wordsIn(join(point, 'cgroup.controllers')).includes(controller)) {
      return { controller, version: 2, path: delegate(point, controller) };
    }
    if (type === 'cgroup' && options.split(',').includes(controller)) {
      // Below this process's own group, whose limits then hold for the VMs too.
      const own = new RegExp(`^\\d+:(?:\\w+,)*${controller}(?:,\\w+)*:(.*)$`, 'm').exec(
        readFileSync('/proc/self/cgroup', 'utf8'),
      );
      const path = join(point, relative(top, own?.[1] ?? top), 'coppice');
      mkdirSync(path, { recursive: true });
      return { controller, version: 1, path };
    }
  }
  throw new Error('no mounted hierarchy has that controller');
}

export class Cgroups {
  readonly #parents = controllers.map((controller) => {
    try {
      return findParent(controller);
    } catch (error) {
      throw new CoppiceError('Unsupported', `VMs cannot be given a ${controller} limit: ${messageOf(error)}`);
    }
  });

  /** Returns the files through which a process joins. Off the event loop, since all of this waits for one global lock. */
  async create(vmId: string, size: Size, platform: Platform): Promise<string[]> {
    const doors = new Set<string>();
    for (const { controller, version, path } of this.#parents) {
      await mkdir(join(path, vmId), { recursive: true });
      for (const [name, value] of Object.entries(settingsOf(controller, version, limitsOf(size, platform)))) {
        await this.#set(join(path, vmId, name), String(value));
      }
      // Moving one thread takes no global lock, and so does not wait for every processor.
      doors.add(join(path, vmId, version === 1 ? 'tasks' : 'cgroup.procs'));
    }
    return [...doors];
  }

  async #set(file: string, value: string): Promise<void> {
    await writeFile(file, value).catch((error: unknown) => {
      // In v1 a quota above an ancestor's is refused, and the ancestor's then holds.
      if (errnoOf(error) !== 'EINVAL' || !file.endsWith('cfs_quota_us')) throw error;
    });
  }

  /** Gives false, and leaves the group, while it has a thread. */
  remove(vmId: string): boolean {
    let isGone = true;
    for (const { path } of this.#parents) {
      try {
        rmdirSync(join(path, vmId));
      } catch (error) {
        if (errnoOf(error) === 'EBUSY') isGone = false;
      }
    }
    return isGone;
  }

  /** Removes the groups of holders, and of VMs that died with their host. A young one may be about to be joined. */
  sweep(): void {
    for (const { path } of this.#parents) {
      for (const entry of readdirSync(path, { withFileTypes: true })) {
        const madeAt = entry.isDirectory() && statSync(join(path, entry.name), { throwIfNoEntry: false })?.ctimeMs;
        if (madeAt && Date.now() - madeAt > staleAfterMs) this.remove(entry.name);
      }
    }
  }
}
