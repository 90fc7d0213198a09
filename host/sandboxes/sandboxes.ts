import { EventEmitter } from 'node:events';
import { LRUCache } from 'lru-cache';
import { KeyedMutex } from '../../domain/async.js';
import type { Health } from '../../domain/http/envd.js';
import { CoppiceError } from '../../domain/errors.js';
import type { Inspection, NetworkCall, Placed } from '../../domain/sandbox/host-calls.js';
import type { Logger } from '../../domain/process/log.js';
import type { StorageClient } from '../../storage/daemon/client.js';
import { sandboxPin } from '../../storage/daemon/protocol.js';
import type { Admission } from './admission.js';
import type { Fences } from './fences.js';
import type { LiveSandbox, LiveSandboxParts } from './live-sandbox.js';
import type { Networks } from '../network/networks.js';
import type { Slot } from '../network/slot.js';
import { VisitedSandbox } from './visited-sandbox.js';
import type { VmRecord, Vms } from '../vmm/vms.js';

const maxReasonLength = 300;

export interface SandboxesParts extends LiveSandboxParts {
  readonly hostId: string;
  readonly hostGeneration: () => number;
  readonly vms: Vms;
  readonly networks: Networks;
  readonly storage: StorageClient;
  readonly admission: Admission;
  readonly fences: Fences;
  readonly log: Logger;
  readonly guestWaitMs: number;
}

/** The table of one host's sandboxes, which `Starter` adds to. Every call may be repeated. */
export class Sandboxes extends EventEmitter<{ lost: [sandboxId: string]; pinned: [name: string]; removed: [string] }> {
  /** By sandbox id, so that work on each takes turns. */
  readonly mutex = new KeyedMutex();
  readonly #live = new Map<string, VisitedSandbox>();
  readonly #lossReasons = new LRUCache<string, string>({ max: 4096 });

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
    if (placement.generation !== this.parts.hostGeneration()) {
      throw new CoppiceError('HostLost', `Host ${this.parts.hostId} has lost its lease or restarted`);
    }
    this.parts.fences.check(sandboxId, placement.epoch);
  }

  /** Of an earlier worker. The caller connects it, once it knows that the VM is not in the middle of a capture. */
  adopt(vm: VmRecord): LiveSandbox | undefined {
    const pid = this.parts.vms.pidOf(vm.vmId);
    return pid === undefined ? undefined : this.enter(vm, this.parts.networks.adopt(pid, vm.tenant.egress));
  }

  /** Puts a VM in the table. */
  enter(vm: VmRecord, slot: Slot): LiveSandbox {
    const sandbox = new VisitedSandbox(vm, slot, this.parts);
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

  async withLastWords({ vm }: LiveSandbox, reason: string): Promise<string> {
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
        this.noteLoss(sandboxId, await this.withLastWords(sandbox, reason));
        await this.#discard(sandbox);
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

  async #discard(sandbox: LiveSandbox | undefined): Promise<void> {
    if (sandbox && this.forget(sandbox)) await this.parts.vms.remove(sandbox.vm.vmId);
  }

  /** Of whichever epoch, and even if it is closed. */
  discardAnyVm(sandboxId: string): Promise<void> {
    return this.#discard(this.#live.get(sandboxId));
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
      await sandbox.setRules(egress);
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
      await this.#discard(doomed());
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
