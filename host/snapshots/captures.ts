import { Semaphore } from 'async-mutex';
import { deferred, ignore, within } from '../../domain/async.js';
import { CoppiceError, hasType, messageOf, problemOf } from '../../domain/errors.js';
import type { CaptureCall, CaptureOutcome } from '../../domain/sandbox/host-calls.js';
import { limits } from '../../domain/limits.js';
import type { Logger } from '../../domain/process/log.js';
import { stageTimer, timed } from '../../domain/process/metrics.js';
import type { ForkedChild } from '../../domain/sandbox/sandbox.js';
import type { StorageClient } from '../../storage/daemon/client.js';
import { namedPin, type Pin, sandboxPin } from '../../storage/daemon/protocol.js';
import type { CrashPoint } from '../crash-points.js';
import type { Fences } from '../sandboxes/fences.js';
import { type CaptureJournal, type JournalEntry, snapshotIdOf } from './capture-journal.js';
import { captureVm, ifDaemonIsOlder, type NewSnapshot, type Taken } from './capture-vm.js';
import { hintedPin, type HintedSnapshots } from './hinted-snapshots.js';
import type { LiveSandbox } from '../sandboxes/live-sandbox.js';
import type { Sandboxes } from '../sandboxes/sandboxes.js';
import type { Starter } from '../sandboxes/starter.js';
import type { VmRecord, Vms } from '../vmm/vms.js';

/** A guest that has waited longer for its turn is checked again. */
const healthLastsMs = 1000;
/** The requests to a VMM that a freeze and a thaw can take together. It matters only if the worker dies between them. */
const maxFreezeWaits = 4;

export interface CapturesParts {
  readonly hostId: string;
  readonly instance: string;
  readonly sandboxes: Sandboxes;
  readonly starter: Starter;
  readonly vms: Vms;
  readonly storage: StorageClient;
  readonly journal: CaptureJournal;
  readonly hintedSnapshots: HintedSnapshots;
  readonly fences: Fences;
  readonly crashPoint: CrashPoint;
  readonly log: Logger;
  readonly guestWaitMs: number;
  /** With more than this to copy, a source moves to a new VMM. */
  readonly inPlaceMb: number;
}

interface Committed {
  readonly entry: JournalEntry;
  readonly taken: Taken;
}

function pinsOf(call: CaptureCall, takenAt: number, snapshotId = call.operationId) {
  const { sandboxId, placement, childIds, named, stepPin, isHinted } = call;
  const pin: Pin = { snapshotId, takenAt, publish: true };
  const ownName = isHinted ? hintedPin(sandboxId) : sandboxPin(sandboxId);
  const { epoch, generation } = placement;
  const childPin = { ...pin, owner: { epoch: 1, generation, parentId: sandboxId } };
  return Object.fromEntries<Pin>([
    [stepPin ?? ownName, { ...pin, owner: { epoch, generation } }],
    ...childIds.map((childId) => [sandboxPin(childId), childPin] as const),
    ...(named ? [[namedPin(snapshotId), pin] as const] : []),
  ]);
}

/**
 * Pause, snapshot and fork are one operation, whose steps capture-vm.ts lists. This class makes it safe to repeat and
 * to interrupt: before the commit a failure thaws the VM, and after it the work only goes forward.
 */
export class Captures {
  /** The daemon counts a holder only once it is made, which would let in any number of captures that come together. */
  readonly #holderSlots = new Semaphore(limits.holdersPerHost);

  constructor(private readonly parts: CapturesParts) {
    parts.sandboxes.on('removed', parts.journal.deleteAllOf.bind(parts.journal));
  }

