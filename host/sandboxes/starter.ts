import { availableParallelism } from 'node:os';
import { Semaphore } from 'async-mutex';
import { within } from '../../domain/async.js';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import type { Keys } from '../../domain/keys.js';
import { timed } from '../../domain/process/metrics.js';
import { guestFaults } from '../../domain/sandbox/faults.js';
import type { StartCall } from '../../domain/sandbox/host-calls.js';
import type { StorageClient } from '../../storage/daemon/client.js';
import { sandboxPin } from '../../storage/daemon/protocol.js';
import type { Fetcher } from '../../storage/remote/fetcher.js';
import type { Learned } from '../network/slot.js';
import type { LoadedVm, Loader } from '../vmm/loader.js';
import type { HostedSandbox, VmRecord, Vms } from '../vmm/vms.js';
import type { Admission } from './admission.js';
import type { Fences } from './fences.js';
import type { HintedVms } from './hinted-vms.js';
import type { LiveSandbox } from './live-sandbox.js';
import type { Sandboxes } from './sandboxes.js';
import type { Spare, Spares } from './spares.js';

interface Start {
  /** What its parent's DNS has opened. */
  readonly learned?: Learned;
  readonly isTemplate?: boolean;
  /** It is the sandbox's first, which fails if its volumes cannot be mounted. */
  readonly isFirst?: boolean;
}

type StoppedVm = { readonly spare: Spare } | { readonly loaded: LoadedVm; readonly wasHinted?: true };

export interface StarterParts {
  readonly vms: Vms;
  readonly loader: Loader;
  readonly storage: StorageClient;
  readonly fetcher: Fetcher;
  readonly admission: Admission;
  readonly spares: Spares;
  readonly hintedVms: HintedVms;
  readonly fences: Fences;
  readonly keys: Keys;
  readonly guestWaitMs: number;
}

/** Starts a sandbox from a snapshot: at a create, a resume or a recovery, and for each child of a fork. */
export class Starter {
  /** A load mostly waits, for the VMM and the daemon. */
  readonly #loads = new Semaphore(16 * availableParallelism());
  /** More at once would only make each of them late. */
  readonly #wakes = new Semaphore(2 * availableParallelism());

  constructor(
    private readonly sandboxes: Sandboxes,
    private readonly parts: StarterParts,
  ) {}

  /** Fetches the snapshot, runs it, and pins it as the sandbox's last checkpoint. May be repeated. */
  start(call: StartCall): Promise<void> {
    const { snapshot, isCheckpoint, isFromSnapshot, ...hosted } = call;
    const { sandboxId, placement } = hosted;
    const { storage, fetcher, fences } = this.parts;
    return this.sandboxes.mutex.run(sandboxId, async () => {
      this.sandboxes.checkPlacement(call);
      await fetcher
        .withSnapshot(snapshot.snapshotId, async () => {
          fences.raise(sandboxId, placement.epoch - 1);
          await this.run(hosted, snapshot.snapshotId, {
            isTemplate: !isCheckpoint && !isFromSnapshot,
            isFirst: !isCheckpoint,
          });
          // Only now: a start that fails must leave the sandbox's last checkpoint as it was.
          const owner = { epoch: placement.epoch, generation: placement.generation };
          const { snapshotId, takenAt } = snapshot;
          await storage.call('pin', sandboxPin(sandboxId), { snapshotId, takenAt, publish: isCheckpoint, owner });
        })
        .catch((error: unknown) => {
          // The workflow now moves on, so a late repeat of this call must not start a second copy.
          if (!this.sandboxes.find(sandboxId)) fences.raise(sandboxId, placement.epoch);
          throw error;
        });
      this.sandboxes.emit('pinned', sandboxPin(sandboxId));
    });
  }

