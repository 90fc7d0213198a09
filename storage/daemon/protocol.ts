/** What the host worker asks of the storage daemon, as lines of JSON on a Unix socket. Bytes are base64. */
import { z } from 'zod';
import type { Problem } from '../../domain/errors.js';
import { type Durability, idSchema, type Machine } from '../../domain/fleet/machine.js';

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
  readonly memory?: { readonly pid: number; readonly spans: readonly MemorySpan[] } | { readonly dumpFile: string };
  /** Set in the same step, so that the snapshot is never without an owner. */
  readonly pins: Readonly<Record<string, Pin>>;
}

export interface Miss {
  readonly layerId: string;
  readonly page: number;
}

export interface DaemonStatus {
  readonly protocol: number;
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

export interface DaemonCalls {
  status(): DaemonStatus;
  usage(): DaemonUsage;
  /** The level of each snapshot that is not durable yet. */
  unsaved(): Readonly<Record<string, Durability>>;
  /** VMs are frozen from `untilMs` on the machine's monotonic clock, unless this is called again. */
  renewLease(untilMs: number): void;
  attach(vmId: string, snapshotId: string): Attachment;
  /** Takes over a raw image for a VM that will boot, and returns its disk file. */
  attachImage(vmId: string, imageFile: string): Promise<string>;
  /** Whether a write of the VM is being held for lack of room. */
  isOverQuota(vmId: string): boolean;
  /** Why the daemon killed the VMM, if it did so over its disk. */
  diskFault(vmId: string): string | undefined;
  /** A VMM cannot stop while a write is held, so for this long none is. 0 ends that. */
  expectFreeze(vmId: string, withinMs: number): void;
  /** Fails if what the VM wrote during an earlier freeze still finds no room. */
  flushDisk(vmId: string): Promise<void>;
  detach(vmId: string): void;
  /** Resolves when another holder is allowed. */
  awaitHolderRoom(): Promise<void>;
  /** Changes nothing if it fails. */
  capture(request: CaptureRequest): Promise<void>;
  /** Resolves when no capture of the VM is in progress. */
  awaitCapture(vmId: string): Promise<void>;
  describe(snapshotId: string): SnapshotFacts | undefined;
  /** Resolves when the snapshot, and every pin on it, is synced to disk. */
  awaitLocal(snapshotId: string): Promise<void>;
  /** Resolves at once, unless another caller is still adopting the snapshot. */
  awaitUsable(snapshotId: string): Promise<void>;
  pin(name: string, pin: Pin): void;
  unpin(name: string): void;
  findPin(name: string): Pin | undefined;
  /** What is on disk under that name, once the write in progress has ended. */
  nextStoredPin(name: string): Promise<Pin | undefined>;
  /** Keeps a snapshot for as long as the connection lasts, or until `release`. False if it is not here. */
  borrow(snapshotId: string): boolean;
  release(snapshotId: string): void;
  /** Adds a durable snapshot whose layers are packs, and borrows it. */
  adopt(snapshotFile: string, knownTables: KnownTables): Promise<void>;
  setOrigin(layerId: string, origin: string): Promise<void>;
  markDurable(snapshotId: string, knownTables: KnownTables): Promise<void>;
  reliance(): SnapshotsInUse;
  /** Misses that are waiting, and from now on each new one, are sent to this connection. */
  watchMisses(): void;
  isWanted(miss: Miss): boolean;
  fill(miss: Miss, pieces: readonly { page: number; data: string }[]): Promise<void>;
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
