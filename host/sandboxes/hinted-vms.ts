import { availableParallelism } from 'node:os';
import { ignore } from '../../domain/async.js';
import { messageOf } from '../../domain/errors.js';
import type { Logger } from '../../domain/process/log.js';
import { counter } from '../../domain/process/metrics.js';
import type { Fetcher } from '../../storage/remote/fetcher.js';
import type { LoadedVm, Loader, LoadRequest } from '../vmm/loader.js';
import type { HostedSandbox, Vms } from '../vmm/vms.js';
import type { Admission } from './admission.js';
import type { Sandboxes } from './sandboxes.js';
import type { Spares } from './spares.js';

/** A VM that has never run uses little memory, so none is set aside for it. */
const maxHintedVms = 16 * availableParallelism();

const outcomes = counter('hinted_vms_total', 'VMs that hints asked for, by what came of them', 'outcome');

interface HintedVm {
  readonly snapshotId: string;
  /** Gives nothing if the load failed. */
  readonly loading: Promise<LoadedVm | undefined>;
  readonly expiry: NodeJS.Timeout;
}

export interface HintedVmsParts {
  readonly sandboxes: Sandboxes;
  readonly loader: Loader;
  readonly vms: Vms;
  readonly fetcher: Fetcher;
  readonly admission: Admission;
  readonly spares: Spares;
  readonly log: Logger;
  /** How long a VM waits for its activity. */
  readonly hintLastsMs: number;
}

/**
 * VMs that were loaded on a hint. Their processors stay stopped, so none is a copy of any sandbox until an activity
 * claims it. They have no record, so a worker that restarts removes them.
 */
export class HintedVms {
  /** By sandbox id. */
  readonly #waiting = new Map<string, HintedVm>();
  /** Includes those that are being removed, or a store that hangs would let them pile up. */
  #unclaimedCount = 0;

  constructor(private readonly parts: HintedVmsParts) {}

  has(sandboxId: string): boolean {
    return this.#waiting.has(sandboxId);
  }

  #isWorthLoading(sandboxId: string, { snapshotId, machine }: LoadRequest): boolean {
    const { sandboxes, spares, admission } = this.parts;
    const isRepeat = this.#waiting.get(sandboxId)?.snapshotId === snapshotId;
    const isLate = sandboxes.find(sandboxId) !== undefined || sandboxes.mutex.isBusy(sandboxId);
    if (isRepeat || isLate || spares.has(snapshotId) || this.#unclaimedCount >= maxHintedVms) return false;
    return admission.report().roomMb >= (this.#waiting.size + 1) * machine.memoryMb;
  }

  /** Begins to load a VM for that sandbox, unless there is little hope that it would be used. */
  load(sandboxId: string, request: LoadRequest): void {
    if (!this.#isWorthLoading(sandboxId, request)) {
      outcomes.inc({ outcome: 'ignored' });
      return;
    }
    const { snapshotId } = request;
    const { fetcher, loader, spares, log, hintLastsMs } = this.parts;
    this.#drop(sandboxId);
    spares.postpone();
    const loading = fetcher
      .withSnapshot(snapshotId, () => loader.load(request))
      .catch((error: unknown) => {
        log.debug({ sandboxId, cause: messageOf(error) }, 'cannot act on a hint');
        return undefined;
      });
    const expiry = setTimeout(() => this.#drop(sandboxId), hintLastsMs).unref();
    this.#waiting.set(sandboxId, { snapshotId, loading, expiry });
    this.#unclaimedCount++;
  }

  #take(sandboxId: string): HintedVm | undefined {
    const hinted = this.#waiting.get(sandboxId);
    this.#waiting.delete(sandboxId);
    clearTimeout(hinted?.expiry);
    return hinted;
  }

  #drop(sandboxId: string): void {
    const hinted = this.#take(sandboxId);
    if (hinted) void this.#discard(hinted);
  }

  async #discard({ loading }: HintedVm): Promise<void> {
    const vm = await loading;
    if (vm) await this.parts.loader.discard(vm).catch(ignore);
    outcomes.inc({ outcome: 'wasted' });
    this.#unclaimedCount--;
  }

  /** Gives the VM that a hint has loaded for this start, if it is sound. It is still stopped, and now the caller's. */
  async claim({ sandboxId, egress }: HostedSandbox, snapshotId: string): Promise<LoadedVm | undefined> {
    const hinted = this.#take(sandboxId);
    if (!hinted) return undefined;
    const vm = hinted.snapshotId === snapshotId ? await hinted.loading : undefined;
    // The rules in a hint are from a replica's memory, and may have changed since.
    if (!vm?.slot.has(egress) || !this.parts.vms.isAlive(vm.vmId)) {
      void this.#discard(hinted);
      return undefined;
    }
    outcomes.inc({ outcome: 'used' });
    this.#unclaimedCount--;
    return vm;
  }
}
