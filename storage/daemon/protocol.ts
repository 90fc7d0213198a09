/** What the host worker asks of the storage daemon, on a Unix socket. framing.ts says how. */
import { z } from 'zod';
import type { Problem } from '../../domain/errors.js';
import { type Durability, idSchema, type Machine } from '../../domain/fleet/machine.js';
import type { Run } from '../page-runs.js';

/** A daemon outlives workers, so a worker checks that it speaks the same version. */
export const daemonProtocol = 1;

/** A claim on a snapshot, and so on its layers. */
export const pinSchema = z.object({
  snapshotId: idSchema,
  takenAt: z.number(),
  /** Whether the snapshot should be made durable. A template already is, or is its own host's concern. */
  publish: z.boolean(),
  /** Set on a sandbox's pin. */
  owner: z.object({ epoch: z.int(), generation: z.int(), parentId: idSchema.optional() }).optional(),
});
export type Pin = z.infer<typeof pinSchema>;

/** For each table of a manifest, by the hash of its content, the object that holds it. */
export type KnownTables = Readonly<Record<string, string>>;

/** Part of a VMM's address space that holds guest memory. */
export interface MemorySpan {
  readonly address: number;
  readonly page: number;
  readonly pages: number;
  /** The VMM has dropped the file mapping here, so a page that it has not touched since is zero. */
  readonly anonymous: boolean;
}

export interface ProcessMemory {
  readonly pid: number;
  readonly spans: readonly MemorySpan[];
}

export interface Attachment {
  readonly diskFile: string;
  readonly memoryFile: string;
  /** Empty for a snapshot of the disk alone, which is booted. */
  readonly deviceState: string;
  readonly machine: Machine;
}

export interface CaptureRequest {
  readonly vmId: string;
  readonly snapshotId: string;
  readonly takenAt: number;
  readonly machine: Machine;
  readonly deviceState: string;
  /** The stopped process, which the daemon then owns; or a full dump, which it takes; or none, for the disk alone. */
  readonly memory?: ProcessMemory | { readonly dumpFile: string };
  /** Set in the same step, so that the snapshot is never without an owner. */
  readonly pins: Readonly<Record<string, Pin>>;
}

/** A daemon of an earlier release says nothing. */
export interface Captured {
  /** Whether there was one for the snapshot to inherit. */
  readonly hasWorkingSet: boolean;
}

export interface CopyRequest {
  readonly vmId: string;
  readonly memory: ProcessMemory;
  /** Of dirty memory and newly written disk together. */
  readonly upToMb: number;
  /** Whether the VM stays attached after the capture. */
  readonly runsOn: boolean;
}

/** An older worker sends base64. */
export type Bytes = Buffer | string;

export interface Miss {
  readonly layerId: string;
  readonly page: number;
}

export interface DaemonStatus {
  readonly protocol: number;
  /** Absent from a daemon that takes bytes only as base64, and lacks the calls about working sets. */
  readonly takesBytes?: true;
  /** New with each start. VMs do not outlive it. */
  readonly instance: string;
  readonly vmIds: readonly string[];
  readonly holderIds: readonly string[];
  readonly pins: Readonly<Record<string, Pin>>;
  readonly cache: { readonly usedMb: number; readonly snapshotIds: readonly string[] };
  readonly snapshotsNotDurable: number;
}

export interface DaemonUsage {
  readonly reads: { readonly hit: number; readonly miss: number };
  readonly bytesNotDurable: number;
  readonly vmsWaitingForDisk: number;
  /** VMs that were ended because their disk failed, or stayed without room. */
  readonly diskFaults: number;
  /** Attempts to save a snapshot or a pin on the host's disk that failed. */
  readonly saveFailures: number;
  /** Found at the daemon's start. */
  readonly unreadableFiles: number;
}

export interface SnapshotFacts {
  readonly level: Durability;
  readonly takenAt: number;
  readonly knownTables: KnownTables;
  /** Why it is still held, if saving it has failed. */
  readonly saveFailure?: string;
}

