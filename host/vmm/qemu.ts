import { realpathSync } from 'node:fs';
import type { Socket } from 'node:net';
import { dirname, join } from 'node:path';
import type { Duplex } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { CoppiceError } from '../../domain/errors.js';
import type { Platform } from '../../domain/fleet/machine.js';
import { addon, nativeBuildDirectory } from '../../native/addon.js';
import type { Attachment } from '../../storage/daemon/protocol.js';
import { pagesPerMb } from '../../storage/page-map.js';
import { guestMac } from '../network/addresses.js';
import { codeCacheMb } from './code-cache.js';
import type { BootFiles, Confinement, DiskRate, Frozen, VmHandle, VmmDriver } from './driver.js';
import {
  bootSteps,
  connectInJail,
  dumpSteps,
  jailCommand,
  mountInJail,
  readDeviceState,
  type Step,
  systemFiles,
} from './jail.js';
import { commonKernelArguments } from './kernel-arguments.js';
import { findMemory, recordLayout } from './memory-layout.js';
import { awaitSocket, startVmm } from './process.js';
import { Conversation, type Qmp, withQmp } from './qmp.js';

export const qemuProgram = 'qemu-system-x86_64';
const shim = 'read_only_memory.so';
/** QEMU makes up a disk's geometry at its start. From this size on, that is always the same. */
const standInDiskBytes = 8 * 2 ** 30;

/** x86-64-v2, which current numerical libraries need. `arat` lets an idle guest sleep. */
const emulatedCpu = 'qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+arat,+rdrand';

/** An emulated guest reads the host's counter, but is too slow to measure its rate. */
export async function emulationKernelArguments(): Promise<string[]> {
  const sample = () => ({ ticks: addon().readTimestampCounter(), ns: process.hrtime.bigint() });
  sample();
  const first = sample();
  await sleep(200);
  const last = sample();
  const khz = ((last.ticks - first.ticks) * 1_000_000n) / (last.ns - first.ns);
  // QEMU 7.2's cmpxchg16b can leave garbage in the flags, and the slab allocator then panics within minutes of load.
  // This stops only the kernel from using it.
  const withoutCx16 = 'clearcpuid=cx16';
  // QEMU translates a program again for each address that it is loaded at, which triples the time to start one.
  const fixedAddresses = 'norandmaps';
  return [`tsc_early_khz=${khz}`, 'tsc=reliable', 'no_timer_check', 'mitigations=off', withoutCx16, fixedAddresses];
}

export class QemuDriver implements VmmDriver {
  /** By folder, from `prepare` or `freeze` until the guest runs or its VMM exits. */
  readonly #conversations = new Map<string, Conversation>();

  constructor(
    readonly platform: Platform,
    private readonly program: string,
    private readonly waitMs: number,
    private readonly diskRate?: DiskRate,
  ) {}

