import { execFile } from 'node:child_process';
import { once } from 'node:events';
import { chmodSync, readFileSync, realpathSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { type IncomingMessage, request } from 'node:http';
import { basename, join } from 'node:path';
import type { Duplex } from 'node:stream';
import { text } from 'node:stream/consumers';
import { promisify } from 'node:util';
import { ignore } from '../../domain/async.js';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import type { Platform } from '../../domain/fleet/machine.js';
import type { Attachment } from '../../storage/daemon/protocol.js';
import { pagesPerMb } from '../../storage/page-map.js';
import { guestMac } from '../network/addresses.js';
import type { BootFiles, Confinement, DiskRate, Frozen, VmHandle, VmmDriver } from './driver.js';
import {
  bootSteps,
  connectInJail,
  dumpSteps,
  jailCommand,
  jailOf,
  mountInJail,
  readDeviceState,
  type Step,
  systemFiles,
  tapOf,
} from './jail.js';
import { commonKernelArguments } from './kernel-arguments.js';
import { findMemory, recordLayout, type Region } from './memory-layout.js';
import { awaitSocket, startVmm } from './process.js';

/** The release whose order of work `#saveDeviceState` rests on. Any other copies memory first. */
export const pinnedFirecracker = '1.16.1';
const stateOnlyRefusal = 'Cannot perform open on the memory backing file';
const agentPort = 1024;
const maxAnswerBytes = 64 << 10;
const lowMemoryPages = 3072 * pagesPerMb;

function regionsOf(pages: number): Region[] {
  const low = { page: 0, pages: Math.min(pages, lowMemoryPages) };
  return pages > low.pages ? [low, { page: low.pages, pages: pages - low.pages }] : [low];
}

/** Every path that Firecracker is given is relative to its jail, because snapshots store them. */
export class FirecrackerDriver implements VmmDriver {
  #stateOnly: 'unproved' | 'proved' | 'unusable';
  /** A release is static. A build that is not needs the machine's libraries. */
  readonly #libraries: Step[];

  constructor(
    readonly platform: Platform,
    private readonly program: string,
    private readonly jailer: string,
    private readonly waitMs: number,
    private readonly diskRate?: DiskRate,
  ) {
    this.#stateOnly = platform.vmmVersion === pinnedFirecracker ? 'unproved' : 'unusable';
    this.#libraries = readFileSync(program).subarray(0, 4096).includes('/ld-') ? systemFiles() : [];
  }

  async #call(vm: VmHandle, method: 'PUT' | 'PATCH', path: string, body: object, waitMs = this.waitMs): Promise<void> {
    const socket = await connectInJail(vm.folder, 'control');
    socket.on('data', () => socket.bytesRead > maxAnswerBytes && socket.destroy());
    const outgoing = request({ createConnection: () => socket, method, path, signal: AbortSignal.timeout(waitMs) });
    outgoing.on('error', ignore).end(JSON.stringify(body));
    const [response] = (await once(outgoing, 'response')) as [IncomingMessage];
    const answer = await text(response).finally(() => socket.destroy());
    if (response.statusCode !== 204) throw new CoppiceError('VmFailed', `Firecracker refused ${path}: ${answer}`);
  }

  async #start(vm: VmHandle, confinement: Confinement, files: readonly Step[]): Promise<void> {
    // The jailer puts its jail in a folder that is named after the program.
    symlinkSync('.', join(vm.folder, basename(realpathSync(this.program))));
    const jailer = [
      '--id',
      'jail',
      '--exec-file',
      this.program,
      '--chroot-base-dir',
      vm.folder,
      '--uid',
      '{uid}',
      '--gid',
      '{uid}',
    ];
    const command = jailCommand(vm.folder, confinement, [
      ...this.#libraries,
      ...dumpSteps(vm.dumpFile, 'dump'),
      ...files,
      ['run', this.jailer, ...jailer, '--', '--api-sock', 'control', '--level', 'Error'],
    ]);
    (await awaitSocket(await startVmm(vm.folder, command), vm.folder, 'control', this.waitMs)).destroy();
  }

  async boot(vm: VmHandle, confinement: Confinement, files: BootFiles, diskFile: string): Promise<void> {
    await this.#start(vm, confinement, [['share', diskFile, 'disk'], ...bootSteps(files)]);
    const bootArguments = [...commonKernelArguments, 'reboot=k', 'coppice_link=vsock'].join(' ');
    const settings = {
      '/machine-config': { vcpu_count: vm.size.cpuCount, mem_size_mib: vm.size.memoryMb },
      '/boot-source': { kernel_image_path: 'kernel', initrd_path: 'initramfs', boot_args: bootArguments },
      '/drives/disk': { drive_id: 'disk', path_on_host: 'disk', is_root_device: false, is_read_only: false },
      '/vsock': { guest_cid: 3, uds_path: 'link' },
      '/network-interfaces/net': { iface_id: 'net', host_dev_name: tapOf(vm.folder), guest_mac: guestMac },
      '/balloon': { amount_mib: 0, deflate_on_oom: true, free_page_reporting: true },
      '/actions': { action_type: 'InstanceStart' },
    };
    for (const [path, body] of Object.entries(settings)) await this.#call(vm, 'PUT', path, body);
    await this.#limitDisk(vm);
  }

  /** A snapshot keeps its limit, so a host that has none leaves the last one in force. */
  async #limitDisk(vm: VmHandle): Promise<void> {
    if (!this.diskRate) return;
    const bucket = (size: number) => ({ size, refill_time: 1000 });
    const rate_limiter = { bandwidth: bucket(this.diskRate.bytes), ops: bucket(this.diskRate.operations) };
    await this.#call(vm, 'PATCH', '/drives/disk', { drive_id: 'disk', rate_limiter });
  }

  prepare(vm: VmHandle, confinement: Confinement): Promise<void> {
    return this.#start(vm, confinement, []);
  }

  async restore(vm: VmHandle, attachment: Attachment): Promise<void> {
    const saved = join(jailOf(vm.folder), 'saved');
    writeFileSync(saved, attachment.deviceState, { encoding: 'base64', flag: 'wx' });
    chmodSync(saved, 0o444);
    await mountInJail(vm.folder, attachment);
    await this.#call(vm, 'PUT', '/snapshot/load', {
      snapshot_path: 'saved',
      mem_backend: { backend_type: 'File', backend_path: 'memory' },
      network_overrides: [{ iface_id: 'net', host_dev_name: tapOf(vm.folder) }],
    });
    await this.#limitDisk(vm);
    recordLayout(vm.folder, regionsOf(vm.size.memoryMb * pagesPerMb));
  }

  resume(vm: VmHandle): Promise<void> {
    return this.#call(vm, 'PATCH', '/vm', { state: 'Resumed' });
  }

  async connectToAgent(vm: VmHandle, detached: AbortSignal): Promise<Duplex> {
    const socket = await connectInJail(vm.folder, 'link', detached);
    try {
      socket.write(`CONNECT ${agentPort}\n`);
      // The agent says nothing until it is greeted, so this line comes alone.
      const answer = await new Promise((resolve) => {
        socket
          .setTimeout(this.waitMs / 10)
          .once('timeout', resolve)
          .once('close', resolve)
          .once('data', resolve);
      });
      if (!String(answer).startsWith('OK ')) throw new Error("The guest's agent is not listening");
      return socket.setTimeout(0).pause();
    } catch (error) {
      socket.destroy();
      throw error;
    }
  }

  #createSnapshot(vm: VmHandle, memoryPath: string, waitMs?: number): Promise<void> {
    const body = { snapshot_type: 'Full', snapshot_path: 'state', mem_file_path: memoryPath };
    return this.#call(vm, 'PUT', '/snapshot/create', body, waitMs);
  }

  /** There is no call for this. But the state is written first, so a folder as the memory file stops it there. */
  async #saveDeviceState(vm: VmHandle): Promise<void> {
    rmSync(join(jailOf(vm.folder), 'state'), { force: true });
    await this.#createSnapshot(vm, '.').catch((error: unknown) => {
      if (!messageOf(error).includes(stateOnlyRefusal)) throw error;
    });
    if (this.#stateOnly !== 'unproved') return;
    writeFileSync(join(vm.folder, 'proof'), readDeviceState(vm.folder));
    const check = promisify(execFile)(this.program, ['--describe-snapshot', join(vm.folder, 'proof')]);
    this.#stateOnly = await check.then(
      () => 'proved' as const,
      () => 'unusable' as const,
    );
  }

  async freeze(vm: VmHandle): Promise<Frozen> {
    await this.#call(vm, 'PATCH', '/vm', { state: 'Paused' });
    const canSkipMemory = (): boolean => this.#stateOnly !== 'unusable';
    let memory: Frozen['memory'] | undefined;
    if (canSkipMemory()) {
      await this.#saveDeviceState(vm);
      if (canSkipMemory()) memory = await findMemory(vm.folder);
    }
    if (!memory) await this.#createSnapshot(vm, 'dump', this.waitMs + 50 * vm.size.memoryMb);
    return {
      deviceState: readDeviceState(vm.folder).toString('base64'),
      memory: memory ?? { dumpFile: vm.dumpFile },
    };
  }

  async thaw(vm: VmHandle): Promise<void> {
    // Vsock can hang after a pause that no snapshot followed. This fails harmlessly on a running VM.
    await this.#createSnapshot(vm, '.').catch(ignore);
    await this.#call(vm, 'PATCH', '/vm', { state: 'Resumed' });
  }
}
