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
import type { CaptureJournal, JournalEntry } from './capture-journal.js';
import { captureVm, ifDaemonIsOlder, type NewSnapshot, type Taken } from './capture-vm.js';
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
  readonly fences: Fences;
  readonly crashPoint: CrashPoint;
  readonly log: Logger;
  readonly guestWaitMs: number;
  /** With more than this to copy, a source moves to a new VMM. */
  readonly inPlaceMb: number;
}

function pinsOf({ sandboxId, operationId, placement, childIds, named, stepPin }: CaptureCall, takenAt: number) {
  const pin: Pin = { snapshotId: operationId, takenAt, publish: true };
  const { epoch, generation } = placement;
  const childPin = { ...pin, owner: { epoch: 1, generation, parentId: sandboxId } };
  return Object.fromEntries<Pin>([
    [stepPin ?? sandboxPin(sandboxId), { ...pin, owner: { epoch, generation } }],
    ...childIds.map((childId) => [sandboxPin(childId), childPin] as const),
    ...(named ? [[namedPin(operationId), pin] as const] : []),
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
        ? { entry: begun, taken: await this.#retake(begun) }
        : await this.#queueAndTake(call);
      if (answersEarly) {
        const { takenAt } = taken;
        early.resolve({ snapshot: { snapshotId: call.operationId, hostId, takenAt }, sourceRuns: true, children: [] });
      }
      const outcome = await this.#restoreAll(entry, taken);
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

  /** A new capture waits for room for its holder, and is in the journal before its VM is touched. */
  async #queueAndTake(call: CaptureCall): Promise<{ entry: JournalEntry; taken: Taken }> {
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
      const entry = this.#begin(call);
      const taken = await this.#take(entry);
      if (taken.inPlace) release();
      else void storage.call('awaitLocal', call.operationId).catch(ignore).then(release);
      return { entry, taken };
    } catch (error) {
      release();
      throw error;
    }
  }

  #begin(call: CaptureCall): JournalEntry {
    const { journal, instance, crashPoint } = this.parts;
    const entry: JournalEntry = { format: 1, call, source: this.#source(call).vm, instance };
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
  async #retake(entry: JournalEntry): Promise<Taken> {
    const { storage, sandboxes } = this.parts;
    const taken = await storage.call('describe', entry.call.operationId);
    if (!taken) return this.#take(entry);
    // A VM that is still attached was resumed before the commit.
    const sandbox = sandboxes.find(entry.call.sandboxId);
    const inPlace = (await storage.call('status')).vmIds.includes(entry.source.vmId);
    if (inPlace && sandbox) sandboxes.connect(sandbox);
    return { takenAt: taken.takenAt, inPlace };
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
      snapshot: { snapshotId: entry.call.operationId, hostId: this.parts.hostId, takenAt },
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

  #startChild({ call, source }: JournalEntry, sandboxId: string): Promise<ForkedChild> {
    const { sandboxes, starter, storage, crashPoint } = this.parts;
    return sandboxes.mutex.run(sandboxId, async () => {
      try {
        const own = { sandboxId, placement: { ...call.placement, epoch: 1 }, egress: call.egress, egressSequence: 0 };
        await starter.run({ ...source.tenant, ...own }, call.operationId, {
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
