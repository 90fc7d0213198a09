import { existsSync, readdirSync, readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { LRUCache } from 'lru-cache';
import { z } from 'zod';
import { backoffMs, deferred, type Deferred } from '../../domain/async.js';
import { CoppiceError, errnoOf, hasType, messageOf } from '../../domain/errors.js';
import type { Logger } from '../../domain/process/log.js';
import type { Durability } from '../../domain/fleet/machine.js';
import { unwrap, wrap } from '../envelope.js';
import { temporarySuffix, writeDurably } from '../files.js';
import type { PageMap } from '../page-map.js';
import { decodeSnapshot, encodeSnapshot, isPack, layersOf, type Snapshot } from '../snapshot-file.js';
import { inheritWorkingSet, type WorkingSet } from '../working-set.js';
import type { Layers } from './layers.js';
import type { KnownTables, SnapshotsInUse } from './protocol.js';

const durableSuffix = '.durable';
/** Durable snapshots that nothing uses are kept, up to this many, in case they are wanted again. */
const maxIdleSnapshots = 32;
const maxLoadedBytes = 64 << 20;

export interface Entry {
  readonly snapshotId: string;
  readonly parentId?: string;
  readonly takenAt: number;
  /** Until it is mapped, all that it may turn out to need. */
  layerIds: readonly string[];
  /** Resolves once it can be read. Rejects if it is lost or deleted first. */
  readonly mapped: Deferred<void>;
  level: Durability;
  /** Rejects if the snapshot is lost or deleted first. */
  readonly local: Deferred<void>;
  /** In memory until it is on disk. */
  unsaved?: Snapshot;
  saveFailure?: string;
  knownTables: KnownTables;
  users: number;
  /** Whether it has a name or came from the store, which makes it worth keeping when idle. */
  reusable: boolean;
}

/** A map that is still to be found. */
export interface FutureMap {
  /** At least those that it will have. */
  readonly sources: readonly string[];
  /** Is called again after a failure. */
  find(): Promise<PageMap>;
}

export interface NewSnapshot extends Omit<Snapshot, 'memory' | 'workingSet'> {
  readonly memory: FutureMap;
  /** For each, the step that syncs it. */
  readonly newLayers: ReadonlyMap<string, () => Promise<void>>;
}

/** The snapshots of one host. One is deleted with its last user, and a layer with its last snapshot. */
export class Snapshots {
  readonly #entries = new Map<string, Entry>();
  /** Longest idle first. */
  readonly #idle = new Set<Entry>();
  readonly #layerUsers = new Map<string, number>();
  /** For each layer not yet synced, the step that syncs it. */
  readonly #unsynced = new Map<string, () => Promise<void>>();
  readonly #loaded = new LRUCache<string, Snapshot>({
    maxSize: maxLoadedBytes,
    sizeCalculation: ({ memory, disk, deviceState }) =>
      1 + memory.extents.byteLength + disk.extents.byteLength + deviceState.length,
  });
  unreadableFiles = 0;
  saveFailures = 0;
  onDelete: (snapshotId: string) => void = () => undefined;

  constructor(
    private readonly folder: string,
    private readonly layers: Layers,
    private readonly log: Logger,
  ) {}

  async load(): Promise<void> {
    let mayNeedAnyLayer = false;
    for (const name of readdirSync(this.folder)) {
      if (name.endsWith(temporarySuffix)) rmSync(join(this.folder, name), { recursive: true });
      if (name.includes('.')) continue;
      try {
        await this.#load(name);
      } catch (err) {
        mayNeedAnyLayer = true;
        this.#report(err, this.#path(name), 'cannot read a snapshot; older layers are kept until a start without it');
      }
    }
    // Layers that are made from now on come and go as usual.
    if (mayNeedAnyLayer) for (const layerId of this.layers.onDisk()) this.useLayer(layerId);
  }

  /** One that is left out here is fetched from the store when it is wanted, if the store has it. */
  async #load(name: string): Promise<void> {
    const snapshot = decodeSnapshot(readFileSync(this.#path(name)));
    const broken = layersOf(snapshot).find((layerId) => !this.layers.isUsable(layerId));
    if (broken) {
      for (const layerId of layersOf(snapshot)) this.useLayer(layerId);
      return this.#report(
        new Error(`Layer ${broken} is missing or damaged`),
        this.#path(name),
        'cannot use a snapshot',
      );
    }
    await this.layers.ensurePacks(layersOf(snapshot).filter(isPack));
    const entry = this.#register(snapshot, 'local');
    entry.local.resolve();
    const marker = this.#path(name) + durableSuffix;
    if (!existsSync(marker)) return;
    try {
      entry.knownTables = unwrap('durable', z.record(z.string(), z.string()), readFileSync(marker)).header;
      entry.level = 'durable';
      entry.reusable = true;
    } catch (err) {
      this.#report(err, marker, 'cannot read that a snapshot is durable; it counts as local');
    }
  }

  #report(err: unknown, file: string, message: string): void {
    this.unreadableFiles++;
    this.log.error({ err, file }, message);
  }

  /** Call once the stored pins are in place. */
  sweep(): void {
    for (const entry of [...this.#entries.values()]) if (entry.users === 0) this.#retire(entry);
    for (const layerId of this.layers.onDisk()) if (!this.#layerUsers.has(layerId)) this.layers.delete(layerId);
  }

  #path(snapshotId: string): string {
    return join(this.folder, snapshotId);
  }

  #register(snapshot: Snapshot | NewSnapshot, level: Durability, parent?: Entry): Entry {
    const entry: Entry = {
      snapshotId: snapshot.snapshotId,
      parentId: parent?.snapshotId,
      takenAt: snapshot.takenAt,
      layerIds: layersOf(snapshot),
      level,
      mapped: deferred(),
      local: deferred(),
      knownTables: parent?.knownTables ?? {},
      users: 0,
      reusable: false,
    };
    if (level !== 'held') entry.mapped.resolve();
    for (const layerId of entry.layerIds) this.useLayer(layerId);
    this.#entries.set(entry.snapshotId, entry);
    return entry;
  }

  useLayer(layerId: string): void {
    this.#layerUsers.set(layerId, (this.#layerUsers.get(layerId) ?? 0) + 1);
  }

  releaseLayer(layerId: string): void {
    const users = (this.#layerUsers.get(layerId) ?? 0) - 1;
    if (users > 0) {
      this.#layerUsers.set(layerId, users);
      return;
    }
    this.#layerUsers.delete(layerId);
    this.#unsynced.delete(layerId);
    this.layers.delete(layerId);
  }

  find(snapshotId: string): Entry | undefined {
    return this.#entries.get(snapshotId);
  }

  get(snapshotId: string): Entry {
    const entry = this.find(snapshotId);
    if (!entry) throw new CoppiceError('SnapshotNotHere', `Snapshot ${snapshotId} is not on this host`);
    return entry;
  }

  read(entry: Entry): Snapshot {
    if (entry.unsaved) return entry.unsaved;
    const snapshot = this.#loaded.get(entry.snapshotId) ?? decodeSnapshot(readFileSync(this.#path(entry.snapshotId)));
    this.#loaded.set(entry.snapshotId, snapshot);
    return snapshot;
  }

  use(entry: Entry): Entry {
    entry.users++;
    this.#idle.delete(entry);
    return entry;
  }

  release(entry: Entry): void {
    if (--entry.users === 0) this.#retire(entry);
  }

  #retire(entry: Entry): void {
    if (entry.level === 'durable' && entry.reusable) this.#idle.add(entry);
    else this.#delete(entry);
    for (const oldest of this.#idle) if (this.#idle.size > maxIdleSnapshots) this.#delete(oldest);
  }

  #delete(entry: Entry, reason = 'nothing uses it any more'): void {
    if (this.#entries.get(entry.snapshotId) !== entry) return;
    this.#entries.delete(entry.snapshotId);
    this.#idle.delete(entry);
    this.#loaded.delete(entry.snapshotId);
    const loss = new CoppiceError('SnapshotLost', `Snapshot ${entry.snapshotId} is gone: ${reason}`);
    for (const awaited of [entry.mapped, entry.local]) awaited.reject(loss);
    this.#removeFiles(entry);
    this.onDelete(entry.snapshotId);
    for (const layerId of entry.layerIds) this.releaseLayer(layerId);
  }

  #removeFiles({ snapshotId }: Entry): void {
    for (const suffix of [durableSuffix, '']) rmSync(this.#path(snapshotId) + suffix, { force: true, recursive: true });
  }

  /** Adds a held snapshot, with the caller as its first user, and maps and saves it in the background. */
  add(taken: NewSnapshot, parent: Entry | undefined): Entry {
    const { newLayers, ...parts } = taken;
    const inherited = parent && this.read(parent);
    for (const [layerId, sync] of newLayers) this.#unsynced.set(layerId, sync);
    const entry = this.use(this.#register(taken, 'held', parent));
    void this.#save(entry, async () => {
      const memory = await parts.memory.find();
      return { ...parts, memory, workingSet: inheritWorkingSet(inherited, memory) };
    });
    return entry;
  }

  #setMapped(entry: Entry, snapshot: Snapshot): void {
    const guessed = entry.layerIds;
    entry.unsaved = snapshot;
    entry.layerIds = layersOf(snapshot);
    for (const layerId of entry.layerIds) this.useLayer(layerId);
    for (const layerId of guessed) this.releaseLayer(layerId);
    entry.mapped.resolve();
  }

  async #save(entry: Entry, map: () => Promise<Snapshot>): Promise<void> {
    const isWanted = (): boolean => this.#entries.get(entry.snapshotId) === entry;
    for (let attempt = 0; isWanted(); attempt++) {
      try {
        const snapshot = entry.unsaved ?? (await map());
        if (!isWanted()) return;
        if (!entry.unsaved) this.#setMapped(entry, snapshot);
        for (const layerId of entry.layerIds) {
          await this.#unsynced.get(layerId)?.();
          this.#unsynced.delete(layerId);
        }
        await writeDurably(this.#path(entry.snapshotId), encodeSnapshot(snapshot));
        if (!isWanted()) {
          this.#removeFiles(entry);
          return;
        }
        entry.level = 'local';
        entry.unsaved = undefined;
        entry.saveFailure = undefined;
        this.#loaded.set(entry.snapshotId, snapshot);
        entry.local.resolve();
        return;
      } catch (err) {
        if (!isWanted()) return;
        this.saveFailures++;
        entry.saveFailure = messageOf(err);
        this.log.error({ err, snapshotId: entry.snapshotId }, 'cannot save a snapshot');
        if (errnoOf(err) === 'ESRCH' || hasType(err, 'SnapshotLost')) this.#delete(entry, messageOf(err));
        await sleep(backoffMs(attempt, 200, 5000));
      }
    }
  }

  /** Adds a snapshot that the store has, with the caller as its first user. */
  async adopt(snapshot: Snapshot, knownTables: KnownTables): Promise<Entry> {
    const known = this.find(snapshot.snapshotId);
    const entry = this.use(known ?? this.#register(snapshot, 'durable'));
    if (known) {
      await entry.local.promise;
      return entry;
    }
    entry.unsaved = snapshot;
    entry.reusable = true;
    try {
      await this.layers.ensurePacks(entry.layerIds);
      await writeDurably(this.#path(entry.snapshotId), encodeSnapshot(snapshot));
      await this.markDurable(entry, knownTables);
    } catch (error) {
      this.#delete(entry, messageOf(error));
      throw error;
    }
    entry.unsaved = undefined;
    entry.local.resolve();
    return entry;
  }

  async setWorkingSet(entry: Entry, workingSet: WorkingSet): Promise<void> {
    this.use(entry);
    try {
      await entry.local.promise;
      const snapshot = { ...this.read(entry), workingSet };
      await writeDurably(this.#path(entry.snapshotId), encodeSnapshot(snapshot));
      this.#loaded.set(entry.snapshotId, snapshot);
    } finally {
      this.release(entry);
    }
  }

  async markDurable(entry: Entry, knownTables: KnownTables): Promise<void> {
    await writeDurably(this.#path(entry.snapshotId) + durableSuffix, wrap('durable', knownTables));
    entry.level = 'durable';
    entry.knownTables = knownTables;
    for (const child of this.#entries.values()) {
      if (child.parentId === entry.snapshotId && child.level !== 'durable') child.knownTables = knownTables;
    }
  }

  all(): Entry[] {
    return [...this.#entries.values()];
  }

  inUse(): SnapshotsInUse {
    const used = this.all().filter((entry) => entry.users > 0);
    const unpublished = used.filter((entry) => entry.level !== 'durable');
    return {
      snapshotIds: used.map((entry) => entry.snapshotId),
      tables: [...new Set(unpublished.flatMap((entry) => Object.values(entry.knownTables)))],
      layerIds: [...new Set(unpublished.flatMap((entry) => entry.layerIds))],
    };
  }
}
