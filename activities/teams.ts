/** Keeps each team's tally in step with its sandboxes. */
import { LRUCache } from 'lru-cache';
import { ignore, mapLimited } from '../domain/async.js';
import { hasType } from '../domain/errors.js';
import type { SandboxRecord } from '../domain/sandbox/sandbox.js';
import { hasEnded } from '../domain/sandbox/states.js';
import { type Team, teamName, teamOfName } from '../domain/teams/names.js';
import { enrolmentOf, teamLimits } from '../domain/teams/team.js';
import type { Catalog } from '../storage/catalog/catalog.js';
import type { Workflows } from './control.js';

const auditEveryMs = 10_000;
/** Longer than a fork's child can be counted before it has a workflow. */
const settledAfterMs = 120_000;

export interface QuotaCall {
  readonly team: Team;
  readonly sandboxIds: readonly string[];
}

const isAwake = ({ status: { state } }: SandboxRecord): boolean => state !== 'paused' && !hasEnded(state);

export function quotaActivities({ teams, tallies }: Catalog, workflows: Workflows) {
  const audited = new LRUCache<string, true>({ max: teamLimits.teams, ttl: auditEveryMs });

  /** Drops those that could not give their share back, such as one whose workflow was terminated. */
  async function audit(team: Team): Promise<void> {
    const name = teamName(team);
    if (audited.has(name)) return;
    audited.set(name, true);
    const startedAt = Date.now();
    const [counted, settled, awake] = await Promise.all([
      tallies.addedBefore(name, startedAt - auditEveryMs),
      tallies.addedBefore(name, startedAt - settledAfterMs).then((ids) => new Set(ids)),
      workflows.sandboxesOf(team, 'awake').then((records) => new Set(records.map(({ spec }) => spec.sandboxId))),
    ]);
    const doubted = counted.filter((sandboxId) => !awake.has(sandboxId));
    const gone = await mapLimited(doubted, 8, async (sandboxId) => {
      const { record } = await workflows.describe(sandboxId);
      // One that is being resumed still reads paused.
      const isOver = record && record.status.state !== 'paused' ? !isAwake(record) : settled.has(sandboxId);
      return isOver ? [sandboxId] : [];
    });
    await tallies.remove(name, gone.flat(), startedAt - auditEveryMs);
  }

  return {
    /** Effect: all of them count against the team's quota. On failure: none that did not already. */
    async takeQuota({ team, sandboxIds, ...size }: QuotaCall & { cpuCount: number; memoryMb: number }): Promise<void> {
      await tallies.add(await teams.get(team), sandboxIds, size).catch((error: unknown) => {
        if (hasType(error, 'QuotaExceeded')) audit(team).catch(ignore);
        throw error;
      });
    },

    /** Effect: none of them counts. */
    giveQuotaBack: ({ team, sandboxIds }: QuotaCall) => tallies.remove(teamName(team), sandboxIds),
  };
}

export async function enrolSandboxes({ teams, tallies }: Catalog, workflows: Workflows, name: string): Promise<void> {
  const team = await teams.getFresh(teamOfName(name));
  const { isCounted = false, reportsEvents = false } = enrolmentOf(team) ?? {};
  await mapLimited(await workflows.sandboxesOf(teamOfName(name), 'all'), 16, async (record) => {
    const { spec, status } = record;
    const has = { isCounted: false, reportsEvents: false, ...status.enrolment };
    const wanted = { isCounted: isCounted || has.isCounted, reportsEvents: reportsEvents || has.reportsEvents };
    if (wanted.isCounted === has.isCounted && wanted.reportsEvents === has.reportsEvents) return;
    if (isCounted && !has.isCounted && isAwake(record)) await tallies.add(team, [spec.sandboxId], spec.machine, true);
    await workflows.enrol(spec.sandboxId, wanted);
  });
}
