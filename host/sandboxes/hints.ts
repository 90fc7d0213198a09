import { availableParallelism } from 'node:os';
import { ignore } from '../../domain/async.js';
import { messageOf } from '../../domain/errors.js';
import type { Logger } from '../../domain/process/log.js';
import { counter } from '../../domain/process/metrics.js';
import type { Hint, StartHint } from '../../domain/sandbox/hints.js';
import type { Fetcher } from '../../storage/remote/fetcher.js';
import type { LoadedVm, Loader } from '../vmm/loader.js';
import type { HostedSandbox, Vms } from '../vmm/vms.js';
import type { Admission } from './admission.js';
import type { Sandboxes } from './sandboxes.js';
import type { Spares } from './spares.js';

/** As many as the API lets creates come at once. A VM that has never run uses little memory, so none is set aside. */
const maxHintedVms = Math.max(8, 4 * availableParallelism());

const outcomes = counter('start_hints_total', 'Hints of creates and resumes, by what came of them', 'outcome');

interface HintedVm {
  readonly snapshotId: string;
  /** Gives nothing if the load failed. */
  readonly loading: Promise<LoadedVm | undefined>;
  readonly expiry: NodeJS.Timeout;
}

export interface HintsParts {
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
 * Acts on the API's hints (domain/sandbox/hints.ts). A hinted VM is loaded and its processors stay stopped, so it is no
 * copy of any sandbox until an activity claims it. It has no record, so a worker that restarts removes it.
 */
export class Hints {
  /** By sandbox id. */
  readonly #waiting = new Map<string, HintedVm>();
  /** Includes those that are being removed, or a store that hangs would let them pile up. */
  #unclaimedCount = 0;

  constructor(private readonly parts: HintsParts) {}

  hear(hint: Hint): void {
    const { sandboxes, loader } = this.parts;
    const live = sandboxes.find(hint.sandboxId);
    if (hint.kind === 'start') {
      if (!live && this.#isWorthLoading(hint)) this.#load(hint);
      else outcomes.inc({ outcome: 'ignored' });
    } else if (live) {
      loader.expect({ machine: live.machine, egress: live.vm.tenant.egress, count: hint.count });
    }
  }

  #isWorthLoading({ sandboxId, snapshotId, machine }: StartHint): boolean {
    const { sandboxes, spares, admission } = this.parts;
    const isRepeat = this.#waiting.get(sandboxId)?.snapshotId === snapshotId;
    const isLate = sandboxes.mutex.isBusy(sandboxId);
    if (isRepeat || isLate || spares.has(snapshotId)) return false;
    return this.#unclaimedCount < maxHintedVms && admission.report().roomMb >= machine.memoryMb;
  }

  #load({ sandboxId, snapshotId, machine, egress }: StartHint): void {
    const { fetcher, loader, spares, log, hintLastsMs } = this.parts;
    this.#drop(sandboxId);
    spares.postpone();
    const loading = fetcher
      .withSnapshot(snapshotId, () => loader.load({ snapshotId, machine, egress }))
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
