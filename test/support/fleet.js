import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { ControlPlane } from './control-plane.js';
import { EmulatedMachine } from './emulated-machine.js';
import { HostProcesses } from './host-processes.js';
import { requireIsolation } from './isolate.js';
import { Child } from './processes.js';

const ip = (...args) => execFileSync('ip', args.map(String));
export const hubAddress = '10.77.0.1';
/** Set by `npm run test:firecracker` where there is no KVM. */
export const areHostsEmulated = process.env.TEST_HOSTS === 'emulated';

/** A test may start a fleet beside its file's own. They share the hub. */
let fleetsOnHub = 0;

/** A host in a network namespace of its own, behind a cable. */
class Machine extends HostProcesses {
  constructor(fleet, number, variables) {
    const address = `10.77.0.${10 + number}`;
    super(join(fleet.folder, `host-${number}`), `host-${number}`, ['--listen', address], variables);
    Object.assign(this, { address, cable: `cable${number}`, command: fleet.command });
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
    this.mountDisk();
  }

  setConnected(isConnected) {
    ip('link', 'set', this.cable, isConnected ? 'master' : 'nomaster', ...(isConnected ? ['hub'] : []));
  }

  async destroy() {
    await this.powerOff({ wipe: true });
    execFileSync('umount', ['--lazy', this.disk]);
    ip('link', 'delete', this.cable);
    await this.namespace.kill();
  }
}

/** A cluster whose hosts share nothing but Temporal and S3. */
export class Fleet extends ControlPlane {
  machines = [];

  static start(variables, fields) {
    requireIsolation();
    if (fleetsOnHub++ === 0) {
      ip('link', 'add', 'hub', 'address', '02:00:00:77:00:01', 'type', 'bridge');
      ip('address', 'add', `${hubAddress}/24`, 'dev', 'hub');
      ip('link', 'set', 'hub', 'up');
    }
    return super.start(hubAddress, variables, fields);
  }

  async addMachine(variables) {
    const Kind = areHostsEmulated ? EmulatedMachine : Machine;
    const machine = new Kind(this, this.machines.length + 1, { ...this.settings, ...variables });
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
    if (--fleetsOnHub === 0) ip('link', 'delete', 'hub');
  }
}
