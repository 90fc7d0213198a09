import { isCancellation } from '@temporalio/workflow';
import { CoppiceError, hasType, problemOf } from '../../domain/errors.js';
import type { SnapshotRef } from '../../domain/fleet/machine.js';
import { limits } from '../../domain/limits.js';
import type { Inspection } from '../../domain/sandbox/host-calls.js';
import { retried } from '../shared/activity-options.js';
import { events } from '../shared/events.js';
import type { Hosts } from '../shared/host-calls.js';
import type { SandboxLedger } from './ledger.js';
import type { PlacementRequest, Placer } from './placer.js';

/** A checkpoint that dies whenever it is restored is left paused, not restored for ever. */
const crashLoop = { recoveries: 5, withinMs: 30_000 };

/** Thrown when there is nothing to go back to. The sandbox then ends as `failed`. */
export class Unrecoverable extends CoppiceError {
  constructor(reason: string) {
    super('SnapshotLost', reason);
  }
}

export interface RestoreOptions extends Pick<PlacementRequest, 'only' | 'avoid' | 'hinted'> {
  /** Starts its clock again. Without it, the sandbox keeps the time that it had. */
  readonly timeoutMs?: number;
}

/** Gives a sandbox a VM again, from its newest checkpoint that still exists: after a pause, a move or a loss. */
export class Recovery {
  #failedRestores = 0;

  constructor(
    private readonly ledger: SandboxLedger,
    private readonly hosts: Hosts,
    private readonly placer: Placer,
  ) {}

  /** Asks the host, and if the VM is gone, leaves the sandbox `recovering`. */
  async checkVm(): Promise<void> {
    if (this.ledger.status.state !== 'running') return;
    const { running, reason, checkpoint } = await this.#inspect();
    if (!running) await this.#fallBack(`The VM was lost: ${reason}`, checkpoint);
  }

  /** Starts the sandbox from its checkpoint or, if that is lost, from the one before. */
  async restore({ timeoutMs, ...where }: RestoreOptions = {}): Promise<void> {
    const { ledger } = this;
    const lostIds = new Set<string>();
    for (;;) {
      const { checkpoint, state } = ledger.status;
      if (!checkpoint) throw new Unrecoverable('The sandbox has no checkpoint');
      try {
        const placement = await this.placer.place({ ...where, snapshot: checkpoint, isCheckpoint: true });
        this.#failedRestores = 0;
        const clock = timeoutMs === undefined ? {} : { startedAt: Date.now(), endAt: Date.now() + timeoutMs };
        const change = { placement, checkpoint: { ...checkpoint, hostId: placement.hostId }, ...clock };
        ledger.apply(state === 'paused' ? 'resume' : 'restore', change);
        return;
      } catch (error) {
        const isBroken = hasType(error, 'VmFailed', 'Corrupt', 'Internal') && !isCancellation(error);
        if (isBroken && state === 'recovering') {
          this.#failedRestores++;
          if (this.#failedRestores >= crashLoop.recoveries) ledger.park();
        }
        if (!hasType(error, 'SnapshotLost')) throw error;
        if (lostIds.has(checkpoint.snapshotId)) throw new Unrecoverable(problemOf(error).message);
        lostIds.add(checkpoint.snapshotId);
        const onHost = await this.#inspect();
        await this.#fallBack(problemOf(error).message, onHost.checkpoint);
      }
    }
  }

  async #inspect(): Promise<Inspection> {
    const { placement, spec } = this.ledger;
    const { hostId } = placement;
    const call = { sandboxId: spec.sandboxId, placement };
    const gone = { running: false, reason: `host ${hostId} was lost` };
    if (await this.hosts.isLost({ hostId })) return gone;
    try {
      return await this.hosts.call({ hostId }, 'Inspect', (host) => host.inspectSandbox(call));
    } catch (error) {
      if (hasType(error, 'HostLost')) return gone;
      throw error;
    }
  }

  /** Takes the checkpoint that its host still has, or else the newest in the store, or else a fork's birth. */
  async #fallBack(reason: string, onHost: SnapshotRef | undefined): Promise<void> {
    const { ledger } = this;
    const { spec, status, placement } = ledger;
    const birth = spec.parentId === undefined ? undefined : spec.origin;
    const checkpoint = onHost ?? (await retried.claimCheckpoint(spec.sandboxId, ledger.nextEpoch(), birth));
    events.recovery(checkpoint ? 'rolled_back' : 'lost', reason);
    if (!checkpoint) throw new Unrecoverable(`${reason}, and the sandbox has no saved checkpoint`);

    const { snapshotId, takenAt: rolledBackTo } = checkpoint;
    const recovery = { at: Date.now(), reason, fromHostId: placement.hostId, snapshotId, rolledBackTo };
    const change = {
      checkpoint,
      recoveryCount: status.recoveryCount + 1,
      recoveries: [...status.recoveries, recovery].slice(-limits.recoveriesShown),
    };
    const loopBeganAt = status.recoveries.at(-crashLoop.recoveries)?.at ?? -Infinity;
    if (Date.now() - loopBeganAt < crashLoop.withinMs) ledger.park(change);
    else if (status.state === 'paused') ledger.change(change);
    else ledger.apply('lose', change);
  }
}
