import { execFileSync } from 'node:child_process';
import { accessSync, closeSync, constants, existsSync, openSync, readFileSync } from 'node:fs';
import { release } from 'node:os';
import { basename, delimiter, dirname, join } from 'node:path';
import type { Config } from '../../domain/process/config.js';
import { CoppiceError, errnoOf } from '../../domain/errors.js';
import type { Platform } from '../../domain/fleet/machine.js';
import type { VmmDriver } from './driver.js';
import { FirecrackerDriver, pinnedFirecracker } from './firecracker.js';
import { QemuDriver, qemuProgram } from './qemu.js';

const vmmWaitMs = 30_000;

export function findOnPath(program: string): string | undefined {
  const folders = [...(process.env.PATH ?? '').split(delimiter), '/usr/sbin', '/sbin'].filter(Boolean);
  return folders
    .map((folder) => join(folder, program))
    .find((path) => {
      try {
        accessSync(path, constants.X_OK);
        return true;
      } catch {
        return false;
      }
    });
}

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

export interface Choice {
  readonly driver: Platform['driver'];
  readonly usesKvm: boolean;
  readonly reason: string;
}

export function chooseDriver(setting: Config['vmm']): Choice {
  const obstacle = kvmObstacle();
  if (obstacle === undefined) {
    return setting === 'qemu'
      ? { driver: 'qemu', usesKvm: true, reason: 'it was asked for' }
      : { driver: 'firecracker', usesKvm: true, reason: setting === 'auto' ? 'KVM works' : 'it was asked for' };
  }
  if (setting === 'firecracker') throw new CoppiceError('BadRequest', `Firecracker needs KVM, but ${obstacle}`);
  return { driver: 'qemu', usesKvm: false, reason: obstacle };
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

export function createDriver(config: Config): VmmDriver {
  const { driver, usesKvm } = chooseDriver(config.vmm);
  const hardware = usesKvm ? hardwareOf(readFileSync('/proc/cpuinfo', 'utf8'), release()) : { cpu: 'emulated' };
  const waitMs = Math.round(vmmWaitMs * config.timeScale);
  if (driver === 'qemu') {
    // Device state is stable within a series, so a security update strands no snapshot.
    const program = findOnPath(qemuProgram) ?? qemuProgram;
    return new QemuDriver(
      { driver, ...hardware, vmmVersion: versionOf(program, /version (\d+\.\d+)/) },
      program,
      waitMs,
    );
  }
  const program = findFirecracker(config);
  if (program === undefined) {
    throw new CoppiceError('BadRequest', 'Firecracker is not on PATH; set COPPICE_FIRECRACKER');
  }
  return new FirecrackerDriver(
    { driver, ...hardware, vmmVersion: versionOf(program, /v(\d+\.\d+\.\d+)/) },
    program,
    jailerOf(program),
    waitMs,
  );
}
