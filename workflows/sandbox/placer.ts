import { ActivityFailure, ApplicationFailure, patched, sleep } from '@temporalio/workflow';
import { backoffMs } from '../../domain/async.js';
import { CoppiceError, hasType, problemOf } from '../../domain/errors.js';
import type { SnapshotRef } from '../../domain/fleet/machine.js';
import type { HintedHost, HostLease, Placement } from '../../domain/sandbox/sandbox.js';
import { localRead } from '../shared/activity-options.js';
import type { Hosts } from '../shared/host-calls.js';
import type { SandboxLedger } from './ledger.js';

export interface PlacementRequest {
  readonly snapshot: SnapshotRef;
  /** The snapshot is this sandbox's own state, or that of a fork's source, and not a template's. */
  readonly isCheckpoint: boolean;
  /** Tries only this host, whatever the fleet says of it. */
  readonly only?: HostLease;
  readonly avoid?: string;
  /** How long to wait for room, if not as long as usual. */
  readonly queueMs?: number;
  readonly hinted?: HintedHost;
}

/** A drain waits a little longer than this for every process to know of it (fleet/drain.ts). */
const hintedHostLastsMs = 1300;

/** After these, another host is tried. */
const refusalTypes = [
  'HostFull',
  'HostSilent',
  'HostLost',
  'VmLost',
  'NoDiskSpace',
  'Unavailable',
  'StoreRefused',
] as const;

/** Finds a host for a sandbox and starts it there. At most one attempt can ever have a VM. */
export class Placer {
  /** The host of an attempt whose outcome is not known yet. */
  attemptedHostId: string | undefined;

  constructor(
    private readonly ledger: SandboxLedger,
    private readonly hosts: Hosts,
  ) {}

  async place(request: PlacementRequest): Promise<Placement> {
    const { spec, input } = this.ledger;
    const { snapshot, isCheckpoint, hinted } = request;
    const query = { machine: spec.machine, snapshot, stayHome: isCheckpoint, hintedHostId: hinted?.hostId };
    const deadline = Date.now() + (request.queueMs ?? input.pacing.queueMs);
    // The API's choice is as good as this worker's while it is as fresh, and saves a local activity.
    const isFresh = hinted && Math.abs(Date.now() - hinted.readAt) < hintedHostLastsMs && patched('hinted-host');
    for (let round = 0; ; round++) {
      const refusals: string[] = [];
      const given = isFresh && round === 0 ? hinted : request.only;
      const leases = given ? [given] : await localRead.chooseHosts(query, round > 0);
      for (const lease of leases.filter(({ hostId }) => hostId !== request.avoid)) {
        try {
          return await this.#startPastFence(lease, request);
        } catch (error) {
          if (!hasType(error, ...refusalTypes)) throw error;
          refusals.push(`${lease.hostId}: ${problemOf(error).message}`);
        }
      }
      if (isFresh && round === 0) continue;
      // The first round's list may be stale, and one lost host can use up all the time.
      if (Date.now() >= deadline && (round > 0 || !patched('second-round'))) {
        const causes = refusals.join('; ') || 'every host is lost or draining';
        throw new CoppiceError('NoCapacity', `No host can take the sandbox. ${causes}`);
      }
      const pauseMs = Math.min(deadline - Date.now(), backoffMs(round, 200, 2000) * (0.5 + Math.random()));
      if (pauseMs > 0) await sleep(Math.ceil(pauseMs));
    }
  }

  /** Unlike `place`, never moves on to another host: the old VM may still be running on this one. */
  replace(snapshot: SnapshotRef): Promise<Placement> {
    return this.#startOn(this.ledger.placement, { snapshot, isCheckpoint: true });
  }

  /** An earlier run of this id, which found no room, has used epochs that the host now refuses (its "fence"). */
  async #startPastFence(lease: HostLease, request: PlacementRequest): Promise<Placement> {
    try {
      return await this.#startOn(lease, request);
    } catch (error) {
      const failure = error instanceof ActivityFailure ? error.cause : undefined;
      const fence: unknown = failure instanceof ApplicationFailure ? failure.details?.[0] : undefined;
      if (typeof fence !== 'number' || !patched('skip-fenced-epochs')) throw error;
      this.ledger.skipEpochsUpTo(fence);
      return this.#startOn(lease, request);
    }
  }

  /** A host that lacks the snapshot is asked a second time, once the snapshot's own host has uploaded it. */
  async #startOn({ hostId, generation }: HostLease, { snapshot, isCheckpoint }: PlacementRequest): Promise<Placement> {
    const { sandboxId, team, machine, templateId, mounts, ingress } = this.ledger.spec;
    const { defaults, isFromSnapshot } = this.ledger.input;
    const { egress } = this.ledger.status;
    for (let isDurable = false; ; isDurable = true) {
      const placement = { hostId, generation, epoch: this.ledger.nextEpoch() };
      const call = {
        sandboxId,
        placement,
        snapshot,
        isCheckpoint,
        machine,
        templateId,
        defaults,
        team,
        mounts,
        ingress,
        egress,
        isFromSnapshot,
      };
      try {
        this.attemptedHostId = hostId;
        await this.hosts.call(placement, 'Start', (host) => host.startSandbox(call), { mayGiveUp: true });
        return placement;
      } catch (error) {
        if (!hasType(error, 'SnapshotNotHere')) throw error;
        if (isDurable || hostId === snapshot.hostId) throw lost(snapshot, 'it had not been saved');
      }
      await this.awaitDurable(snapshot);
    }
  }

  async awaitDurable(snapshot: SnapshotRef): Promise<void> {
    const home = { hostId: snapshot.hostId };
    const call = { snapshotId: snapshot.snapshotId, level: 'durable', sandboxId: this.ledger.spec.sandboxId } as const;
    const homeIsLost = lost(snapshot, `host ${home.hostId} was lost before uploading it`);
    if (await this.hosts.isLost(home)) throw homeIsLost;
    try {
      await this.hosts.call(home, 'Upload', (host) => host.awaitSnapshot(call));
    } catch (error) {
      throw hasType(error, 'HostLost') ? homeIsLost : error;
    }
  }
}

const lost = ({ snapshotId }: SnapshotRef, cause: string): CoppiceError =>
  new CoppiceError('SnapshotLost', `Snapshot ${snapshotId} is lost: ${cause}`);