  get #isEmulated(): boolean {
    return this.platform.cpu === 'emulated';
  }

  #jailed(vm: VmHandle, confinement: Confinement, files: readonly Step[], options: readonly string[]): string[] {
    const program = realpathSync(this.program);
    const prefix = dirname(dirname(program));
    return jailCommand(vm.folder, confinement, [
      ...systemFiles(),
      ...(program.startsWith('/usr/') ? [] : [['show', prefix, prefix]]),
      ...['null', 'urandom', ...(this.#isEmulated ? [] : ['kvm'])].map((name) => ['device', `/dev/${name}`]),
      ...files,
      ['enter'],
      ['run', program, ...options],
    ]);
  }

  /** Files have fixed names in the jail, so no path needs QEMU's quoting. */
  #options({ size }: VmHandle, isBoot: boolean): string[] {
    const disk = isBoot ? 'format=raw,file=disk,file.locking=off' : `driver=null-co,size=${standInDiskBytes}`;
    const { bytes = 0, operations = 0 } = this.diskRate ?? {};
    const throttling =
      bytes + operations > 0 ? `,throttling.bps-total=${bytes},throttling.iops-total=${operations}` : '';
    const options: [string, string][] = [
      ['-M', 'microvm,memory-backend=ram,rtc=on'],
      // Upstream's default is SeaBIOS, whose ACPI tables an initramfs of the wrong size overwrites.
      ['-bios', 'qboot.rom'],
      ['-accel', this.#isEmulated ? `tcg,thread=single,tb-size=${codeCacheMb(size.memoryMb)}` : 'kvm'],
      ['-cpu', this.#isEmulated ? emulatedCpu : 'host'],
      ['-smp', String(size.cpuCount)],
      ['-m', `${size.memoryMb}M`],
      ['-object', `memory-backend-file,id=ram,mem-path=memory,size=${size.memoryMb}M,share=${isBoot ? 'on' : 'off'}`],
      ['-display', 'none'],
      ['-sandbox', 'on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny'],
      ['-global', 'migration.send-configuration=off'],
      ['-global', 'virtio-mmio.force-legacy=off'],
      ['-qmp', 'unix:control,server=on,wait=off'],
      ['-drive', `id=disk,if=none,${disk},werror=report,rerror=report${throttling}`],
      ['-device', 'virtio-blk-device,id=block,drive=disk'],
      ['-chardev', 'socket,id=link,path=link,server=on,wait=off'],
      ['-device', 'virtio-serial-device,max_ports=2'],
      ['-device', 'virtserialport,chardev=link,nr=1'],
      ['-netdev', 'tap,id=net,fd=3'],
      ['-device', `virtio-net-device,netdev=net,mac=${guestMac}`],
      ['-device', 'virtio-balloon-device,free-page-reporting=on'],
    ];
    return ['-nodefaults', '-no-user-config', '-no-reboot', ...options.flat()];
  }

  async boot(vm: VmHandle, confinement: Confinement, bootFiles: BootFiles, diskFile: string): Promise<void> {
    // A shared mapping of a plain file is its own dump.
    const files = [...dumpSteps(vm.dumpFile, 'memory'), ['share', diskFile, 'disk'], ...bootSteps(bootFiles)];
    const extra = this.#isEmulated ? await emulationKernelArguments() : [];
    const append = [...commonKernelArguments, ...extra, 'reboot=t', 'coppice_link=serial'].join(' ');
    const boot = ['-serial', 'stdio', '-kernel', 'kernel', '-initrd', 'initramfs', '-append', append];
    const child = await startVmm(
      vm.folder,
      this.#jailed(vm, confinement, files, [...this.#options(vm, true), ...boot]),
    );
    await withQmp(await awaitSocket(child, vm.folder, 'control', this.waitMs), this.waitMs, (qmp) => qmp('cont'));
  }

  /** The machine is built whole, on stand-ins for its memory and its disk. */
  async prepare(vm: VmHandle, confinement: Confinement): Promise<void> {
    const options = [...this.#options(vm, false), '-serial', 'null', '-S', '-incoming', 'defer'];
    const command = this.#jailed(vm, confinement, [['show', join(nativeBuildDirectory, shim), shim]], options);
    const child = await startVmm(vm.folder, command, { LD_PRELOAD: `/${shim}` });
    const socket = await awaitSocket(child, vm.folder, 'control', this.waitMs);
    const conversation = await this.#keepOpen(vm, socket);
    await conversation.call('migrate-set-capabilities', { capabilities: [{ capability: 'events', state: true }] });
    await conversation.call('migrate-incoming', { uri: 'unix:incoming' });
  }

  async restore(vm: VmHandle, attachment: Attachment): Promise<void> {
    const conversation = this.#conversations.get(vm.folder);
    if (!conversation) throw new CoppiceError('VmFailed', 'QEMU exited before it had a snapshot');
    await mountInJail(vm.folder, attachment);
    // The shim maps the memory file as this opens the disk.
    const file = { driver: 'file', filename: 'disk', locking: 'off' };
    await conversation.call('blockdev-add', { 'node-name': 'attached', driver: 'raw', file });
    await conversation.call('qom-set', { path: '/machine/peripheral/block', property: 'drive', value: 'attached' });
    recordLayout(vm.folder, [{ page: 0, pages: vm.size.memoryMb * pagesPerMb }]);
    (await connectInJail(vm.folder, 'incoming')).end(Buffer.from(attachment.deviceState, 'base64')).resume();
    // QEMU exits if it cannot load the state.
    await conversation.awaitMessage(
      'restore',
      ({ event, data }) => event === 'MIGRATION' && data?.status === 'completed',
    );
  }

  resume(vm: VmHandle): Promise<void> {
    return this.thaw(vm);
  }

  connectToAgent(vm: VmHandle, signal: AbortSignal): Promise<Duplex> {
    return connectInJail(vm.folder, 'link', signal);
  }

  async freeze(vm: VmHandle): Promise<Frozen> {
    const conversation =
      this.#conversations.get(vm.folder) ?? (await this.#keepOpen(vm, await connectInJail(vm.folder, 'control')));
    await conversation.call('stop');
    await conversation.call('xen-save-devices-state', { filename: 'state', live: false });
    const deviceState = readDeviceState(vm.folder).toString('base64');
    return { deviceState, memory: (await findMemory(vm.folder)) ?? { dumpFile: vm.dumpFile } };
  }

  async thaw(vm: VmHandle): Promise<void> {
    await this.#control(vm, (qmp) => qmp('cont'));
  }

  async #keepOpen({ folder }: VmHandle, socket: Socket): Promise<Conversation> {
    const conversation = await Conversation.open(socket, this.waitMs);
    this.#conversations.set(folder, conversation);
    socket.once('close', () => this.#conversations.get(folder) === conversation && this.#conversations.delete(folder));
    return conversation;
  }

  async #control<Value>(vm: VmHandle, work: (qmp: Qmp) => Promise<Value>): Promise<Value> {
    const open = this.#conversations.get(vm.folder);
    this.#conversations.delete(vm.folder);
    return open ? open.endWith(work) : withQmp(await connectInJail(vm.folder, 'control'), this.waitMs, work);
  }
}
