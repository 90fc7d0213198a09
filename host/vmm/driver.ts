/**
 * What a host needs of a VMM. To add one:
 *
 * 1. Implement `VmmDriver` in a file beside this one, as qemu.ts does. Start the VMM with `jailCommand` (jail.ts) and
 *    `startVmm` (process.ts). It starts before its snapshot is known, and gets that one's files from `mountInJail`.
 * 2. To fork without copying memory, the VMM must map the memory file privately, under the name `/memory`. Call
 *    `recordLayout` (memory-layout.ts) within `restore`, before the guest runs, and `findMemory` within `freeze`.
 *    Otherwise `freeze` gives a dump.
 * 3. Add its name to `driverNames` (domain/fleet/machine.ts). The `--vmm` setting and the platforms of snapshots
 *    follow from that, and the compiler then asks for the next two.
 * 4. Say how to find its program and make the driver, in `vmms` (choose.ts). Change `chooseDriver` there only if
 *    `auto` should pick it.
 * 5. Say how to install it, in `vmmInstallers` (infra/setup/setup.ts), with programs.ts or system-packages.ts there.
 * 6. If its program's path is a setting, add that to domain/process/config.ts, and hand it to root in cli/root.ts.
 * 7. Pass `COPPICE_VMM=<name> npm test -- vm`. Describe it in docs/vmm-drivers.md, docs/configuration.md and
 *    docs/security.md.
 *
 * The guest needs no change if it gets a virtio disk, NIC and balloon over MMIO, and vsock or a virtio serial port
 * named `coppice_link` for the agent. Another kind of link goes in native/agent/transport.c, and another device's
 * kernel module in `guestModules` (infra/setup/guest-files.ts).
 */
import type { Duplex } from 'node:stream';
import type { Platform, Size } from '../../domain/fleet/machine.js';
import type { Attachment, CaptureRequest } from '../../storage/daemon/protocol.js';

export interface BootFiles {
  readonly kernel: string;
  readonly initramfs: string;
}

/** One VMM process. Its folder holds all that is needed to drive it, so any process can take over. */
export interface VmHandle {
  readonly folder: string;
  readonly size: Size;
  /** Where a full copy of the memory goes when one is needed. */
  readonly dumpFile: string;
}

/** What a VMM is put in before it starts. */
export interface Confinement {
  /** The files through which it joins them. */
  readonly cgroups: readonly string[];
  /** The path of a network namespace. */
  readonly network: string;
}

/** Reads and writes together, in a second. 0 means no limit. */
export interface DiskRate {
  readonly bytes: number;
  readonly operations: number;
}

export type Frozen = Required<Pick<CaptureRequest, 'deviceState' | 'memory'>>;

/** After a failure of `boot`, `prepare` or `restore` the caller must kill the process. */
export interface VmmDriver {
  readonly platform: Platform;
  /** Starts a kernel on a disk, with every device that the VM's descendants will ever have. */
  boot(vm: VmHandle, confinement: Confinement, files: BootFiles, diskFile: string): Promise<void>;
  /** Starts a VMM, and does all of a restore that needs no snapshot. It then waits, for as long as it takes. */
  prepare(vm: VmHandle, confinement: Confinement): Promise<void>;
  /** Once, after `prepare`. Maps the memory file privately, and leaves the processors stopped, for as long as it takes. */
  restore(vm: VmHandle, attachment: Attachment): Promise<void>;
  /** Runs the processors after `restore`, or after a `freeze` that finished. May be repeated. */
  resume(vm: VmHandle): Promise<void>;
  connectToAgent(vm: VmHandle, signal: AbortSignal): Promise<Duplex>;
  /** Stops the guest, saves its device state, and says where its memory is. May be repeated. */
  freeze(vm: VmHandle): Promise<Frozen>;
  /** Undoes `freeze`, whether or not that finished. */
  thaw(vm: VmHandle): Promise<void>;
}
