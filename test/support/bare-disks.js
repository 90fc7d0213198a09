import { mkdirSync, writeFileSync } from 'node:fs';
import { open } from 'node:fs/promises';
import { join } from 'node:path';
import { deferred } from '../../dist/domain/async.js';
import { randomId } from '../../dist/domain/keys.js';
import { createLogger } from '../../dist/domain/process/log.js';
import { statOf } from '../../dist/domain/process/stat.js';
import { Fetcher } from '../../dist/storage/remote/fetcher.js';
import { Origins } from '../../dist/storage/remote/origins.js';
import { Publisher } from '../../dist/storage/remote/publisher.js';
import { BareHost } from './bare-host.js';

/** A host's storage with no VM: the test itself reads and writes the disk files that a VMM would. */
export class BareDisks {
  static async start(store, variables) {
    const disks = Object.assign(new BareDisks(), { store, host: await BareHost.start(variables) });
    await disks.#wire();
    return disks;
  }

  async #wire() {
    const { storage, paths } = this.host;
    const origins = new Origins(paths.layers);
    this.storage = storage;
    this.publisher = new Publisher(this.store, storage, origins, paths);
    this.fetcher = new Fetcher(this.store, storage, origins, createLogger('test', 'error'));
    await this.fetcher.start();
  }

  async restartDaemon() {
    await this.host.daemon.kill();
    await this.host.startDaemon();
    await this.#wire();
  }

  async fromImage(image) {
    const vmId = randomId();
    const file = join(this.host.paths.scratch, 'image');
    writeFileSync(file, image);
    return { vmId, diskMb: image.length / 2 ** 20, file: await this.storage.call('attachImage', vmId, file) };
  }

  open(snapshotId) {
    const vmId = randomId();
    return this.fetcher.withSnapshot(snapshotId, async () => {
      const { diskFile, machine } = await this.storage.call('attach', vmId, snapshotId);
      return { vmId, diskMb: machine.diskMb, file: diskFile };
    });
  }

  /** Makes the daemon take a plain process for the VM's VMM. Gives the VM's folder. */
  poseAsVmm(vmId, pid) {
    const folder = join(this.host.paths.vms, vmId);
    mkdirSync(folder);
    writeFileSync(join(folder, 'pid'), `${pid} ${statOf(pid)[19]}`);
    return folder;
  }

  /** The snapshot is pinned under its own id, unless a name is given. */
  async capture({ vmId, diskMb }, { snapshotId = randomId(), name = snapshotId } = {}) {
    const dumpFile = join(this.host.paths.scratch, vmId);
    writeFileSync(dumpFile, '');
    const machine = { cpuCount: 1, memoryMb: 128, diskMb, platform: this.host.vms.driver.platform };
    const pin = { snapshotId, takenAt: Date.now(), publish: true };
    await this.storage.call('capture', {
      ...pin,
      vmId,
      machine,
      deviceState: '',
      memory: { dumpFile },
      pins: { [name]: pin },
    });
    return pin.snapshotId;
  }
}

/** Never synchronous: this process also answers the misses that a write or read may wait for. */
export async function writeAt({ file }, position, data) {
  const handle = await open(file, 'r+');
  await handle.write(data, 0, data.length, position).finally(() => handle.close());
}

/** Uploads of whole packs wait until `gate` is resolved. `held` resolves when the first does. */
export function holdLargePuts(store) {
  const held = deferred();
  const gate = deferred();
  store.put = async (key, data) => {
    if (data.length > 8 * 2 ** 20) {
      held.resolve();
      await gate.promise;
    }
    await Object.getPrototypeOf(store).put.call(store, key, data);
  };
  return { held, gate };
}
