import { execFileSync } from 'node:child_process';
import { mkdirSync, readdirSync, rmSync, statfsSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { StorageClient } from '../../dist/storage/daemon/client.js';
import { hostPaths } from '../../dist/storage/host-paths.js';
import { isStopped } from './copies.js';
import {
  Child,
  coppiceCommand,
  killEverythingIn,
  signalIfAlive,
  standbysIn,
  supervisedPid,
  vmsOf,
} from './processes.js';
import { until } from './wait.js';

const diskSize = '6g';

/**
 * `coppice host`, on a disk that can fill, as seen and broken from its own machine. A test that is also to run on
 * Firecracker awaits every call, which then goes into an emulated machine (emulated-machine.js).
 */
export class HostProcesses {
  /** Of the release that it starts from. */
  command = coppiceCommand;
  /** Runs what follows it in the machine's network. */
  enter = [];

  constructor(dataDir, hostId, flags, variables) {
    Object.assign(this, { dataDir, hostId, flags, paths: hostPaths(dataDir, hostId) });
    this.variables = { COPPICE_CRASH_POINTS: join(dataDir, 'crash-points'), ...variables };
    this.disk = join(dataDir, 'hosts');
  }

  mountDisk() {
    for (const folder of [this.disk, this.variables.COPPICE_CRASH_POINTS]) mkdirSync(folder, { recursive: true });
    execFileSync('mount', ['-t', 'tmpfs', '-o', `size=${diskSize}`, 'disk', this.disk]);
  }

  async start() {
    const flags = ['--data-dir', this.dataDir, '--host-id', this.hostId, ...this.flags];
    this.supervisor = new Child([...this.enter, ...this.command, 'host', ...flags], this.variables);
    await this.supervisor.awaitOutput(/is ready/);
  }

  /** The daemon and the VMs run on. */
  async restartWith(variables) {
    await this.supervisor.kill();
    Object.assign(this.variables, variables);
    await this.start();
  }

  /** `role` is host or storage. */
  pidOf(role) {
    return supervisedPid(this.dataDir, `${role}-${this.hostId}`);
  }

  signal(pid, signal) {
    signalIfAlive(pid, signal);
  }

  crashAt(point) {
    writeFileSync(join(this.variables.COPPICE_CRASH_POINTS, point), '');
  }

  pendingCrashes() {
    return readdirSync(this.variables.COPPICE_CRASH_POINTS);
  }

  vms() {
    return vmsOf(this.dataDir, this.hostId);
  }

  /** Those of sandboxes, whose processes are not stopped. */
  liveVms() {
    return this.vms().filter(({ sandboxId, pid }) => sandboxId && pid && !isStopped(pid));
  }

  async holderIds() {
    const storage = await StorageClient.connect(this.paths.socket, 0);
    return (await storage.call('status').finally(() => storage.close())).holderIds;
  }

  /** What a host with no sandboxes should not have: anything but its cache and its standbys. */
  leftovers() {
    const { vms, pins, journal, scratch, layers } = this.paths;
    const isOfStandby = (name) => standbysIn(this.paths).some((vmId) => name.startsWith(vmId));
    const held = [vms, pins, journal, scratch]
      .flatMap((folder) => readdirSync(folder, { recursive: true }))
      .filter((name) => name !== 'builds' && !isOfStandby(name));
    const names = readdirSync(layers);
    return [...held, ...names.filter((name) => /^(disk|memory)-\w+$/.test(name) && !names.includes(`${name}.origin`))];
  }

  /** Refuses the machine's own connections to that port, from now on. */
  blockPort(port) {
    const rule = `tcp dport ${port} reject with tcp reset`;
    const table = `table inet block { chain out { type filter hook output priority 0; ${rule}; }; }`;
    execFileSync('env', [...this.enter, 'nft', table]);
  }

  async setDiskFull(isFull) {
    const resize = () => {
      const { blocks, bfree, bsize } = statfsSync(this.disk);
      const size = isFull ? (blocks - bfree) * bsize + 256 * 1024 : diskSize;
      return execFileSync('mount', ['-o', `remount,size=${size}`, this.disk], { stdio: 'pipe' });
    };
    // A tmpfs refuses a size below its use, and a write can pass that size between the measuring and the remount.
    await until('the disk takes its new size', resize);
  }

  async powerOff({ wipe }) {
    await this.supervisor?.kill();
    await killEverythingIn(this.dataDir);
    for (const name of wipe ? readdirSync(this.disk) : []) {
      rmSync(join(this.disk, name), { recursive: true, maxRetries: 5 });
    }
  }
}
