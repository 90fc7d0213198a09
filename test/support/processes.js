import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, mkdtempSync, readdirSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { statOf } from '../../dist/domain/process/stat.js';
import { standbyMark } from '../../dist/host/vmm/vms.js';
import { clearRemains } from '../../dist/storage/daemon/server.js';
import { hostPaths } from '../../dist/storage/host-paths.js';
import { pidOfVm } from '../../dist/storage/vm-process.js';
import { until } from './wait.js';

export const repository = fileURLToPath(new URL('../..', import.meta.url));
export const coppiceCommand = [process.execPath, join(repository, 'dist/cli/main.js')];

export const scratchFolder = () => mkdtempSync(join(tmpdir(), 'coppice-test-'));

/** Only what describes the machine is inherited, so that a developer's own settings cannot steer a test. Tests
 * count VMs, so there are no spares unless one asks for them. */
export function cleanEnvironment(variables = {}) {
  const machine = /^COPPICE_(CACHE_DIR|VMM|FIRECRACKER|KERNEL|TEMPORAL_CLI|TIME_SCALE)$/;
  const kept = Object.entries(process.env).filter(
    ([name]) => machine.test(name) || !/^(COPPICE_|E2B_|AWS_|NODE_TEST)/.test(name),
  );
  return { ...Object.fromEntries(kept), E2B_DOMAIN: 'sandbox.invalid', COPPICE_SPARE_VMS: '0', ...variables };
}

export class Child {
  stdout = '';
  stderr = '';

  constructor([program, ...args], variables, options = {}) {
    this.process = spawn(program, args, {
      env: cleanEnvironment(variables),
      stdio: ['ignore', 'pipe', 'pipe'],
      ...options,
    });
    for (const name of ['stdout', 'stderr']) {
      this.process[name]?.on('data', (data) => (this[name] = (this[name] + data).slice(-1_000_000)));
    }
    this.closed = once(this.process, 'close').then(([status]) => ({
      status,
      stdout: this.stdout,
      stderr: this.stderr,
    }));
  }

  get hasExited() {
    return this.process.exitCode !== null || this.process.signalCode !== null;
  }

  async awaitOutput(pattern, waitMs = 180_000) {
    const isThere = () => pattern.test(this.stdout + this.stderr);
    await until(`it prints ${pattern}`, () => isThere() || this.hasExited, waitMs).catch(() => {});
    if (!isThere()) throw new Error(`Expected ${pattern} in:\n${this.stdout}${this.stderr}`);
    return this;
  }

  async kill(signal = 'SIGKILL') {
    this.process.kill(signal);
    return this.closed;
  }
}

export const runToEnd = (command, variables, options) => new Child(command, variables, options).closed;

/** Of a service that a supervisor runs. The start time shows that the pid has not been reused. */
export function supervisedPid(dataDir, name) {
  try {
    const [pid, startedAt] = readFileSync(join(dataDir, 'pids', name), 'utf8').split(' ');
    const fields = statOf(pid);
    return fields[19] === startedAt && fields[0] !== 'Z' ? Number(pid) : undefined;
  } catch {
    return undefined;
  }
}

export function signalIfAlive(pid, signal = 'SIGKILL') {
  try {
    if (pid) process.kill(pid, signal);
  } catch (error) {
    if (error.code !== 'ESRCH') throw error;
  }
}

const namesIn = (folder) => (existsSync(folder) ? readdirSync(folder) : []);

/** The ids of the VMMs that wait for a snapshot. They belong to no sandbox, and an idle host keeps some. */
export const standbysIn = ({ vms }) => namesIn(vms).filter((vmId) => existsSync(join(vms, vmId, standbyMark)));

/** Every VMM folder of a host but those of standbys, seen from outside the product. */
export function vmsOf(dataDir, hostId) {
  const { vms } = hostPaths(dataDir, hostId);
  // In this order, since a standby that is being removed loses its mark with its folder.
  const isOfVm = (vmId) => !existsSync(join(vms, vmId, standbyMark)) && existsSync(join(vms, vmId));
  return namesIn(vms)
    .filter(isOfVm)
    .map((vmId) => {
      const vm = { vmId, hostId, pid: pidOfVm(join(vms, vmId)) };
      try {
        const { tenant, snapshotId } = JSON.parse(readFileSync(join(vms, vmId, 'vm.json'), 'utf8'));
        return { ...vm, snapshotId, sandboxId: tenant.sandboxId, epoch: tenant.placement.epoch };
      } catch {
        return vm;
      }
    });
}

/** As if the machine had lost power: every process of the data folder dies. Call after killing its supervisor. */
export async function killEverythingIn(dataDir) {
  const names = namesIn(join(dataDir, 'pids'));
  for (const name of names) signalIfAlive(supervisedPid(dataDir, name));
  await until('the processes have gone', () => !names.some((name) => supervisedPid(dataDir, name)));
  for (const hostId of namesIn(join(dataDir, 'hosts'))) {
    const paths = hostPaths(dataDir, hostId);
    clearRemains(paths);
    rmSync(paths.run, { recursive: true, force: true, maxRetries: 5 });
  }
}
