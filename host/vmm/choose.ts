import { execFileSync } from 'node:child_process';
import { closeSync, existsSync, openSync, readFileSync } from 'node:fs';
import { release } from 'node:os';
import { basename, dirname, join } from 'node:path';
import type { Config } from '../../domain/process/config.js';
import { CoppiceError, errnoOf } from '../../domain/errors.js';
import type { DriverName, Platform } from '../../domain/fleet/machine.js';
import { findOnPath } from '../find-on-path.js';
import type { DiskRate, VmmDriver } from './driver.js';
import { FirecrackerDriver, pinnedFirecracker } from './firecracker.js';
import { QemuDriver, qemuProgram } from './qemu.js';

const vmmWaitMs = 30_000;

/** Why KVM cannot be used, if it cannot. */
export function kvmObstacle(): string | undefined {
  if (!existsSync('/dev/kvm')) return 'there is no /dev/kvm';
  if (existsSync('/sys/module/kvm_pvm')) return 'KVM here is the PVM module, on which a stock kernel does not boot';
  try {
    closeSync(openSync('/dev/kvm', 'r+'));
  } catch (error) {
    // Hosts run as root, so a user's lack of permission says nothing.
    if (errnoOf(error) !== 'EACCES' || process.getuid?.() === 0) {
      return `/dev/kvm does not open (${errnoOf(error) ?? ''})`;
    }
  }
  return undefined;
}

export const downloadedFirecracker = (config: Config): string =>
  join(config.cacheDir, `firecracker-${pinnedFirecracker}`, 'firecracker');

export function findFirecracker(config: Config): string | undefined {
  const downloaded = downloadedFirecracker(config);
  return config.firecracker ?? (existsSync(downloaded) ? downloaded : findOnPath('firecracker'));
}

function jailerOf(firecracker: string): string {
  const beside = join(dirname(firecracker), basename(firecracker).replace(/^(.*?firecracker|.*)/, 'jailer'));
  const jailer = existsSync(beside) ? beside : findOnPath('jailer');
  if (jailer === undefined) {
    throw new CoppiceError('BadRequest', `Firecracker's jailer is neither at ${beside} nor on PATH`);
  }
  return jailer;
}

/** What KVM lets a guest see of its host, from the text of /proc/cpuinfo and the kernel's release. */
export function hardwareOf(cpuInfo: string, kernelRelease: string): Omit<Platform, 'driver' | 'vmmVersion'> {
  const field = (key: string) => new RegExp(`^${key}\\s*: (.*)`, 'm').exec(cpuInfo)?.[1];
  return {
    cpu: ['vendor_id', 'cpu family', 'model'].map(field).join('/'),
    stepping: /^\d+$/.exec(field('stepping') ?? '')?.[0],
    hostKernel: /^\d+\.\d+/.exec(kernelRelease)?.[0],
  };
}

function versionOf(program: string, pattern: RegExp): string {
  const version = pattern.exec(execFileSync(program, ['--version'], { encoding: 'utf8' }))?.[1];
  if (version === undefined) throw new CoppiceError('BadRequest', `${program} does not say its version`);
  return version;
}

interface Vmm {
  readonly title: string;
  readonly canEmulate: boolean;
  /** The path of its program, if that is installed. */
  find(config: Config): string | undefined;
  create(
    program: string | undefined,
    platform: Omit<Platform, 'vmmVersion'>,
    waitMs: number,
    diskRate?: DiskRate,
  ): VmmDriver;
}

const vmms: Readonly<Record<DriverName, Vmm>> = {
  firecracker: {
    title: 'Firecracker',
    canEmulate: false,
    find: findFirecracker,
    create(program, platform, waitMs, diskRate) {
      if (program === undefined) {
        throw new CoppiceError('BadRequest', 'Firecracker is not on PATH; set COPPICE_FIRECRACKER');
      }
      const vmmVersion = versionOf(program, /v(\d+\.\d+\.\d+)/);
      return new FirecrackerDriver({ ...platform, vmmVersion }, program, jailerOf(program), waitMs, diskRate);
    },
  },
  qemu: {
    title: 'QEMU',
    canEmulate: true,
    find: () => findOnPath(qemuProgram),
    create(found, platform, waitMs, diskRate) {
      const program = found ?? qemuProgram;
      // Device state is stable within a series, so a security update strands no snapshot.
      const vmmVersion = versionOf(program, /version (\d+\.\d+)/);
      return new QemuDriver({ ...platform, vmmVersion }, program, waitMs, diskRate);
    },
  },
};

export interface Choice {
  readonly driver: DriverName;
  readonly usesKvm: boolean;
  readonly reason: string;
}

export function chooseDriver(setting: Config['vmm']): Choice {
  const obstacle = kvmObstacle();
  if (obstacle === undefined) {
    if (setting === 'auto') return { driver: 'firecracker', usesKvm: true, reason: 'KVM works' };
    return { driver: setting, usesKvm: true, reason: 'it was asked for' };
  }
  const driver = setting === 'auto' ? 'qemu' : setting;
  const { title, canEmulate } = vmms[driver];
  if (!canEmulate) throw new CoppiceError('BadRequest', `${title} needs KVM, but ${obstacle}`);
  return { driver, usesKvm: false, reason: obstacle };
}

/** The program of the VMM that this machine would use, if that is installed. */
export const findVmm = (config: Config): string | undefined => vmms[chooseDriver(config.vmm).driver].find(config);

function diskRateOf({ vmDiskMbPerSecond: mb, vmDiskOpsPerSecond: operations }: Config): DiskRate | undefined {
  return (mb ?? operations) === undefined
    ? undefined
    : { bytes: Math.round((mb ?? 0) * 2 ** 20), operations: operations ?? 0 };
}

export function createDriver(config: Config): VmmDriver {
  const { driver, usesKvm } = chooseDriver(config.vmm);
  const hardware = usesKvm ? hardwareOf(readFileSync('/proc/cpuinfo', 'utf8'), release()) : { cpu: 'emulated' };
  const waitMs = Math.round(vmmWaitMs * config.timeScale);
  const vmm = vmms[driver];
  return vmm.create(vmm.find(config), { driver, ...hardware }, waitMs, diskRateOf(config));
}
