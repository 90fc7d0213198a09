import { mapLimited } from '../domain/async.js';
import { type Config, leaseMsOf } from '../domain/process/config.js';
import { CoppiceError, messageOf } from '../domain/errors.js';
import type { SnapshotRef } from '../domain/fleet/machine.js';
import { type PlacementQuery, hostsForSandbox, RecentPicks } from '../domain/fleet/placement.js';
import type { Enrolment, HostLease, SandboxRecord } from '../domain/sandbox/sandbox.js';
import { selfTestKey } from '../domain/sandbox/self-test.js';
import { hasEnded } from '../domain/sandbox/states.js';
import type { Team } from '../domain/teams/names.js';
import type { Build, TemplateTarget } from '../domain/templates/template.js';
import type { Catalog } from '../storage/catalog/catalog.js';
import { collectGarbage } from '../storage/collection/collector.js';
import { readRoot } from '../storage/remote/manifest.js';
import { asActivities } from './failures.js';
import { fleetActivities } from './fleet.js';
import { collectorOptionsOf } from './maintenance.js';
import { quotaActivities } from './teams.js';

/** The other workflows, as seen through a Temporal client. */
export interface Workflows {
  sandboxesOn(hostId: string, which: 'awake' | 'all'): Promise<SandboxRecord[]>;
  sandboxesOf(team: Team, which: 'awake' | 'all'): Promise<SandboxRecord[]>;
  isMounted(volumeVersion: string): Promise<boolean>;
  enrol(sandboxId: string, enrolment: Enrolment): Promise<void>;
  describe(sandboxId: string): Promise<{ workflow: 'open' | 'closed' | 'unknown'; record?: SandboxRecord }>;
  isOpen(workflowId: string): Promise<boolean>;
  tellHostLost(sandboxId: string, lease: HostLease): Promise<void>;
  interruptCaller(record: SandboxRecord): Promise<void>;
  move(sandboxId: string, hostId: string): Promise<void>;
  indexOld(): Promise<void>;
  openBranches(): Promise<{ parentId: string; episodeId: string }[]>;
}

export interface DrainProgress {
  readonly moved: number;
  readonly stuck: readonly { sandboxId: string; cause: string }[];
}

interface MoveOutcome {
  /** A paused sandbox is only uploaded, and does not count. */
  readonly hasMoved: boolean;
  /** It was awake since the list was read, so it may have children on the host that the list lacks. */
  readonly mayHaveForked: boolean;
  readonly stuck?: DrainProgress['stuck'][number];
}

const hostsTriedPerRound = 4;
const maxStuckShown = 100;

/** What runs on the control queue. All of it touches only the store and Temporal, and may be repeated. */
export function createControlActivities(catalog: Catalog, workflows: Workflows, settings: Config) {
  const { fleet, checkpoints, templates, lineage, store } = catalog;
  const picks = new RecentPicks();

  /** The list that named the sandbox lags, so it may have left or ended. */
  async function moveOff(hostId: string, { spec, status: listed }: SandboxRecord): Promise<MoveOutcome> {
    const { sandboxId } = spec;
    const wasListedAwake = listed.state !== 'paused';
    try {
      const { status } = (await workflows.describe(sandboxId)).record ?? {};
      const isThere = status?.placement?.hostId === hostId && !hasEnded(status.state);
      if (!isThere) return { hasMoved: false, mayHaveForked: wasListedAwake };
      await workflows.move(sandboxId, hostId);
      const wasAwake = status.state !== 'paused';
      return { hasMoved: wasAwake, mayHaveForked: wasAwake || wasListedAwake };
    } catch (error) {
      return { hasMoved: false, mayHaveForked: false, stuck: { sandboxId, cause: messageOf(error) } };
    }
  }

  return asActivities(
    {
      ...fleetActivities(fleet, workflows, leaseMsOf(settings)),
      ...quotaActivities(catalog, workflows),

      /** Changes nothing. Fails with NoCapacity if no host could ever run the machine. */
      async chooseHosts(query: PlacementQuery, fresh: boolean): Promise<HostLease[]> {
        const loaded = picks.addedTo(await fleet.recent(fresh ? 100 : undefined));
        const hosts = hostsForSandbox(loaded, query, Date.now(), Math.random);
        if (hosts[0]) picks.add(hosts[0].hostId, Date.now());
        return hosts.slice(0, hostsTriedPerRound).map(({ hostId, generation }) => ({ hostId, generation }));
      },

      /** Effect: each sandbox that was running under that lease has been told, and so has its caller. Returns how many. */
      async announceHostLoss(lease: HostLease): Promise<number> {
        const affected = (await workflows.sandboxesOn(lease.hostId, 'awake')).filter(
          ({ status }) => (status.placement?.generation ?? 0) <= lease.generation,
        );
        await mapLimited(affected, 16, (record) =>
          Promise.all([workflows.tellHostLost(record.spec.sandboxId, lease), workflows.interruptCaller(record)]),
        );
        return affected.length;
      },

      /** Effect: each sandbox on the host runs elsewhere, or is paused and durable, or is listed as stuck. */
      async moveSandboxesOff(hostId: string): Promise<DrainProgress & { mayHaveForked?: boolean }> {
        const records = await workflows.sandboxesOn(hostId, 'all');
        const outcomes = await mapLimited(records, 4, (record) => moveOff(hostId, record));
        return {
          moved: outcomes.filter(({ hasMoved }) => hasMoved).length,
          stuck: outcomes.flatMap(({ stuck }) => stuck ?? []).slice(0, maxStuckShown),
          mayHaveForked: outcomes.some(({ mayHaveForked }) => mayHaveForked),
        };
      },

      /** Changes nothing. Fails, to be tried again, while the host has a snapshot that the store lacks. */
      async requireAllDurable(hostId: string): Promise<void> {
        const count = (await fleet.reports.get(hostId))?.snapshotsNotDurable ?? 0;
        if (count > 0) throw new CoppiceError('Unavailable', `Host ${hostId} has yet to upload ${count} snapshot(s)`);
      },

      /** Effect: no earlier epoch can commit a checkpoint. Returns the newest durable one, else `birth` if that is. */
      async claimCheckpoint(sandboxId: string, epoch: number, birth?: SnapshotRef): Promise<SnapshotRef | undefined> {
        const claimed = await checkpoints.claim(sandboxId, epoch);
        return claimed ?? (birth && (await readRoot(store, birth.snapshotId)) ? birth : undefined);
      },

      /** Effect: the tags name the build. */
      addBuild: (target: TemplateTarget, build: Build) => templates.addBuild(target, build),

      /** Effect: the record is in the lineage, and the checkpoint is free to be collected. */
      async recordEnd(record: SandboxRecord): Promise<void> {
        const { sandboxId, metadata } = record.spec;
        await Promise.all([selfTestKey in metadata ? undefined : lineage.add(record), checkpoints.delete(sandboxId)]);
      },

      /** For the workflows of an earlier release. Effect: what nothing refers to is deleted. On failure: some of it is, and nothing else. */
      collectGarbage: (graceMs: number, grace?: 'as set') =>
        collectGarbage(catalog, {
          graceMs: grace === 'as set' ? settings.gcGraceSeconds * 1000 : graceMs,
          ...collectorOptionsOf(catalog, workflows, settings),
        }),
    },
    'by table',
    ['recordVerdict', 'announceHostLoss', 'recordEnd'],
  );
}

export type ControlActivities = ReturnType<typeof createControlActivities>;
