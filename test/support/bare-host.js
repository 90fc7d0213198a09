import { mkdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { readConfig } from '../../dist/domain/process/config.js';
import { randomId } from '../../dist/domain/keys.js';
import { createLogger } from '../../dist/domain/process/log.js';
import { bootImage } from '../../dist/host/templates/base-template.js';
import { Guest } from '../../dist/host/guest/guest.js';
import { MachineFirewall } from '../../dist/host/network/machine.js';
import { Networks } from '../../dist/host/network/networks.js';
import { Site } from '../../dist/host/network/site.js';
import { createDriver } from '../../dist/host/vmm/choose.js';
import { Vms } from '../../dist/host/vmm/vms.js';
import { guestFiles } from '../../dist/infra/setup/guest-files.js';
import { StorageClient } from '../../dist/storage/daemon/client.js';
import { monotonicMs } from '../../dist/storage/daemon/protocol.js';
import { clearRemains } from '../../dist/storage/daemon/server.js';
import { hostPaths } from '../../dist/storage/host-paths.js';
import { Child, cleanEnvironment, repository, scratchFolder } from './processes.js';
import { timeScale } from './wait.js';

/** A real storage daemon and a real VMM driver, with no Temporal and no API. */
export class BareHost {
  #guests = [];
  #slots = new Map();

  static async start(variables = {}) {
    const host = new BareHost();
    host.dataDir = scratchFolder();
    host.variables = {
      COPPICE_DATA_DIR: host.dataDir,
      COPPICE_HOST_ID: 'bare',
      COPPICE_NETWORK_SLOTS: '0',
      ...variables,
    };
    host.config = readConfig(cleanEnvironment(host.variables));
    host.paths = hostPaths(host.dataDir, 'bare');
    mkdirSync(host.paths.scratch, { recursive: true });
    host.networks = new Networks(host.config, new MachineFirewall(host.paths.home), createLogger('test', 'warn'));
    await host.startDaemon();
    return host;
  }

  async startDaemon() {
    this.daemon = new Child([process.execPath, join(repository, 'dist/workers/main.js'), 'storage'], this.variables);
    await this.daemon.awaitOutput(/serving/);
    this.storage = await StorageClient.connect(this.paths.socket, 0);
    await this.storage.call('renewLease', monotonicMs() + 24 * 3600_000);
    this.vms = new Vms(createDriver(this.config), this.storage, this.paths, () => {}, guestFiles(this.config));
  }

  async boot(size) {
    const parts = {
      hostId: 'bare',
      vms: this.vms,
      networks: this.networks,
      storage: this.storage,
      paths: this.paths,
      site: new Site(this.config),
      log: createLogger('test', 'warn'),
      guestWaitMs: 30_000 * timeScale,
    };
    const booted = await bootImage(parts, guestFiles(this.config), { snapshotId: randomId(), size });
    return { snapshotId: booted.snapshot.snapshotId, machine: booted.machine };
  }

  /** With `guest`, an existing session goes on in the new VMM, as the source of a fork does. */
  async restore({ snapshotId, machine }, guest = new Guest(randomId())) {
    if (!this.#slots.has(guest)) this.#slots.set(guest, await this.networks.take());
    const { vmId } = await this.vms.restore({ machine, sandboxId: randomId() }, snapshotId, this.#slots.get(guest));
    const vm = { vmId, machine, guest, handle: this.vms.handle(vmId, machine) };
    this.#guests.push(guest);
    this.connect(vm);
    await guest.ready;
    return vm;
  }

  connect({ vmId, machine, guest }) {
    guest.attach(this.vms.linkTarget(vmId, machine, () => guest.close(new Error('The VMM exited'))));
  }

  async capture(vm, whileFrozen = () => {}) {
    const { frozen, request, snapshot } = await this.#freeze(vm, whileFrozen);
    await this.storage.call('capture', { ...request, memory: frozen.memory });
    return snapshot;
  }

  /** A capture after which the VM runs on in place. */
  async checkpoint(vm, whileFrozen = () => {}) {
    const { frozen, request, snapshot } = await this.#freeze(vm, whileFrozen);
    const copy = { vmId: vm.vmId, memory: frozen.memory, upToMb: 1024, runsOn: true };
    if (!(await this.storage.call('copyChanges', copy))) throw new Error('The VM was not copied');
    await this.vms.driver.resume(vm.handle);
    this.connect(vm);
    await this.storage.call('captureCopy', request);
    return snapshot;
  }

  async #freeze({ vmId, machine, guest, handle }, whileFrozen) {
    guest.detach();
    const frozen = await this.vms.driver.freeze(handle);
    await whileFrozen(frozen);
    const pin = { snapshotId: randomId(), takenAt: Date.now(), publish: false };
    const pins = { [`test-${pin.snapshotId}`]: pin };
    const request = { ...pin, deviceState: frozen.deviceState, vmId, machine: this.vms.takenHere(machine), pins };
    return { frozen, request, snapshot: { snapshotId: pin.snapshotId, machine } };
  }

  async remove(...vms) {
    for (const { vmId, guest } of vms) {
      guest.close(new Error('Removed'));
      this.#slots.get(guest)?.close();
      await this.vms.remove(vmId);
    }
  }

  async destroy() {
    for (const guest of this.#guests) guest.close(new Error('The test is over'));
    await this.daemon.kill();
    clearRemains(this.paths);
    for (const folder of [this.paths.run, this.dataDir]) {
      rmSync(folder, { recursive: true, force: true, maxRetries: 5 });
    }
  }
}

export async function start({ guest }, script, onOutput) {
  const launch = {
    cmd: '/bin/sh',
    args: ['-c', script],
    envs: {},
    user: 'root',
    directory: '',
    stdin: true,
    timeoutMs: 0,
  };
  return (await guest.commands.start({ ...launch, environment: { PATH: '/usr/bin:/usr/sbin' } }, onOutput)).command;
}

export async function run(vm, script) {
  let output = '';
  const { code } = await (await start(vm, script, ({ data }) => void (output += data))).exit;
  if (code !== 0) throw new Error(`${script} exited with ${code}: ${output}`);
  return output.trim();
}
