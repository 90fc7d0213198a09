import { existsSync, readFileSync, statfsSync } from 'node:fs';
import { release } from 'node:os';
import { dirname, join } from 'node:path';
import type { Config } from '../domain/process/config.js';
import { messageOf } from '../domain/errors.js';
import { findOnPath } from '../host/find-on-path.js';
import { chooseDriver, findVmm, kvmObstacle } from '../host/vmm/choose.js';
import { guestFiles } from '../infra/setup/guest-files.js';
import { findTemporal } from '../infra/setup/programs.js';
import { requirementsFor } from '../infra/setup/setup.js';
import { isRoot } from '../infra/setup/steps.js';
import { unmet } from '../infra/setup/system-packages.js';
import { nativeBuildDirectory } from '../native/addon.js';
import { describeChoice } from './serve.js';

const minFreeGb = 5;

/** `todo` is what `coppice up` would do by itself. */
type Finding = readonly [verdict: 'ok' | 'note' | 'todo' | 'FAIL', detail: string];

const made = (path: string | undefined): Finding =>
  path !== undefined && existsSync(path) ? ['ok', path] : ['todo', 'missing; `coppice up` sets it up'];

function freeSpace(folder: string): Finding {
  if (!existsSync(folder)) return freeSpace(dirname(folder));
  const { bavail, bsize } = statfsSync(folder);
  const freeGb = (bavail * bsize) / 2 ** 30;
  return [
    freeGb < minFreeGb ? 'FAIL' : 'ok',
    `${freeGb.toFixed(1)} GiB free under ${folder}; ${minFreeGb} or more is needed`,
  ];
}

/** Since Linux 6.0 a process that changes its cgroup waits for every processor, unless a mount says otherwise. */
export function cgroupMoves(mountTable: string, kernelRelease: string, usesKvm: boolean): Finding {
  if (parseInt(kernelRelease) < 6) return ['ok', 'quick before Linux 6.0'];
  const mounts = [...mountTable.matchAll(/^\S+ (\S+) (cgroup2?) (\S+)/gm)].map(
    ([, point = '', type, options = '']) => ({
      point,
      type,
      options: options.split(','),
    }),
  );
  if (mounts.some(({ options }) => options.includes('favordynmods'))) return ['ok', 'favordynmods is on'];
  const slow = 'they can slow each start of a VM';
  if (mounts.some(({ type, options }) => type === 'cgroup' && options.includes('memory'))) {
    // The jail moves one thread, which is quick in v1. But KVM may move a thread of its own for each VM.
    return usesKvm ? ['note', `${slow}; boot with \`cgroup_favordynmods=true\``] : ['ok', 'quick in v1'];
  }
  const unified = mounts.find(({ type }) => type === 'cgroup2');
  return unified
    ? ['note', `${slow}; at each boot, run \`mount -o remount,favordynmods ${unified.point}\``]
    : ['note', 'no cgroups are mounted'];
}

/** Changes nothing. Returns whether Coppice can run here. */
export function doctor(config: Config): boolean {
  const checks: Record<string, () => Finding> = {
    Platform: () => [
      process.platform === 'linux' && process.arch === 'x64' ? 'ok' : 'FAIL',
      `${process.platform} ${process.arch}, Node ${process.version}`,
    ],
    Privileges() {
      if (isRoot()) return ['ok', 'root'];
      return findOnPath('sudo') ? ['ok', 'through sudo'] : ['FAIL', 'root or sudo is needed'];
    },
    Linux() {
      const [major = 0, minor = 0] = release().split('.').map(Number);
      return major > 5 || (major === 5 && minor >= 2) ? ['ok', release()] : ['FAIL', `${release()}; hosts need 5.2`];
    },
    FUSE: () =>
      existsSync('/dev/fuse') ? ['ok', '/dev/fuse'] : ['FAIL', 'there is no /dev/fuse; try `modprobe fuse`'],
    Network: () =>
      existsSync('/dev/net/tun') ? ['ok', '/dev/net/tun'] : ['FAIL', 'there is no /dev/net/tun; try `modprobe tun`'],
    Cgroups() {
      const enabled = readFileSync('/proc/cgroups', 'utf8').replace(/^.*\t0$/gm, '');
      const unified = '/sys/fs/cgroup/cgroup.controllers';
      const offered = (existsSync(unified) ? readFileSync(unified, 'utf8') : enabled).split(/\s+/);
      const missing = ['cpu', 'memory', 'pids'].filter((name) => !offered.includes(name));
      return missing.length === 0
        ? ['ok', existsSync(unified) ? 'v2' : 'v1']
        : ['FAIL', `no controller for ${missing.join(', ')}`];
    },
    'Cgroup moves': () =>
      cgroupMoves(readFileSync('/proc/self/mounts', 'utf8'), release(), kvmObstacle() === undefined),
    VMs() {
      const choice = chooseDriver(config.vmm);
      return [choice.usesKvm ? 'ok' : 'note', describeChoice(choice)];
    },
    VMM: () => made(findVmm(config)),
    Packages() {
      const missing = unmet(requirementsFor(config, { temporal: true, vms: true })).map(({ name }) => name);
      return missing.length === 0 ? ['ok', 'all installed'] : ['todo', `missing: ${missing.join(' ')}`];
    },
    Temporal: () => (config.temporalAddress ? ['ok', config.temporalAddress] : made(findTemporal(config))),
    'Native code': () => made(join(nativeBuildDirectory, 'coppice.node')),
    Kernel: () => made(guestFiles(config).kernel),
    'Base image': () => made(guestFiles(config).image),
    Disk: () => freeSpace(config.dataDir),
  };
  const verdicts = Object.entries(checks).map(([name, check]) => {
    let finding: Finding;
    try {
      finding = check();
    } catch (error) {
      finding = ['FAIL', messageOf(error)];
    }
    console.log(`${finding[0].padEnd(5)} ${name.padEnd(12)} ${finding[1]}`);
    return finding[0];
  });
  return !verdicts.includes('FAIL');
}
