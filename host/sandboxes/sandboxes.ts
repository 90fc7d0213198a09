import { EventEmitter } from 'node:events';
import { availableParallelism } from 'node:os';
import { Semaphore } from 'async-mutex';
import { LRUCache } from 'lru-cache';
import { KeyedMutex, within } from '../../domain/async.js';
import type { Health } from '../../domain/http/envd.js';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import type { Inspection, NetworkCall, Placed, StartCall } from '../../domain/sandbox/host-calls.js';
import type { Keys } from '../../domain/keys.js';
import type { Logger } from '../../domain/process/log.js';
import { timed } from '../../domain/process/metrics.js';
import { guestFaults } from '../../domain/sandbox/faults.js';
import type { StorageClient } from '../../storage/daemon/client.js';
import { sandboxPin } from '../../storage/daemon/protocol.js';
import type { Fetcher } from '../../storage/remote/fetcher.js';
import type { Admission } from './admission.js';
import type { Fences } from './fences.js';
import type { LiveSandbox } from './live-sandbox.js';
import type { Networks } from '../network/networks.js';
import type { Learned, Slot } from '../network/slot.js';
import type { Site } from '../network/site.js';
import type { Spare, Spares } from './spares.js';
import { VisitedSandbox } from './visited-sandbox.js';
import type { HostedSandbox, VmRecord, Vms } from '../vmm/vms.js';

const maxReasonLength = 300;

interface Start {
  /** What its parent's DNS has opened. */
  readonly learned?: Learned;
  readonly isTemplate?: boolean;
}

export interface SandboxesParts {
  readonly hostId: string;
  readonly generation: () => number;
  readonly vms: Vms;
  readonly networks: Networks;
  readonly storage: StorageClient;
  readonly fetcher: Fetcher;
  readonly admission: Admission;
  readonly spares: Spares;
  readonly fences: Fences;
  readonly keys: Keys;
  readonly site: Site;
  readonly log: Logger;
  readonly guestWaitMs: number;
}

/** The sandboxes of one host. Work on each takes turns, and every call may be repeated. */
export class Sandboxes extends EventEmitter<{ lost: [sandboxId: string]; pinned: [name: string]; removed: [string] }> {
  readonly mutex = new KeyedMutex();
  readonly #live = new Map<string, VisitedSandbox>();
  readonly #lossReasons = new LRUCache<string, string>({ max: 4096 });
  /** More at once would only make each of them late. */
  readonly #starts = new Semaphore(2 * availableParallelism());

  constructor(private readonly parts: SandboxesParts) {
    super();
  }

  find(sandboxId: string): VisitedSandbox | undefined {
    const sandbox = this.#live.get(sandboxId);
    return sandbox?.isClosed ? undefined : sandbox;
  }

  all(): LiveSandbox[] {
    return [...this.#live.values()];
  }

  checkPlacement({ sandboxId, placement }: Placed): void {
    if (placement.generation !== this.parts.generation()) {
      throw new CoppiceError('HostLost', `Host ${this.parts.hostId} has lost its lease or restarted`);
    }
    this.parts.fences.check(sandboxId, placement.epoch);
  }

  /** Of an earlier worker. The caller connects it, once it knows that the VM is not in the middle of a capture. */
  adopt(vm: VmRecord): LiveSandbox | undefined {
    const pid = this.parts.vms.pidOf(vm.vmId);
    return pid === undefined ? undefined : this.#enter(vm, this.parts.networks.adopt(pid, vm.tenant.egress));
  }

  /** Restores a VM in a network of its own, and connects to it. */
  async launch(hosted: HostedSandbox, snapshotId: string, { learned, isTemplate }: Start = {}): Promise<LiveSandbox> {
    const { vms, networks, keys, spares } = this.parts;
    // Fails here, before there is a VM, if the secret is wrong.
    keys.unseal(hosted.defaults.environment);
    spares.postpone();
    const spare = isTemplate ? spares.take(snapshotId, hosted) : undefined;
    if (spare) return this.#takeOver(spare, hosted, snapshotId);
    const slot = await timed('network', networks.take(hosted.egress, learned));
    const vm = await vms.restore(hosted, snapshotId, slot).catch((error: unknown) => {
      slot.close();
      throw error;
    });
    const sandbox = this.#enter(vm, slot);
    this.connect(sandbox);
    return sandbox;
  }

  async #takeOver({ vmId, slot }: Spare, hosted: HostedSandbox, snapshotId: string): Promise<LiveSandbox> {
    const { vms } = this.parts;
    const vm: VmRecord = { format: 1, vmId, snapshotId, tenant: hosted };
    try {
      await timed('network', slot.setRules(hosted.egress));
      this.checkPlacement(hosted);
      // Before the record, with which a restarted worker would adopt it and leave it stopped.
      vms.signal(vmId, 'SIGCONT');
      vms.writeRecord(vm);
    } catch (error) {
      slot.close();
      await vms.remove(vmId);
      throw error;
    }
    const sandbox = this.#enter(vm, slot);
    sandbox.note('Started in a spare VM');
    this.connect(sandbox);
    return sandbox;
  }

