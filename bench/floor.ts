/** The baselines: the same VMM and snapshot from plain files, with no API, no Temporal and no FUSE. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { closeSync, mkdirSync, mkdtempSync, openSync, readSync, rmSync, writeSync } from 'node:fs';
import { join } from 'node:path';
import { deferred } from '../dist/domain/async.js';
import { readConfig } from '../dist/domain/process/config.js';
import { randomId } from '../dist/domain/keys.js';
import { createLogger } from '../dist/domain/process/log.js';
import { Guest } from '../dist/host/guest/guest.js';
import { MachineFirewall } from '../dist/host/network/machine.js';
import { Networks } from '../dist/host/network/networks.js';
import { Cgroups } from '../dist/host/vmm/cgroups.js';
import { createDriver } from '../dist/host/vmm/choose.js';
import { addon } from '../dist/native/addon.js';
import { Catalog } from '../dist/storage/catalog/catalog.js';
import { StorageClient } from '../dist/storage/daemon/client.js';
import type { Attachment } from '../dist/storage/daemon/protocol.js';
import { pageBytes, runsOf } from '../dist/storage/page-map.js';
import { FolderStore } from '../dist/storage/stores/folder-store.js';
import { awaitVmExit, pidOfVm, signalVm } from '../dist/storage/vm-process.js';
import type { LocalCluster } from './harness.js';

const config = readConfig({ ...process.env, COPPICE_NETWORK_OUTBOUND: 'false', COPPICE_NETWORK_SLOTS: '0' });
const copyStepBytes = 8 << 20;

function copy(from: string, to: string): string {
  execFileSync('cp', ['--sparse=always', '--no-preserve=mode', from, to]);
  execFileSync('chmod', ['666', to]);
  return to;
}

/** Its network and its cgroup are made before any clock starts. */
export class BareVm {
  readonly #id = randomId();
  readonly guest = new Guest(this.#id);
  readonly #driver = createDriver(config);
  readonly #cgroups = new Cgroups();
  readonly #handle;
  #doors: string[] = [];
  #vmmStart: Promise<void> | undefined;

  constructor(
    private readonly files: Attachment,
    private readonly slot: Awaited<ReturnType<Networks['take']>>,
  ) {
    const folder = join('/run/coppice', `bench-${this.#id}`);
    mkdirSync(folder, { recursive: true });
    this.#handle = { folder, size: files.machine, dumpFile: join(folder, 'dump') };
  }

  async confine(): Promise<this> {
    this.#doors = await this.#cgroups.create(this.#id, this.files.machine, this.#driver.platform);
    return this;
  }

  get pid(): number {
    return pidOfVm(this.#handle.folder) ?? 0;
  }

  /** Starts the VMM ahead, as a standby's is. */
  async startVmm(): Promise<void> {
    this.#vmmStart ??= this.#driver.prepare(this.#handle, { cgroups: this.#doors, network: this.slot.path });
    await this.#vmmStart;
  }

  async start(change: Partial<Attachment> = {}): Promise<this> {
    await this.startVmm();
    await this.#driver.restore(this.#handle, { ...this.files, ...change });
    await this.#driver.resume(this.#handle);
    this.guest.attach({
      connect: (signal) => this.#driver.connectToAgent(this.#handle, signal),
      shouldRetry: () => this.pid > 0,
    });
    await this.guest.ready;
    return this;
  }

  /** As the SDK runs one. Resolves at its end, or with `until` once it has printed that. */
  async run(line: string, until?: string): Promise<string> {
    let output = '';
    const seen = deferred();
    const launch = {
      cmd: '/bin/bash',
      args: ['-l', '-c', line],
      envs: {},
      environment: { PATH: '/usr/local/bin:/usr/bin:/bin' },
    };
    const { command } = await this.guest.commands.start(
      { ...launch, user: 'user', directory: '', stdin: until !== undefined, timeoutMs: 0 },
      ({ data }) => {
        output += data.toString();
        if (until !== undefined && output.includes(until)) seen.resolve();
      },
    );
    await Promise.race([seen.promise, command.exit.then(({ code }) => assert.equal(code, 0, output))]);
    return output.trim();
  }

  /** Stops the guest, and writes its dirty pages over a copy of its memory file. Nothing is synced. */
  async copyDirtyPagesTo(memoryFile: string): Promise<Partial<Attachment>> {
    this.guest.detach();
    const { deviceState, memory } = await this.#driver.freeze(this.#handle);
    assert.ok('spans' in memory);
    const from = openSync(`/proc/${memory.pid}/mem`, 'r');
    const to = openSync(memoryFile, 'r+');
    const buffer = Buffer.allocUnsafe(copyStepBytes);
    for (const span of memory.spans) {
      for (const [first, pages] of runsOf(
        await addon().findAnonymousPages(memory.pid, span.address, span.pages, true),
      )) {
        const end = (first + pages) * pageBytes;
        for (let at = first * pageBytes; at < end; at += copyStepBytes) {
          const bytes = readSync(from, buffer, 0, Math.min(copyStepBytes, end - at), span.address + at);
          writeSync(to, buffer, 0, bytes, span.page * pageBytes + at);
        }
      }
    }
    [from, to].forEach(closeSync);
    return { memoryFile, deviceState };
  }

  async destroy(): Promise<void> {
    this.guest.close(new Error('The benchmark is done with it'));
    signalVm(this.#handle.folder, 'SIGKILL');
    await awaitVmExit(this.#handle.folder);
    this.slot.close();
    this.#cgroups.remove(this.#id);
    rmSync(this.#handle.folder, { recursive: true, maxRetries: 3 });
  }
}

export class Floor {
  readonly #networks = new Networks(config, new MachineFirewall('bench'), createLogger('bench', 'error'));

  private constructor(
    private readonly folder: string,
    private readonly files: Attachment,
  ) {}

  /** Copies the template's snapshot out of the cluster. VMs share the copy of its disk, unless one is given its own. */
  static async of(cluster: LocalCluster, template: string): Promise<Floor> {
    const { build } = await new Catalog(new FolderStore(join(cluster.dataDir, 'store'))).templates.resolve(
      template,
      undefined,
    );
    const storage = await StorageClient.connect(cluster.paths.socket, 0);
    const vmId = randomId();
    const folder = mkdtempSync(join(cluster.dataDir, 'floor-'));
    const attached = await storage.call('attach', vmId, build.snapshot.snapshotId);
    const memoryFile = copy(attached.memoryFile, join(folder, 'memory'));
    const diskFile = copy(attached.diskFile, join(folder, 'disk'));
    await storage.call('detach', vmId);
    storage.close();
    execFileSync('sync');
    return new Floor(folder, { ...attached, memoryFile, diskFile });
  }

  async prepare(): Promise<BareVm> {
    return new BareVm(this.files, await this.#networks.take()).confine();
  }

  copyOf(file: 'memoryFile' | 'diskFile'): string {
    return copy(this.files[file], join(this.folder, randomId()));
  }
}