  /** Restores a VM unless that epoch has one, and waits for its guest. The caller must hold the sandbox's mutex. */
  async run(hosted: HostedSandbox, snapshotId: string, start?: Start): Promise<void> {
    const { sandboxId, placement, machine } = hosted;
    const { admission, guestWaitMs } = this.parts;
    this.sandboxes.checkPlacement(hosted);
    admission.admit(sandboxId, machine.memoryMb);
    if (this.sandboxes.find(sandboxId)?.placement.epoch !== placement.epoch) {
      const discarding = this.sandboxes.discardAnyVm(sandboxId);
      // A VM that replaces another inherits its room.
      admission.keep(sandboxId, machine.memoryMb);
      await discarding;
    }
    try {
      const sandbox = await this.#launchInTurn(hosted, snapshotId, start);
      const { guest, vm } = sandbox;
      this.sandboxes.checkPlacement(hosted);
      // It is freshened while the answer travels through Temporal. Requests wait for that.
      await within((vm.wasBooted ? 4 : 1) * guestWaitMs, guestFaults.silentAtStart, guest.greeted).catch(
        async (error: unknown) => {
          const reason = messageOf(error);
          throw new CoppiceError(
            'VmFailed',
            sandbox.isClosed ? await this.sandboxes.withLastWords(sandbox, reason) : reason,
          );
        },
      );
      if (start?.isFirst && hosted.mounts) {
        await within(guestWaitMs, 'Mounting the volumes', guest.ready);
        if (sandbox.mountFault) throw sandbox.mountFault;
      }
    } catch (error) {
      await this.sandboxes.discardAnyVm(sandboxId);
      admission.release(sandboxId);
      throw error;
    }
  }

  async #launchInTurn(hosted: HostedSandbox, snapshotId: string, start?: Start): Promise<LiveSandbox> {
    const { sandboxes } = this;
    const found = sandboxes.find(hosted.sandboxId);
    if (found) return found;
    const stopped = await this.#loads.runExclusive(() => {
      sandboxes.checkPlacement(hosted);
      return this.#findOrLoad(hosted, snapshotId, start);
    });
    const [, release] = await this.#wakes.acquire();
    try {
      const sandbox = await this.#wake(stopped, hosted, snapshotId);
      const waking = timed('wake', sandbox.guest.ready).catch((error: unknown) =>
        sandboxes.lose(sandbox, `${guestFaults.broken}: ${messageOf(error)}`),
      );
      // A guest that hangs, or waits for the store, must not keep others from starting.
      void within(this.parts.guestWaitMs / 30, 'Waking', waking).then(release, release);
      return sandbox;
    } catch (error) {
      release();
      throw error;
    }
  }

  /** Restores a VM in a network of its own, and connects to it. */
  async launch(hosted: HostedSandbox, snapshotId: string): Promise<LiveSandbox> {
    return this.#wake(await this.#findOrLoad(hosted, snapshotId), hosted, snapshotId);
  }

  async #findOrLoad(hosted: HostedSandbox, snapshotId: string, start: Start = {}): Promise<StoppedVm> {
    const { loader, keys, spares, hintedVms } = this.parts;
    const { machine, egress, defaults } = hosted;
    // Fails here, before there is a VM, if the secret is wrong.
    keys.unseal(defaults.environment);
    spares.postpone();
    const spare = start.isTemplate ? spares.take(snapshotId, hosted) : undefined;
    if (spare) return { spare };
    const hinted = await hintedVms.claim(hosted, snapshotId);
    if (hinted) return { loaded: hinted, wasHinted: true };
    return { loaded: await loader.load({ snapshotId, machine, egress, learned: start.learned }) };
  }

  /** A failure leaves nothing. */
  async #wake(stopped: StoppedVm, hosted: HostedSandbox, snapshotId: string): Promise<LiveSandbox> {
    if ('spare' in stopped) return this.#takeOver(stopped.spare, hosted, snapshotId);
    const { loader } = this.parts;
    const { loaded, wasHinted } = stopped;
    try {
      this.sandboxes.checkPlacement(hosted);
    } catch (error) {
      await loader.discard(loaded);
      throw error;
    }
    const sandbox = this.sandboxes.enter(await loader.run(loaded, hosted), loaded.slot);
    if (wasHinted) sandbox.note('Started in a VM that was loaded on a hint');
    this.sandboxes.connect(sandbox);
    return sandbox;
  }

  async #takeOver({ vmId, slot }: Spare, hosted: HostedSandbox, snapshotId: string): Promise<LiveSandbox> {
    const { vms } = this.parts;
    const vm: VmRecord = { format: 1, vmId, snapshotId, tenant: hosted };
    try {
      await timed('network', slot.setRules(hosted.egress));
      this.sandboxes.checkPlacement(hosted);
      // Before the record, with which a restarted worker would adopt it and leave it stopped.
      vms.signal(vmId, 'SIGCONT');
      vms.writeRecord(vm);
    } catch (error) {
      slot.close();
      await vms.remove(vmId);
      throw error;
    }
    const sandbox = this.sandboxes.enter(vm, slot);
    sandbox.note('Started in a spare VM');
    this.sandboxes.connect(sandbox);
    return sandbox;
  }
}
