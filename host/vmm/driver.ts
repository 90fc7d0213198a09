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

export type Frozen = Required<Pick<CaptureRequest, 'deviceState' | 'memory'>>;

/** After a failure of `boot` or `restore` the caller must kill the process. */
export interface VmmDriver {
  readonly platform: Platform;
  /** Starts a kernel on a disk, with every device that the VM's descendants will ever have. */
  boot(vm: VmHandle, confinement: Confinement, files: BootFiles, diskFile: string): Promise<void>;
  /** Maps the memory file privately, and leaves the guest running. */
  restore(vm: VmHandle, confinement: Confinement, attachment: Attachment): Promise<void>;
  connectToAgent(vm: VmHandle, signal: AbortSignal): Promise<Duplex>;
  /** Stops the guest, saves its device state, and says where its memory is. May be repeated. */
  freeze(vm: VmHandle): Promise<Frozen>;
  /** Undoes `freeze`, whether or not that finished. */
  thaw(vm: VmHandle): Promise<void>;
}

export const commonKernelArguments = [
  'console=ttyS0',
  'quiet',
  'panic=-1',
  'pci=off',
  'init_on_alloc=0',
  'nowatchdog',
  'cryptomgr.notests',
  'i8042.noaux',
  'i8042.nomux',
  'i8042.dumbkbd',
  'net.ifnames=0',
  'coppice_gateway=1',
];
