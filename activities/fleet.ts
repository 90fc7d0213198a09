import { setTimeout as sleep } from 'node:timers/promises';
import { CoppiceError, hostIsAlive } from '../domain/errors.js';
import { type HostReport, type HostStanding, goodStanding } from '../domain/fleet/fleet.js';
import { stateOfHost } from '../domain/fleet/states.js';
import { canRestore } from '../domain/fleet/machine.js';
import type { HostLease } from '../domain/sandbox/sandbox.js';
import { hostWorkflowId } from '../domain/temporal/names.js';
import type { Fleet } from '../storage/catalog/fleet.js';
import { asUnreadable } from '../storage/stores/records.js';

export interface Probe {
  readonly generation?: number;
  readonly beat?: number;
  /** What the host is set to. */
  readonly leaseMs?: number;
  readonly isRevoked?: boolean;
  readonly renewsByReport?: boolean;
  /** Whether a live host could take this one's sandboxes. Histories have this name. */
  readonly hasHeir: boolean;
}

export interface Removed {
  /** As of its last report. Absent if that could not be read. */
  readonly sandboxes?: number;
  readonly snapshotsNotDurable?: number;
}

/** So that the watches of many hosts that are lost at once share one read of the fleet. */
const heirsMaxAgeMs = 100;
const digestWaits = 20;

/** Hosts that fail together look ready for a while, and would each be taken for the other's failover host. */
const hasOutlived = (failoverHost: HostReport, silent: HostReport): boolean =>
  failoverHost.reportedAt > silent.reportedAt + silent.leaseMs / 3;

/** What decides that a host is lost. `usualLeaseMs` only sets a pace, and no promise rests on it. */
export function fleetActivities(
  fleet: Fleet,
  workflows: { isOpen(id: string): Promise<boolean> },
  usualLeaseMs: number,
) {
  /** Changes nothing. True only once the host's VMs are known to have stopped. */
  async function isHostLost(hostId: string, generation?: number): Promise<boolean> {
    const [report, { revokedGeneration, lostGeneration }] = await Promise.all([
      fleet.reports.getIfReadable(hostId),
      fleet.standing(hostId),
    ]);
    if (lostGeneration >= (generation ?? report?.generation ?? Infinity)) return true;
    if (report) return false;
    // It may have been forgotten, or only its report may be gone. A host that may still run VMs has a watch.
    const unsettled = [-1, 0, 1].map((step) => revokedGeneration + step).filter((each) => each > lostGeneration);
    const areWatched = await Promise.all(unsettled.map((each) => workflows.isOpen(hostWorkflowId(hostId, each))));
    return !areWatched.includes(true);
  }

  async function standingOrGood(hostId: string): Promise<HostStanding> {
    return fleet.standing(hostId).catch((error: unknown) => {
      if (asUnreadable(error).isNewer) throw error;
      return goodStanding;
    });
  }

  return {
    isHostLost,

    /** Changes nothing. A report that is missing or unreadable counts as silence of the `watched` generation. */
    async probeHost(hostId: string, isSilent: boolean, watched?: number): Promise<Probe> {
      const report = await fleet.reports.getIfReadable(hostId);
      const generation = report?.generation ?? watched;
      const seen = {
        generation,
        beat: report?.beat ?? 0,
        leaseMs: report?.leaseMs,
        renewsByReport: report?.renewsByReport,
      };
      if (!isSilent) return { ...seen, hasHeir: false };
      const [hosts, { revokedGeneration }] = await Promise.all([fleet.recent(heirsMaxAgeMs), standingOrGood(hostId)]);
      const hasHeir = hosts.some(
        (host) =>
          host.hostId !== hostId &&
          stateOfHost(host, Date.now()) === 'ready' &&
          (!report || (canRestore(host.platform, report.platform) && hasOutlived(host, report))),
      );
      return { ...seen, hasHeir, isRevoked: revokedGeneration >= (generation ?? Infinity) };
    },

    /** Effect: the host's standing is in the store. A drain is in the digest too, if there is one. */
    async recordVerdict(hostId: string, change: Partial<HostStanding>): Promise<void> {
      await fleet.decide(hostId, change);
      for (let waits = 0; change.draining && waits < digestWaits; waits++) {
        if ((await fleet.digest())?.hosts.find((host) => host.hostId === hostId)?.draining !== false) return;
        await sleep(usualLeaseMs / 8);
      }
    },

    /** Changes nothing. Fails if the host still reports. */
    async describeDeadHost(hostId: string) {
      const [report, standing] = await Promise.all([fleet.reports.getIfReadable(hostId), standingOrGood(hostId)]);
      const state = report && stateOfHost({ ...report, ...standing }, Date.now());
      if (state === 'ready' || state === 'draining') throw hostIsAlive(hostId);
      const generation = report?.generation ?? (await fleet.lastGeneration(hostId));
      const had: Removed = { sandboxes: report?.sandboxes, snapshotsNotDurable: report?.snapshotsNotDurable };
      return { watch: { hostId, generation, leaseMs: report?.leaseMs ?? usualLeaseMs }, had, hasReport: !!report };
    },

    /** Effect: if its VMs are known to have stopped, its report and its roots are gone. Says whether they are. */
    async forgetHostIfLost({ hostId, generation }: HostLease): Promise<boolean> {
      const report = await fleet.reports.getIfReadable(hostId);
      if (report && report.generation > generation) {
        throw new CoppiceError('WrongState', `Host ${hostId} has come back, and stays in the fleet`);
      }
      if (!(await isHostLost(hostId, generation))) return false;
      await fleet.forget(hostId);
      return true;
    },
  };
}