/** What this host needs the store to keep. */
export interface SnapshotsInUse {
  readonly snapshotIds: readonly string[];
  readonly tables: readonly string[];
  readonly layerIds: readonly string[];
}

/**
 * Unless it says otherwise, a call needs nothing and changes nothing. One that needs a snapshot here fails with
 * SnapshotNotHere without it. The names are on the wire, between processes of different releases.
 */
export interface DaemonCalls {
  status(): DaemonStatus;
  usage(): DaemonUsage;
  /** The level of each snapshot that is still to be made durable. */
  unsaved(): Readonly<Record<string, Durability>>;
  /** Effect: VMs may run until `untilMs` on the machine's monotonic clock, and are then frozen until the next call. */
  renewLease(untilMs: number): void;

  // VMs

  /**
   * Needs: a valid lease (or HostFull), the snapshot here, and a new VM id.
   * Effect: the VM's files are served, and the snapshot is kept until `detach`. On failure: the VM is not attached.
   */
  attach(vmId: string, snapshotId: string): Promise<Attachment>;
  /**
   * Needs: a raw image on the file system of the layers. Effect: the image is taken over for a VM that will boot, whose
   * disk file is returned. On failure: the VM is not attached, and the image may be gone.
   */
  attachImage(vmId: string, imageFile: string): Promise<string>;
  /** Effect: the VM's disk is withdrawn, and what it wrote is dropped. Does nothing if it is not attached. */
  detach(vmId: string): void;
  /** Whether a write of the VM is being held for lack of room. */
  isOverQuota(vmId: string): boolean;
  /** Why the daemon killed the VMM, if it did so over its disk. */
  diskFault(vmId: string): string | undefined;

  // Captures

  /** Resolves when another holder is allowed. It reserves nothing. */
  awaitHolderRoom(): Promise<void>;
  /**
   * Effect: the disk's file has all that the VM wrote. Fails with NoDiskSpace if what it wrote during an earlier freeze
   * still finds no room, which stays in memory; or with VmLost after a `diskFault`.
   */
  flushDisk(vmId: string): Promise<void>;
  /** Effect: for this long no write of the VM is held, since a VMM cannot stop while one is. 0 ends that. */
  expectFreeze(vmId: string, withinMs: number): void;
  /**
   * Needs: the VM attached (or VmLost) and frozen. Effect, all at once: the snapshot is held, its pins are set, the VM
   * is detached, and its VMM is a holder, which the daemon kills once the memory is saved. A repeat meanwhile joins in.
   * On failure: no snapshot and no pin, and the VM is as it was. A dump may be gone.
   */
  capture(request: CaptureRequest): Promise<Captured | undefined>;
  /**
   * Needs: the same. Effect: what it may have changed since its last snapshot is copied to memory, in place of any
   * earlier copy, and it may be thawed. False, with no copy, if `capture` would cost less.
   */
  copyChanges(request: CopyRequest): Promise<boolean>;
  /**
   * Needs: a copy of the VM, which this uses up. Effect, all at once: the snapshot is held, its pins are set and, unless
   * the VM runs on, it is detached and its VMM is killed. On failure: no snapshot and no pin, and the VM is as it was.
   */
  captureCopy(request: Omit<CaptureRequest, 'memory'>): Promise<Captured | undefined>;
  /** Resolves when no capture of the VM is in progress, however that ended. */
  awaitCapture(vmId: string): Promise<void>;

  // Snapshots

