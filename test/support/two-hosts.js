import { ControlPlane } from './control-plane.js';
import { EmulatedHost, outsideAddress } from './emulated-host.js';
import { Fleet } from './fleet.js';
import { freePorts, Local } from './local.js';
import { coppiceCommand } from './processes.js';
import { until } from './wait.js';

/** Hosts in emulated KVM machines, and everything else outside them. */
class EmulatedCluster extends ControlPlane {
  machines = new Map();
  output = '';

  async addHost(hostId) {
    const port = await freePorts();
    const machine = await EmulatedHost.start(port);
    this.machines.set(hostId, machine);
    const { COPPICE_VMM, COPPICE_FIRECRACKER, COPPICE_CACHE_DIR } = process.env;
    const inside = Object.entries(this.settings).map(([name, value]) => [
      name,
      value.replace('127.0.0.1', outsideAddress),
    ]);
    const variables = { ...Object.fromEntries(inside), COPPICE_VMM, COPPICE_FIRECRACKER, COPPICE_CACHE_DIR };
    const flags = [
      '--host-id',
      hostId,
      '--listen',
      '0.0.0.0',
      '--host-port',
      port,
      '--host-url',
      `http://127.0.0.1:${port}`,
    ];
    const hear = ({ data }) => void (this.output += data);
    let hasExited = false;
    const exited = () => (hasExited = true);
    void machine.run([...coppiceCommand, 'host', ...flags], variables, hear).then(exited, exited);
    const showLogs =
      'mkdir -p ~/.local/share/coppice/logs; cd ~/.local/share/coppice/logs; touch "$1"; exec tail -f "$1"';
    void machine
      .run(
        [`host-${hostId}.log`],
        {},
        process.env.KEEP_TEST_DATA ? ({ data }) => void process.stderr.write(data) : hear,
        showLogs,
      )
      .catch(() => {});
    await until(`${hostId} is ready`, () => hasExited || this.output.includes(`Host ${hostId} is ready`), 300_000);
    if (hasExited) throw new Error(this.output);
  }

  /** As a `Fleet` does. */
  async addMachine() {
    const hostId = `local-${this.machines.size + 1}`;
    await this.addHost(hostId);
    return { hostId, powerOff: () => this.machines.get(hostId).stop() };
  }

  logs() {
    return this.output;
  }

  async destroy() {
    for (const machine of this.machines.values()) await machine.stop();
    await super.destroy();
  }
}

/** Hosts from `local-1` on, of whichever driver is under test. */
export async function startHosts(count, variables = {}) {
  if (process.env.TEST_HOSTS !== 'emulated') return Local.start({ COPPICE_HOSTS: String(count), ...variables });
  const cluster = await EmulatedCluster.start('127.0.0.1', variables);
  try {
    await Promise.all(Array.from({ length: count }, (_, at) => cluster.addHost(`local-${at + 1}`)));
    return cluster;
  } catch (error) {
    await cluster.destroy();
    throw error;
  }
}

export const startTwoHosts = (variables) => startHosts(2, variables);

/** No hosts yet. Those that are added share only Temporal and the store, and can be powered off. */
export const startLosableHosts = (variables) =>
  process.env.TEST_HOSTS === 'emulated' ? EmulatedCluster.start('127.0.0.1', variables) : Fleet.start(variables);
