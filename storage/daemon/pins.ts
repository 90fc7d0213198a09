import { readdirSync, readFileSync, rmSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { backoffMs, deferred, type Deferred } from '../../domain/async.js';
import type { Logger } from '../../domain/process/log.js';
import { unwrap, wrap } from '../envelope.js';
import { temporarySuffix, writeDurably } from '../files.js';
import { type Pin, pinSchema } from './protocol.js';
import type { Entry, Snapshots } from './snapshots.js';

interface Claim {
  readonly pin: Pin;
  readonly entry: Entry;
  /** Resolves once the claim is on disk, or no longer needs to be. */
  readonly settled: Deferred<void>;
}

interface Slot {
  /** What callers see. Absent once unpinned. */
  wanted?: Claim;
  /** What a restart would see. It keeps its snapshot until a newer one is safely on disk. */
  stored?: Claim;
  /** Oldest first. */
  readonly unsettled: Claim[];
  writing: boolean;
}

/** Named claims on snapshots. They take effect at once, and reach the disk in the background. */
export class Pins {
  readonly #slots = new Map<string, Slot>();
  /** Names of files that claim nothing usable. Each stays until its name is pinned or unpinned. */
  readonly #unusable = new Set<string>();
  saveFailures = 0;

  constructor(
    private readonly folder: string,
    private readonly snapshots: Snapshots,
    private readonly log: Logger,
  ) {
    let mayNeedAnySnapshot = false;
    for (const name of readdirSync(folder)) {
      const file = join(folder, name);
      try {
        if (name.endsWith(temporarySuffix)) rmSync(file, { recursive: true });
        else this.#load(name, unwrap('pin', pinSchema, readFileSync(file)).header);
      } catch (err) {
        mayNeedAnySnapshot = true;
        this.#unusable.add(name);
        log.error({ err, file }, 'cannot read a pin; older snapshots are kept until a start without it');
      }
    }
    if (mayNeedAnySnapshot) for (const entry of snapshots.all()) snapshots.use(entry);
  }

  #load(name: string, pin: Pin): void {
    const entry = this.snapshots.find(pin.snapshotId);
    if (!entry) {
      this.#unusable.add(name);
      this.log.error({ name, snapshotId: pin.snapshotId }, 'a pinned snapshot is missing');
      return;
    }
    // One use as `wanted`, and one as `stored`.
    this.snapshots.use(entry);
    this.snapshots.use(entry);
    const claim = { pin, entry, settled: deferred() };
    claim.settled.resolve();
    this.#slots.set(name, { wanted: claim, stored: claim, unsettled: [], writing: false });
  }

  get unreadableFiles(): number {
    return this.#unusable.size;
  }

  #dropUnusable(name: string): void {
    if (this.#unusable.delete(name)) rmSync(join(this.folder, name), { force: true, recursive: true });
  }

  find(name: string): Pin | undefined {
    return this.#slots.get(name)?.wanted?.pin;
  }

  all(): Record<string, Pin> {
    return Object.fromEntries([...this.#slots].flatMap(([name, { wanted }]) => (wanted ? [[name, wanted.pin]] : [])));
  }

  set(name: string, pin: Pin): void {
    this.#dropUnusable(name);
    const entry = this.snapshots.use(this.snapshots.get(pin.snapshotId));
    if (!pin.publish || !pin.owner) entry.reusable = true;
    const slot = this.#slots.get(name) ?? { unsettled: [], writing: false };
    this.#slots.set(name, slot);
    const claim = { pin, entry, settled: deferred() };
    slot.unsettled.push(claim);
    this.#want(name, slot, claim);
  }

  delete(name: string): void {
    this.#dropUnusable(name);
    const slot = this.#slots.get(name);
    if (!slot) return;
    settleUpTo(slot, slot.unsettled.at(-1));
    this.#want(name, slot, undefined);
  }

  /** Until each claim on the snapshot, or a later one of the same name, is on disk. */
  async awaitStored(snapshotId: string): Promise<void> {
    const claims = [...this.#slots.values()].flatMap(({ unsettled }) => unsettled);
    await Promise.all(claims.filter(({ pin }) => pin.snapshotId === snapshotId).map(({ settled }) => settled.promise));
  }

  /** What is on disk once the write in progress has ended. It may be older than what `find` gives. */
  async nextStored(name: string): Promise<Pin | undefined> {
    const slot = this.#slots.get(name);
    await slot?.unsettled[0]?.settled.promise;
    return slot?.wanted && slot.stored?.pin;
  }

  #want(name: string, slot: Slot, claim: Claim | undefined): void {
    const previous = slot.wanted;
    slot.wanted = claim;
    if (previous) this.snapshots.release(previous.entry);
    void this.#write(name, slot);
  }

  /** A claim that is being saved is seen through, or captures that outpace the disk would never save any. */
  async #write(name: string, slot: Slot): Promise<void> {
    if (slot.writing) return;
    slot.writing = true;
    for (let failures = 0; slot.wanted !== slot.stored;) {
      const claim = slot.wanted;
      let unneeded = claim;
      try {
        if (claim) this.snapshots.use(claim.entry);
        if (await this.#store(name, slot, claim)) {
          unneeded = slot.stored;
          slot.stored = claim;
        }
        settleUpTo(slot, claim);
      } catch (err) {
        this.saveFailures++;
        this.log.error({ err, name }, 'cannot store a pin');
        await sleep(backoffMs(failures++, 200, 5000));
      }
      if (unneeded) this.snapshots.release(unneeded.entry);
    }
    slot.writing = false;
    if (!slot.wanted) this.#slots.delete(name);
  }

  /** False if the claim was given up, or its snapshot lost, while that was still held. */
  async #store(name: string, slot: Slot, claim: Claim | undefined): Promise<boolean> {
    if (!claim) return rm(join(this.folder, name), { force: true }).then(() => true);
    const isLocal = claim.entry.local.promise.then(
      () => true,
      () => false,
    );
    if (await Promise.race([isLocal, claim.settled.promise.then(() => false)])) {
      await writeDurably(join(this.folder, name), wrap('pin', claim.pin));
      return true;
    }
    if (slot.wanted === claim) {
      // The owner is back at its last saved snapshot.
      if (slot.stored) this.snapshots.use(slot.stored.entry);
      this.#want(name, slot, slot.stored);
    }
    return false;
  }
}

function settleUpTo({ unsettled }: Slot, claim: Claim | undefined): void {
  for (const { settled } of claim ? unsettled.splice(0, unsettled.indexOf(claim) + 1) : []) settled.resolve();
}