  /** Nothing if it is not here. */
  describe(snapshotId: string): SnapshotFacts | undefined;
  /**
   * Needs: the snapshot here. Resolves when it, and every pin on it, is synced to disk. Fails with SnapshotLost if it
   * is lost or deleted first. A full disk is waited out.
   */
  awaitLocal(snapshotId: string): Promise<void>;
  /** Needs: the snapshot here. Resolves at once, unless an `adopt` of it is under way, with which it also fails. */
  awaitUsable(snapshotId: string): Promise<void>;
  /** Effect: the snapshot is kept for as long as the connection lasts, or until `release`. False if it is not here. */
  borrow(snapshotId: string): boolean;
  /** Effect: one `borrow` or `adopt` of this connection, if it has any, is undone. */
  release(snapshotId: string): void;
  /**
   * Needs: a snapshot that is in the store, whose layers are packs. Effect: it is here, durable and borrowed.
   * On failure: it is not here.
   */
  adopt(snapshotFile: Bytes, knownTables: KnownTables): Promise<void>;
  /** Needs: the layer's pages in the store, where `origin` says. Effect: they may be evicted. On failure: they stay. */
  setOrigin(layerId: string, origin: Bytes): Promise<void>;
  /** Needs: the snapshot here and in the store. Effect: it is durable, also after a restart. On failure: as it was. */
  markDurable(snapshotId: string, knownTables: KnownTables): Promise<void>;
  /** What the collector must keep for this host. */
  reliance(): SnapshotsInUse;

  // Pins, which take effect at once and reach the disk in the background

  /** Needs: the snapshot here. Effect: it is kept, in place of what the name kept. On failure: the old pin stands. */
  pin(name: string, pin: Pin): void;
  /** Effect: the name keeps nothing. A snapshot that nothing else uses is deleted, or cached if it is durable. */
  unpin(name: string): void;
  findPin(name: string): Pin | undefined;
  /** What is on disk under that name, once the write in progress has ended. */
  nextStoredPin(name: string): Promise<Pin | undefined>;

  // Working sets

  /** Needs: the VM attached to the snapshot, as its first. Effect: its VMM will map only pages that it touches. */
  observe(vmId: string, snapshotId: string): void;
  /**
   * Needs: the same. Effect: the snapshot has a working set, also after a restart, of these runs of memory and of what
   * the VM has read from its disk. On failure: it is as it was.
   */
  recordWorkingSet(vmId: string, snapshotId: string, touched: readonly Run[]): Promise<void>;
  /**
   * Needs: a VM attached to the snapshot. The runs of memory in its working set, if it has one. Effect: for some seconds other callers
   * get an empty list, since the snapshot's VMs share what the first reads ahead.
   */
  takeReadAhead(snapshotId: string): number[] | undefined;
  /** For each of these packs, the numbers of the chunks that are cached. */
  cachedChunks(packIds: readonly string[]): Record<string, number[]>;
  /** Needs: chunks of a pack that follow one another, checked and still compressed. Effect: as of `fill`. */
  fillChunks(packId: string, firstChunk: number, chunks: readonly Buffer[]): Promise<void>;

  // Misses: reads that wait for a page which is only in the store

  /** Effect: misses that are waiting, and from now on each new one, are sent to this connection. */
  watchMisses(): void;
  /** Whether a read still waits for it. */
  isWanted(miss: Miss): boolean;
  /** Needs: whole pages. Effect: they are cached, and their reads go on. On failure: the rest still wait. */
  fill(miss: Miss, pieces: readonly { page: number; data: Bytes }[]): Promise<void>;
  /** Effect: the reads of that page fail, which ends their VMs. */
  fail(miss: Miss): void;
}

export interface Call {
  readonly id: number;
  readonly method: keyof DaemonCalls;
  readonly args: readonly unknown[];
}

export type Message =
  { readonly id: number; readonly result?: unknown; readonly problem?: Problem } | { readonly miss: Miss };

export const monotonicMs = (): number => Number(process.hrtime.bigint() / 1_000_000n);
export const sandboxPin = (sandboxId: string): string => `sandbox-${sandboxId}`;
export const namedPin = (snapshotId: string): string => `named-${snapshotId}`;
export const sandboxOfPin = (name: string): string | undefined => /^sandbox-(.+)$/.exec(name)?.[1];
