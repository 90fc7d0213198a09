import { Semaphore } from 'async-mutex';
import { deferred, ignore, within } from '../../domain/async.js';
import { CoppiceError, hasType, messageOf } from '../../domain/errors.js';
import type { CaptureCall, CaptureOutcome } from '../../domain/sandbox/host-calls.js';
import { limits } from '../../domain/limits.js';
import { stageTimer, timed } from '../../domain/process/metrics.js';
import { namedPin, type Pin, sandboxPin } from '../../storage/daemon/protocol.js';
import { type CaptureJournal, type JournalEntry, snapshotIdOf } from './capture-journal.js';
import { restoreAll, type RestoreParts } from './capture-restores.js';
import { captureVm, ifDaemonIsOlder, mayBeCopied, type NewSnapshot, type Taken, tooDirtyToCopy } from './capture-vm.js';
import { hintedPin, type HintedSnapshots } from './hinted-snapshots.js';
import type { LiveSandbox } from '../sandboxes/live-sandbox.js';
import type { VmRecord } from '../vmm/vms.js';

/** A guest that has waited longer for its turn is checked again. */
const healthLastsMs = 1000;
/** The requests to a VMM that a freeze and a thaw can take together. It matters only if the worker dies between them. */
const maxFreezeWaits = 4;

export interface CapturesParts extends RestoreParts {
  readonly instance: string;
  readonly journal: CaptureJournal;
  readonly hintedSnapshots: HintedSnapshots;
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
  /** For hints, and for those that find no holder slot free. Each has its copy in memory for a moment. */
  readonly #copySlots = new Semaphore(limits.holdersPerHost);

  constructor(private readonly parts: CapturesParts) {
    parts.sandboxes.on('removed', parts.journal.deleteAllOf.bind(parts.journal));
  }

  /** After a worker's start: takes over the VMs, and finishes each capture that was cut short. */
  async recover(): Promise<void> {
    const { vms, sandboxes, journal, fences, instance, log } = this.parts;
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
      // It may have run on after the commit, so a restore in the same epoch would be a rollback that nobody is told of.
      const hasDied = dead.some(({ tenant }) => tenant.sandboxId === call.sandboxId);
      if (hasDied && !sandboxes.find(call.sandboxId)) fences.raise(call.sandboxId, call.placement.epoch);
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
      const outcome = await restoreAll(this.parts, entry, taken);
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
    return { entry: this.#begin(call, vm, hinted.snapshotId), taken: { takenAt: hinted.takenAt, hasRunOn: true } };
  }

  /** A new capture waits for room for its holder, and is in the journal before its VM is touched. */
  async #queueAndTake(call: CaptureCall): Promise<Committed> {
    const { sandboxes, storage, guestWaitMs } = this.parts;
    sandboxes.checkPlacement(call);
    // First, so that a guest that hangs keeps nobody else waiting. One that keeps only its disk leaves no holder.
    await this.#prepareGuest(call);
    // A source that must move is left to the fork itself, which restores it beside the children and not before them.
    if (call.isHinted) return this.#copySlots.runExclusive(() => this.#beginAndTake(call, true));
    if (call.source === 'runs on' && this.#holderSlots.isLocked()) {
      const copied = await this.#copySlots.runExclusive(() => this.#takeIfLittleIsDirty(call));
      if (copied) return copied;
    }
    // What a caller has asked for goes before the checkpoints of steps.
    const priority = call.stepPin === undefined ? 1 : 0;
    const holderSlot = call.diskOnly ? undefined : this.#holderSlots.acquire(1, priority);
    const release = (): void => void holderSlot?.then(([, free]) => free());
    try {
      const room = holderSlot?.then(() => storage.call('awaitHolderRoom'));
      const queuedAt = Date.now();
      if (room) await within(guestWaitMs, 'Saving earlier snapshots', room);
      if (Date.now() - queuedAt > healthLastsMs) await this.#prepareGuest(call);
      const committed = await this.#beginAndTake(call);
      if (committed.taken.hasRunOn) release();
      else void storage.call('awaitLocal', call.operationId).catch(ignore).then(release);
      return committed;
    } catch (error) {
      release();
      throw error;
    }
  }

  /** A capture in place leaves no holder, so it need not wait for those of others. */
  async #takeIfLittleIsDirty(call: CaptureCall): Promise<Committed | undefined> {
    try {
      return await this.#beginAndTake(call, true);
    } catch (error) {
      if (hasType(error, 'Busy')) return undefined;
      throw error;
    }
  }

  async #beginAndTake(call: CaptureCall, onlyByCopy = false): Promise<Committed> {
    const { sandboxes, storage, vms, inPlaceMb } = this.parts;
    const { vmId } = this.#source(call).vm;
    if (onlyByCopy && !mayBeCopied(vms.pidOf(vmId), inPlaceMb)) throw tooDirtyToCopy();
    await storage.call('flushDisk', vmId).catch(ifDaemonIsOlder);
    sandboxes.checkPlacement(call);
    const entry = this.#begin(call, this.#source(call).vm);
    return { entry, taken: await this.#take(entry, onlyByCopy) };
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
    const { storage, sandboxes, fences } = this.parts;
    const taken = await storage.call('describe', snapshotIdOf(begun));
    if (!taken) {
      const entry = begun.adoptedId ? this.#begin(begun.call, begun.source) : begun;
      return { entry, taken: await this.#take(entry, entry.call.isHinted) };
    }
    // A holder is never adopted, so a VM that the sandbox has was resumed before the commit, or started after it.
    const sandbox = sandboxes.find(begun.call.sandboxId);
    if (sandbox?.vm.vmId === begun.source.vmId) sandboxes.connect(sandbox);
    // To the capture, one that has died since has run on. The reconciler reports its loss.
    const { sandboxId, placement, source } = begun.call;
    const hasDied = source === 'runs on' && fences.isOver(sandboxId, placement.epoch);
    const hasRunOn = sandbox !== undefined || begun.adoptedId !== undefined || hasDied;
    return { entry: begun, taken: { takenAt: taken.takenAt, hasRunOn } };
  }

  async #take({ call, source }: JournalEntry, onlyByCopy = false): Promise<Taken> {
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
        onlyByCopy,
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
}
