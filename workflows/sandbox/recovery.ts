import { isCancellation } from '@temporalio/workflow';
import { CoppiceError, hasType, problemOf } from '../../domain/errors.js';
import type { Inspection } from '../../domain/sandbox/host-calls.js';
import { limits } from '../../domain/limits.js';
import type { SnapshotRef } from '../../domain/fleet/machine.js';
import { eventually } from '../shared/activity-options.js';
import { events } from '../shared/events.js';
import type { Hosts } from '../shared/host-calls.js';
import type { SandboxLedger } from './ledger.js';
import type { Placer, PlacementRequest } from './placer.js';

/** A checkpoint that dies whenever it is restored is left paused, not restored for ever. */
const crashLoop = { recoveries: 5, withinMs: 30_000 };

/** Thrown when there is nothing to go back to. The sandbox then ends as `failed`. */
export class Unrecoverable extends CoppiceError {
  constructor(reason: string) {
    super('SnapshotLost', reason);
  }
}

/** Brings a sandbox back from its newest checkpoint that still exists. */
export class Recovery {
  #failedRestores = 0;

  constructor(
    private readonly ledger: SandboxLedger,
    private readonly hosts: Hosts,
    private readonly placer: Placer,
  ) {}

  async #inspect(): Promise<Inspection> {
    const { placement, spec } = this.ledger;
    const host = { hostId: placement.hostId };
    const gone = { running: false, reason: `host ${placement.hostId} was lost` };
    if (await this.hosts.isLost(host)) return gone;
    try {
      return await this.hosts.call(host, 'Inspect', (h) => h.inspectSandbox({ sandboxId: spec.sandboxId, placement }));
    } catch (error) {
      if (hasType(error, 'HostLost')) return gone;
      throw error;
    }
  }

  /** Asks the host, and if the VM is gone, leaves the sandbox `recovering`. */
  async verify(): Promise<void> {
    if (this.ledger.status.state !== 'running') return;
    const { running, reason, checkpoint } = await this.#inspect();
    if (!running) await this.#rollBack(`The VM was lost: ${reason}`, checkpoint);
  }

  async #rollBack(reason: string, local: SnapshotRef | undefined): Promise<void> {
    const { spec, status, placement } = this.ledger;
    const birth = spec.parentId === undefined ? undefined : spec.origin;
    const checkpoint = local ?? (await eventually.claimCheckpoint(spec.sandboxId, this.ledger.nextEpoch(), birth));
    events.recovery(checkpoint ? 'rolled_back' : 'lost', reason);
    if (!checkpoint) throw new Unrecoverable(`${reason}, and the sandbox has no saved checkpoint`);
    const isLooping = Date.now() - (status.recoveries.at(-crashLoop.recoveries)?.at ?? -Infinity) < crashLoop.withinMs;
    const { snapshotId, takenAt: rolledBackTo } = checkpoint;
    const recovery = { at: Date.now(), reason, fromHostId: placement.hostId, snapshotId, rolledBackTo };
    this.ledger.change({
      state: status.state === 'paused' || isLooping ? 'paused' : 'recovering',
      ...(isLooping && { pause: { at: Date.now(), diskOnly: false } }),
      checkpoint,
      recoveryCount: status.recoveryCount + 1,
      recoveries: [...status.recoveries, recovery].slice(-limits.recoveriesShown),
    });
  }

  /** Starts the sandbox from its checkpoint or, if that is lost, from the one before. */
  async resume(where: Pick<PlacementRequest, 'only' | 'avoid'> = {}, timeoutMs?: number): Promise<void> {
    for (const lostIds = new Set<string>(); ;) {
      const { checkpoint } = this.ledger.status;
      if (!checkpoint) throw new Unrecoverable('The sandbox has no checkpoint');
      try {
        const placement = await this.placer.place({ ...where, snapshot: checkpoint, isCheckpoint: true });
        this.#failedRestores = 0;
        const clock = timeoutMs === undefined ? {} : { startedAt: Date.now(), endAt: Date.now() + timeoutMs };
        this.ledger.change({
          state: 'running',
          placement,
          checkpoint: { ...checkpoint, hostId: placement.hostId },
          ...clock,
        });
        return;
      } catch (error) {
        const isBroken = hasType(error, 'VmFailed', 'Corrupt', 'Internal') && !isCancellation(error);
        if (isBroken && this.ledger.status.state === 'recovering' && ++this.#failedRestores >= crashLoop.recoveries) {
          this.ledger.change({ state: 'paused', pause: { at: Date.now(), diskOnly: false } });
        }
        if (!hasType(error, 'SnapshotLost')) throw error;
        if (lostIds.has(checkpoint.snapshotId)) throw new Unrecoverable(problemOf(error).message);
        lostIds.add(checkpoint.snapshotId);
        await this.#rollBack(problemOf(error).message, (await this.#inspect()).checkpoint);
      }
    }
  }
}