  #enter(vm: VmRecord, slot: Slot): LiveSandbox {
    const sandbox = new VisitedSandbox(vm, slot, this.parts.keys, this.parts.site);
    this.#live.set(vm.tenant.sandboxId, sandbox);
    this.parts.admission.keep(vm.tenant.sandboxId, vm.tenant.machine.memoryMb);
    return sandbox;
  }

  connect(sandbox: LiveSandbox): void {
    sandbox.guest.attach(
      this.parts.vms.linkTarget(sandbox.vm.vmId, sandbox.machine, () => {
        this.lose(sandbox, 'its VMM exited');
      }),
    );
  }

  noteLoss(sandboxId: string, reason: string): void {
    this.parts.log.warn({ sandboxId, reason }, 'a VM is lost');
    this.#lossReasons.set(sandboxId, reason);
  }

  async #withLastWords({ vm }: LiveSandbox, reason: string): Promise<string> {
    const lastWords = await this.parts.vms.lastWords(vm.vmId);
    return lastWords ? `${reason} (${lastWords.slice(-maxReasonLength)})` : reason;
  }

  lose(sandbox: LiveSandbox, reason: string): void {
    if (sandbox.isClosed) return;
    const { sandboxId, placement } = sandbox;
    this.parts.fences.raise(sandboxId, placement.epoch);
    sandbox.close(new CoppiceError('VmLost', `The VM was lost: ${reason}`));
    this.mutex
      .run(sandboxId, async () => {
        this.noteLoss(sandboxId, await this.#withLastWords(sandbox, reason));
        await this.discard(sandbox);
      })
      .then(
        () => this.emit('lost', sandboxId),
        (err: unknown) => {
          this.parts.log.error({ err, sandboxId }, 'cannot remove a lost VM');
        },
      );
  }

  /** Takes the sandbox off the table and leaves its VMM alone, for when that has become a holder. */
  forget(sandbox: LiveSandbox): boolean {
    const { sandboxId } = sandbox;
    sandbox.close(new CoppiceError('SandboxNotFound', `Sandbox ${sandboxId} has stopped running`));
    if (this.#live.get(sandboxId) !== sandbox) return false;
    this.parts.admission.release(sandboxId);
    return this.#live.delete(sandboxId);
  }

  async discard(sandbox: LiveSandbox | undefined): Promise<void> {
    if (sandbox && this.forget(sandbox)) await this.parts.vms.remove(sandbox.vm.vmId);
  }

  start(call: StartCall): Promise<void> {
    const { snapshot, isCheckpoint, isFromSnapshot, ...hosted } = call;
    const { sandboxId, placement } = hosted;
    const { storage, fetcher, fences } = this.parts;
    return this.mutex.run(sandboxId, async () => {
      this.checkPlacement(call);
      await fetcher
        .withSnapshot(snapshot.snapshotId, async () => {
          fences.raise(sandboxId, placement.epoch - 1);
          await this.run(hosted, snapshot.snapshotId, { isTemplate: !isCheckpoint && !isFromSnapshot });
          // Only now: a start that fails must leave the sandbox's last checkpoint as it was.
          const owner = { epoch: placement.epoch, generation: placement.generation };
          const { snapshotId, takenAt } = snapshot;
          await storage.call('pin', sandboxPin(sandboxId), { snapshotId, takenAt, publish: isCheckpoint, owner });
        })
        .catch((error: unknown) => {
          // The workflow now moves on, so a late repeat of this call must not start a second copy.
          if (!this.find(sandboxId)) fences.raise(sandboxId, placement.epoch);
          throw error;
        });
      this.emit('pinned', sandboxPin(sandboxId));
    });
  }

  /** Restores a VM unless that epoch has one, and waits for its guest. The caller must have the sandbox's turn. */
  async run(hosted: HostedSandbox, snapshotId: string, start?: Start): Promise<void> {
    const { sandboxId, placement, machine } = hosted;
    const { admission, guestWaitMs } = this.parts;
    this.checkPlacement(hosted);
    admission.admit(sandboxId, machine.memoryMb);
    if (this.find(sandboxId)?.placement.epoch !== placement.epoch) {
      const discarding = this.discard(this.#live.get(sandboxId));
      // A VM that replaces another inherits its room.
      admission.keep(sandboxId, machine.memoryMb);
      await discarding;
    }
    try {
      const sandbox = await this.#launchInTurn(hosted, snapshotId, start);
      const { guest, vm } = sandbox;
      this.checkPlacement(hosted);
      // It is freshened while the answer travels through Temporal. Requests wait for that.
      await within((vm.wasBooted ? 4 : 1) * guestWaitMs, guestFaults.silentAtStart, guest.greeted).catch(
        async (error: unknown) => {
          const reason = messageOf(error);
          throw new CoppiceError('VmFailed', sandbox.isClosed ? await this.#withLastWords(sandbox, reason) : reason);
        },
      );
    } catch (error) {
      await this.discard(this.#live.get(sandboxId));
      admission.release(sandboxId);
      throw error;
    }
  }

  async #launchInTurn(hosted: HostedSandbox, snapshotId: string, start?: Start): Promise<LiveSandbox> {
    const [, release] = await this.#starts.acquire();
    try {
      this.checkPlacement(hosted);
      const sandbox = this.find(hosted.sandboxId) ?? (await this.launch(hosted, snapshotId, start));
      const waking = timed('wake', sandbox.guest.ready).catch((error: unknown) =>
        this.lose(sandbox, `${guestFaults.broken}: ${messageOf(error)}`),
      );
      // A guest that hangs, or waits for the store, must not keep others from starting.
      void within(this.parts.guestWaitMs / 30, 'Waking', waking).then(release, release);
      return sandbox;
    } catch (error) {
      release();
      throw error;
    }
  }

  /** Runs `pause` unless a client is using the sandbox, or has within `idleMs`. */
  async ifIdle<Value>(sandboxId: string, idleMs: number, pause: () => Promise<Value>): Promise<Value> {
    // In turn, so that a repeat is not refused while the first call is pausing it.
    const sandbox = await this.mutex.run(sandboxId, () => Promise.resolve(this.find(sandboxId)));
    if (!sandbox) return pause();
    if (sandbox.idleMs < idleMs) throw new CoppiceError('WrongState', `Sandbox ${sandboxId} is in use`);
    sandbox.isFallingAsleep = true;
    try {
      return await pause();
    } finally {
      sandbox.isFallingAsleep = false;
    }
  }

  async healthOf(sandboxId: string): Promise<Health | undefined> {
    const { storage, guestWaitMs } = this.parts;
    const sandbox = this.find(sandboxId);
    if (sandbox && (await storage.call('isOverQuota', sandbox.vm.vmId))) return 'host disk full';
    return sandbox?.health.read(guestWaitMs / 15);
  }

  setNetwork({ sandboxId, placement, egress, sequence }: NetworkCall): Promise<void> {
    return this.mutex.run(sandboxId, async () => {
      const sandbox = this.find(sandboxId);
      if (sandbox?.placement.epoch !== placement.epoch) {
        throw new CoppiceError('VmLost', `The VM of sandbox ${sandboxId} is gone`);
      }
      if (sequence < (sandbox.vm.tenant.egressSequence ?? 0)) return;
      await sandbox.slot.setRules(egress);
      sandbox.vm = { ...sandbox.vm, tenant: { ...sandbox.vm.tenant, egress, egressSequence: sequence } };
      this.parts.vms.writeRecord(sandbox.vm);
    });
  }

  /** Removes the VM and the checkpoint of every epoch up to `epoch`, and cuts short any work on them. */
  async remove(sandboxId: string, epoch = Infinity): Promise<void> {
    const { fences, storage } = this.parts;
    const doomed = (): LiveSandbox | undefined => {
      const sandbox = this.#live.get(sandboxId);
      return sandbox && sandbox.placement.epoch <= epoch ? sandbox : undefined;
    };
    fences.raise(sandboxId, epoch);
    doomed()?.close(new CoppiceError('SandboxNotFound', `Sandbox ${sandboxId} was killed`));
    await this.mutex.run(sandboxId, async () => {
      await this.discard(doomed());
      const pin = await storage.call('findPin', sandboxPin(sandboxId));
      if ((pin?.owner?.epoch ?? 0) > epoch) return;
      await storage.call('unpin', sandboxPin(sandboxId));
      this.emit('removed', sandboxId);
    });
  }

  /** If the VM is not running, this also makes sure that its epoch never will be. */
  inspect({ sandboxId, placement }: Placed): Promise<Inspection> {
    const { hostId, vms, fences, storage } = this.parts;
    return this.mutex.run(sandboxId, async () => {
      const sandbox = this.find(sandboxId);
      const running = sandbox?.placement.epoch === placement.epoch && vms.isAlive(sandbox.vm.vmId);
      if (!running) fences.raise(sandboxId, placement.epoch);
      const pin = await storage.call('findPin', sandboxPin(sandboxId));
      return {
        running,
        reason: this.#lossReasons.get(sandboxId) ?? `host ${hostId} no longer has its VM`,
        checkpoint: pin?.publish ? { snapshotId: pin.snapshotId, takenAt: pin.takenAt, hostId } : undefined,
      };
    });
  }
}