  /** After a worker's start: takes over the VMs, and finishes each capture that was cut short. */
  async recover(): Promise<void> {
    const { vms, sandboxes, journal, instance, log } = this.parts;
    for (const [sandboxId, cause] of journal.unreadable) log.error({ sandboxId, cause }, 'cannot read a journal entry');
    const { whole, dead } = await vms.survey();
    for (const entry of journal.unfinished()) {
      if (entry.instance !== instance) journal.delete(entry.call);
    }
    for (const vm of dead) sandboxes.noteLoss(vm.tenant.sandboxId, 'its VMM or the storage daemon died');
    for (const vm of whole) {
      const sandbox = sandboxes.adopt(vm);
      const entry = journal.unfinished().find(({ call }) => call.sandboxId === vm.tenant.sandboxId);
      if (!sandbox) await vms.remove(vm.vmId);
      else if (journal.unreadable.has(vm.tenant.sandboxId)) await this.#thaw(sandbox);
      else if (entry?.source.vmId !== vm.vmId) sandboxes.connect(sandbox);
    }
    for (const { call } of journal.unfinished()) {
      this.run(call).catch((err: unknown) => {
        log.warn({ err, sandboxId: call.sandboxId }, 'cannot finish an interrupted capture');
      });
    }
  }

  /** For a VM that may have been frozen for a capture of which nothing more is known. */
  async #thaw(sandbox: LiveSandbox): Promise<void> {
    const { vms, sandboxes } = this.parts;
    try {
      await vms.driver.thaw(vms.handle(sandbox.vm.vmId, sandbox.machine));
      sandboxes.connect(sandbox);
    } catch (error) {
      sandboxes.lose(sandbox, `its VMM failed during a capture (${messageOf(error)})`);
    }
  }

  /**
   * Takes the snapshot, restores whoever should run, and notes the outcome. A repeat goes on from where the journal is.
   * With no children to report on, it answers at the commit. A source that then fails to come back is a lost VM.
   */
  run(call: CaptureCall): Promise<CaptureOutcome> {
    const { sandboxes, journal, crashPoint, hostId } = this.parts;
    const early = deferred<CaptureOutcome>();
    const answersEarly = call.source === 'runs on' && call.childIds.length === 0;
    const whole = sandboxes.mutex.run(call.sandboxId, async () => {
      const last = journal.find(call);
      if (last && last.call.sequence > call.sequence) {
        throw new CoppiceError('StaleEpoch', `Operation ${call.operationId} has been overtaken`);
      }
      const begun = last?.call.operationId === call.operationId ? last : undefined;
      if (begun?.outcome) return begun.outcome;
      const { entry, taken } = begun
        ? await this.#retake(begun)
        : ((await this.#adoptHinted(call)) ?? (await this.#queueAndTake(call)));
      if (answersEarly) {
        const { takenAt } = taken;
        early.resolve({ snapshot: { snapshotId: call.operationId, hostId, takenAt }, sourceRuns: true, children: [] });
      }
      const outcome = await this.#restoreAll(entry, taken);
      // Its hint must not cost a source what the fork itself would have saved.
      if (call.isHinted && !outcome.sourceRuns) await this.#pin({ ...call, isHinted: undefined }, taken.takenAt);
      if (answersEarly && !outcome.sourceRuns) sandboxes.emit('lost', call.sandboxId);
      crashPoint('capture-restored');
      journal.finish(entry, outcome);
      crashPoint('capture-done');
      for (const name of Object.keys(pinsOf(call, 0))) sandboxes.emit('pinned', name);
      return outcome;
    });
    return Promise.race([early.promise, whole]);
  }

  #source({ sandboxId, placement }: CaptureCall): LiveSandbox {
    const sandbox = this.parts.sandboxes.find(sandboxId);
    if (sandbox?.placement.epoch === placement.epoch) return sandbox;
    throw new CoppiceError('VmLost', `The VM of sandbox ${sandboxId} is gone`);
  }

  async #pin(call: CaptureCall, takenAt: number, snapshotId?: string): Promise<void> {
    const pins = Object.entries(pinsOf(call, takenAt, snapshotId));
    await Promise.all(pins.map(([name, pin]) => this.parts.storage.call('pin', name, pin)));
  }

  /** The pins come first, as at any commit. Until the journal has the entry, a repeat only makes them again. */
  async #adoptHinted(call: CaptureCall): Promise<Committed | undefined> {
    const { sandboxes, hintedSnapshots } = this.parts;
    const hinted = await hintedSnapshots.findFor(call);
    if (!hinted) return undefined;
    sandboxes.checkPlacement(call);
    const { vm } = this.#source(call);
    await Promise.all([this.#pin(call, hinted.takenAt, hinted.snapshotId), hintedSnapshots.drop(call.sandboxId)]);
    return { entry: this.#begin(call, vm, hinted.snapshotId), taken: { takenAt: hinted.takenAt, inPlace: true } };
  }

  /** A new capture waits for room for its holder, and is in the journal before its VM is touched. */
  async #queueAndTake(call: CaptureCall): Promise<Committed> {
    const { sandboxes, storage, guestWaitMs } = this.parts;
    sandboxes.checkPlacement(call);
    // First, so that a guest that hangs keeps nobody else waiting. One that keeps only its disk leaves no holder.
    await this.#prepareGuest(call);
    const holderSlot = call.diskOnly ? undefined : this.#holderSlots.acquire();
    const release = (): void => void holderSlot?.then(([, free]) => free());
    try {
      const room = holderSlot?.then(() => storage.call('awaitHolderRoom'));
      const queuedAt = Date.now();
      if (room) await within(guestWaitMs, 'Saving earlier snapshots', room);
      if (Date.now() - queuedAt > healthLastsMs) await this.#prepareGuest(call);
      await storage.call('flushDisk', this.#source(call).vm.vmId).catch(ifDaemonIsOlder);
      sandboxes.checkPlacement(call);
      const entry = this.#begin(call, this.#source(call).vm);
      const taken = await this.#take(entry);
      if (taken.inPlace) release();
      else void storage.call('awaitLocal', call.operationId).catch(ignore).then(release);
      return { entry, taken };
    } catch (error) {
      release();
      throw error;
    }
  }

  #begin(call: CaptureCall, source: VmRecord, adoptedId?: string): JournalEntry {
    const { journal, instance, crashPoint } = this.parts;
    const entry: JournalEntry = { format: 1, call, source, instance, adoptedId };
    journal.write(entry);
    crashPoint('capture-begun');
    return entry;
  }

  /** A full capture needs nothing of the guest, and so works on one that hangs. */
  async #prepareGuest(call: CaptureCall): Promise<void> {
    const { guest } = this.#source(call);
    const { guestWaitMs } = this.parts;
    if (call.diskOnly) await within(guestWaitMs, "Writing out the guest's files", guest.agent('sync'));
    else if (call.requireHealthyGuest) await within(guestWaitMs / 6, "The guest's answer", guest.files.diskUsage());
  }

  /** After a restart of the worker, the daemon may have the snapshot already. */
  async #retake(begun: JournalEntry): Promise<Committed> {
    const { storage, sandboxes } = this.parts;
    const taken = await storage.call('describe', snapshotIdOf(begun));
    if (!taken) {
      const entry = begun.adoptedId ? this.#begin(begun.call, begun.source) : begun;
      return { entry, taken: await this.#take(entry) };
    }
    // A VM that is still attached was resumed before the commit.
    const sandbox = sandboxes.find(begun.call.sandboxId);
    const inPlace = begun.adoptedId !== undefined || (await storage.call('status')).vmIds.includes(begun.source.vmId);
    if (inPlace && sandbox) sandboxes.connect(sandbox);
    return { entry: begun, taken: { takenAt: taken.takenAt, inPlace } };
  }

  async #take({ call, source }: JournalEntry): Promise<Taken> {
    const { storage, journal, crashPoint, guestWaitMs, inPlaceMb } = this.parts;
    let sandbox: LiveSandbox | undefined;
    try {
      sandbox = this.#source(call);
      if (sandbox.vm.vmId !== source.vmId) throw new CoppiceError('VmLost', 'The snapshot was lost while it was held');
      const [checkpoint] = await Promise.all([
        storage.call('findPin', call.stepPin ?? sandboxPin(call.sandboxId)),
        storage.call('expectFreeze', source.vmId, maxFreezeWaits * guestWaitMs).catch(ifDaemonIsOlder),
      ]);
      sandbox.onRunning = stageTimer('standstill');
      const vm = { vmId: source.vmId, machine: source.tenant.machine, guest: sandbox.guest };
      const snapshot: NewSnapshot = {
        snapshotId: call.operationId,
        follows: checkpoint?.takenAt,
        copiesUpToMb: inPlaceMb,
        resume: call.source === 'runs on' ? this.#resume.bind(this, sandbox) : undefined,
        diskOnly: call.diskOnly,
        pinsAt: (takenAt) => pinsOf(call, takenAt),
      };
      return await captureVm(this.parts, vm, snapshot, { timed, crashPoint });
    } catch (error) {
      try {
        if (sandbox) await this.#undoFreeze(sandbox, source, error);
      } finally {
        journal.delete(call);
        storage.call('expectFreeze', source.vmId, 0).catch(ignore);
      }
      throw error;
    }
  }

  async #resume(sandbox: LiveSandbox): Promise<void> {
    const { sandboxes, vms } = this.parts;
    await vms.driver.resume(vms.handle(sandbox.vm.vmId, sandbox.machine));
    sandbox.onRunning();
    sandboxes.connect(sandbox);
  }

  async #undoFreeze(sandbox: LiveSandbox, source: VmRecord, cause: unknown): Promise<void> {
    const { sandboxes, vms } = this.parts;
    try {
      await vms.driver.thaw(vms.handle(source.vmId, source.tenant.machine));
      sandboxes.connect(sandbox);
    } catch {
      sandboxes.lose(sandbox, `its VMM failed during a capture (${messageOf(cause)})`);
      throw new CoppiceError('VmLost', `The VM was lost during its capture: ${messageOf(cause)}`);
    }
  }

  async #restoreAll(entry: JournalEntry, { takenAt, inPlace }: Taken): Promise<CaptureOutcome> {
    this.parts.vms.dropDump(entry.source.vmId);
    const [sourceRuns, children] = await Promise.all([
      inPlace || this.#restoreSource(entry),
      Promise.all(entry.call.childIds.map((childId) => this.#startChild(entry, childId))),
    ]);
    return {
      snapshot: { snapshotId: snapshotIdOf(entry), hostId: this.parts.hostId, takenAt },
      sourceRuns,
      children,
    };
  }

  /** A source that was not copied gets a new VMM like any child. That costs the same whatever is dirty, and empties its dirty set. */
  async #restoreSource({ call, source }: JournalEntry): Promise<boolean> {
    const { sandboxes, starter, vms, fences, log } = this.parts;
    const sandbox = sandboxes.all().find(({ sandboxId }) => sandboxId === call.sandboxId);
    if (sandbox?.vm.snapshotId === call.operationId) return true;
    if (call.source === 'runs on') {
      try {
        sandboxes.checkPlacement(call);
        if (sandbox) {
          // In the same network, so that its connections last.
          sandbox.vm = await vms.restore(source.tenant, call.operationId, sandbox.slot);
          sandbox.onRunning();
          sandboxes.connect(sandbox);
        } else {
          await starter.launch(source.tenant, call.operationId);
        }
        return true;
      } catch (err) {
        log.warn({ err, sandboxId: call.sandboxId }, 'cannot restore the source of a capture');
      }
    }
    fences.raise(call.sandboxId, call.placement.epoch);
    if (sandbox) sandboxes.forget(sandbox);
    return false;
  }

  #startChild(entry: JournalEntry, sandboxId: string): Promise<ForkedChild> {
    const { call, source } = entry;
    const { sandboxes, starter, storage, crashPoint } = this.parts;
    return sandboxes.mutex.run(sandboxId, async () => {
      try {
        const own = { sandboxId, placement: { ...call.placement, epoch: 1 }, egress: call.egress, egressSequence: 0 };
        await starter.run({ ...source.tenant, ...own }, snapshotIdOf(entry), {
          learned: sandboxes.find(call.sandboxId)?.slot.learned,
        });
        crashPoint('capture-child-started');
        return { sandboxId, outcome: 'running' };
      } catch (error) {
        if (hasType(error, 'HostFull')) return { sandboxId, outcome: 'spilled' };
        await storage.call('unpin', sandboxPin(sandboxId));
        return { sandboxId, outcome: 'failed', problem: problemOf(error) };
      }
    });
  }
}
