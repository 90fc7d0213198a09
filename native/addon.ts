import { createRequire } from 'node:module';
import { fileURLToPath } from 'node:url';

/** Sorted pairs of (first page, page count). */
export type PageRuns = Uint32Array;

export interface NativeImage {
  readonly pages: number;
  /** Paths of the layer files. */
  readonly layers: readonly string[];
  readonly extents: Uint32Array;
}

/** Pages in the addon's own memory. */
export interface PageCopy {
  readonly brand: 'PageCopy';
}

/** Why `writeChanges` left a page out. */
export const verdicts = { zeros: 0xffffffff, unchanged: 0xfffffffe } as const;

export interface DiskState {
  readonly writtenBytes: number;
  /** Set while it holds a request. */
  readonly heldForMs?: number;
  /** Why a request failed. */
  readonly fault?: string;
}

/** A failed system call gives an error whose `code` is its errno name, as in Node. */
export interface Addon {
  /**
   * Once per process. A read of an evicted page calls `onMiss`, and waits for `fillLayer` or `failReads`. A disk's write
   * that finds no room calls `onHold`, and waits for `retryWrites`; any request of a disk that fails does too, and waits
   * for `failDisk`.
   */
  mount(
    mountPoint: string,
    threads: number,
    onMiss: (layerPath: string, page: number) => void,
    onHold: (name: string) => void,
  ): void;
  /** Returns the file's inode number. */
  exposeMemory(name: string, image: NativeImage): number;
  /** Creates `writtenPath`, where each written page lies at its own offset. */
  exposeDisk(name: string, image: NativeImage, writtenPath: string): void;
  withdraw(name: string): void;
  /** Refuses all later writes. */
  sealDisk(name: string): void;
  /** All of them, or those since the last `markDisk` that was confirmed. */
  writtenPages(name: string, sinceMark: boolean): PageRuns;
  markDisk(name: string): void;
  confirmMark(name: string): void;
  diskState(name: string): DiskState;
  retryWrites(): Promise<void>;
  /** Answers the disk's waiting requests with EIO. */
  failDisk(name: string): void;
  /** For this long the disk has no quota, and a write that finds no room is kept in memory, not held. */
  expectFreeze(name: string, withinMs: number): void;
  /** Writes out what was kept in memory, or fails with ENOSPC. */
  flushDisk(name: string): Promise<void>;
  /** The pages of the disk's first 1,024 reads, as pairs of (first page, page count) in the order of the reads. */
  firstReads(name: string): Uint32Array;
  /** From now on, what the kernel reads of this memory file on a guess waits for no miss, unless it is among these pages. */
  expectReads(name: string, runs: PageRuns): void;
  /** While that disk lasts, the kernel's guesses are refused altogether, so that only pages which are touched get cached. */
  observe(name: string, diskName: string): void;
  countReads(): { hit: number; miss: number };
  /** The process's private copies in a range, counted from `address`. */
  findAnonymousPages(pid: number, address: number, pages: number, allowScanIoctl: boolean): Promise<PageRuns>;
  /** The same, with the pages of files that it has mapped in. */
  findMappedPages(pid: number, address: number, pages: number): Promise<PageRuns>;
  /** Asks for these pages of a file to be cached, and waits for none. */
  prefetch(path: string, runs: PageRuns): Promise<void>;
  /** The pages that are not holes. */
  findData(path: string): PageRuns;
  /** Returns the file's non-zero pages, and frees the space of the rest. */
  sparsify(path: string): Promise<PageRuns>;
  /** Frees the space of the file's other pages. */
  keepOnly(path: string, runs: PageRuns): Promise<void>;
  /** Copies a stopped process's pages, given as triples of (address, page, page count), and written pages of a disk. */
  copyPages(pid: number, dirty: Float64Array, diskName: string, diskRuns: PageRuns): Promise<PageCopy>;
  /**
   * Uses up the copy. Makes a layer of the disk's pages, and then of the process's, but for those that are zeros or what
   * `before` has on this host. Returns sorted triples of (page, page count, page in the layer or one of `verdicts`).
   */
  writeChanges(copy: PageCopy, path: string, before: NativeImage): Promise<Uint32Array>;
  /** Makes a file with room for a layer, or none. */
  reserveLayer(path: string, bytes: number): Promise<void>;
  /** Makes that file a layer of a stopped process's pages, given as pairs of (address, page count). */
  holdLayer(path: string, pid: number, spans: Float64Array): Promise<void>;
  /** Writes and syncs a held layer, then kills its holder. Fails with ESRCH if the holder has died. */
  offloadLayer(path: string): Promise<void>;
  /** Drops what is known of a layer that is being deleted, and kills its holder if it has one. */
  forgetLayer(path: string): void;
  fillLayer(path: string, firstPage: number, data: Buffer): Promise<void>;
  /** The same for compressed chunks, each of which begins a block. Returns the pages that they held. */
  fillChunks(path: string, firstBlock: number, chunks: readonly Buffer[]): Promise<PageRuns>;
  /** Whether a read waits for this page. */
  isAwaited(path: string, page: number): boolean;
  failReads(path: string, firstPage: number, pages: number): void;
  evictPages(path: string, firstPage: number, pages: number): void;
  /** For each block of 64 pages, a number that is larger the more recently it was read. */
  lastUses(path: string): Float64Array;
  compress(data: Buffer): Promise<Buffer>;
  decompress(data: Buffer, maxBytes: number): Promise<Buffer>;
  /** Takes an exclusive `flock`, which ends when the descriptor is closed or the process dies. */
  tryLock(fd: number): boolean;
  readTimestampCounter(): bigint;
  /** Returns a descriptor of a new network namespace. */
  createNetwork(): Promise<number>;
  /** Returns the descriptors of a UDP and a TCP socket, bound inside that namespace. */
  bindInNetwork(network: number, address: string, port: number): Promise<Int32Array>;
  /** Returns the descriptor of one TCP socket in that namespace, which has begun to connect. */
  connectInNetwork(network: number, address: string, port: number): Promise<Int32Array>;
  /** Where an accepted connection was going before NAT. */
  originalDestination(socket: number): { address: string; port: number };
  /** In that mount namespace, puts files of this one over files that are there. No device or setuid bit works. */
  mountIn(mounts: number, files: readonly { source: string; target: string; isWritable: boolean }[]): Promise<void>;
  /** For host/spawn.ts. Returns the pid. `network` may be -1. */
  spawn(
    command: readonly string[],
    variables: readonly string[],
    folder: string,
    input: number,
    output: number,
    errors: number,
    network: number,
  ): Promise<number>;
  /** As SIGSTOP, but also while the process's first thread waits for a file. */
  stopThreads(pid: number): void;
  /** The wait status of a child of `spawn`, once, if it has exited. */
  reap(pid: number): number | undefined;
  /** Returns the descriptor of an empty file that has no name. */
  createMemoryFile(): number;
}

export const nativeBuildDirectory = fileURLToPath(new URL('../../build', import.meta.url));

let loaded: Addon | undefined;

/** Loaded on first use, because set-up imports this module before it has built the addon. */
export function addon(): Addon {
  loaded ??= createRequire(import.meta.url)(`${nativeBuildDirectory}/coppice.node`) as Addon;
  return loaded;
}
