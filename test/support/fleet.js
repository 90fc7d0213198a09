import { execFileSync } from 'node:child_process';
import { mkdirSync, readdirSync, rmSync, statfsSync } from 'node:fs';
import { join } from 'node:path';
import { hostPaths } from '../../dist/storage/host-paths.js';
import { ControlPlane } from './control-plane.js';
import { requireIsolation } from './isolate.js';
import { Child, coppiceCommand, killEverythingIn, supervisedPid, vmsOf } from './processes.js';
import { until } from './wait.js';

const ip = (...args) => execFileSync('ip', args.map(String));
export const hubAddress = '10.77.0.1';
const diskSize = '6g';

/** `coppice host` on a machine of its own: a network namespace behind a cable, and a disk that can fill. */
class Machine {
  constructor(fleet, number, variables) {
    this.hostId = `host-${number}`;
    this.cable = `cable${number}`;
    this.address = `10.77.0.${10 + number}`;
    this.dataDir = join(fleet.folder, this.hostId);
    this.paths = hostPaths(this.dataDir, this.hostId);
    this.variables = { ...fleet.settings, ...variables };
  }

  async plugIn() {
    this.namespace = await new Child(['unshare', '--net', 'sh', '-c', 'echo made; exec sleep 86400']).awaitOutput(
      /made/,
    );
    this.enter = ['nsenter', `--net=/proc/${this.namespace.process.pid}/ns/net`];
    ip('link', 'add', this.cable, 'type', 'veth', 'peer', 'name', 'eth0', 'netns', this.namespace.process.pid);
    ip('link', 'set', this.cable, 'master', 'hub', 'up');
    const input = `link set lo up\naddress add ${this.address}/24 dev eth0\nlink set eth0 up\n`;
    execFileSync(this.enter[0], [this.enter[1], 'ip', '-batch', '-'], { input });
    mkdirSync(join(this.dataDir, 'hosts'), { recursive: true });
    execFileSync('mount', ['-t', 'tmpfs', '-o', `size=${diskSize}`, 'disk', join(this.dataDir, 'hosts')]);
  }

  start() {
    const flags = ['--data-dir', this.dataDir, '--host-id', this.hostId, '--listen', this.address];
    this.supervisor = new Child([...this.enter, ...coppiceCommand, 'host', ...flags], this.variables);
    return this.supervisor.awaitOutput(/is ready/);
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

  vms() {
    return vmsOf(this.dataDir, this.hostId);
  }

  setConnected(isConnected) {
    ip('link', 'set', this.cable, isConnected ? 'master' : 'nomaster', ...(isConnected ? ['hub'] : []));
  }

  setDiskFull(isFull) {
    const disk = join(this.dataDir, 'hosts');
    const resize = () => {
      const { blocks, bfree, bsize } = statfsSync(disk);
      const size = isFull ? (blocks - bfree) * bsize + 256 * 1024 : diskSize;
      return execFileSync('mount', ['-o', `remount,size=${size}`, disk], { stdio: 'pipe' });
    };
    // A tmpfs refuses a size below its use, and a write can pass that size between the measuring and the remount.
    return until('the disk takes its new size', resize);
  }

  async powerOff({ wipe }) {
    await this.supervisor?.kill();
    await killEverythingIn(this.dataDir);
    const disk = join(this.dataDir, 'hosts');
    for (const name of wipe ? readdirSync(disk) : []) rmSync(join(disk, name), { recursive: true, maxRetries: 5 });
  }

  async destroy() {
    await this.powerOff({ wipe: true });
    execFileSync('umount', ['--lazy', join(this.dataDir, 'hosts')]);
    ip('link', 'delete', this.cable);
    await this.namespace.kill();
  }
}

/** A cluster whose hosts share nothing but Temporal and S3. */
export class Fleet extends ControlPlane {
  machines = [];

  static start(variables) {
    requireIsolation();
    ip('link', 'add', 'hub', 'address', '02:00:00:77:00:01', 'type', 'bridge');
    ip('address', 'add', `${hubAddress}/24`, 'dev', 'hub');
    ip('link', 'set', 'hub', 'up');
    return super.start(hubAddress, variables);
  }

  async addMachine(variables) {
    const machine = new Machine(this, this.machines.length + 1, variables);
    this.machines.push(machine);
    await machine.plugIn();
    await machine.start();
    return machine;
  }

  machine(hostId) {
    return this.machines.find((machine) => machine.hostId === hostId);
  }

  async hostStates() {
    return Object.fromEntries(
      (await this.call('GET', '/coppice/v1/hosts')).map(({ hostId, state }) => [hostId, state]),
    );
  }

  async destroy() {
    for (const machine of this.machines) await machine.destroy();
    await super.destroy();
    ip('link', 'delete', 'hub');
  }
}
