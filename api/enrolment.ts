import { randomId } from '../domain/keys.js';
import type { Team } from '../domain/teams/names.js';
import { enrolmentOf, type TeamRecord } from '../domain/teams/team.js';
import type { Services } from './services.js';

/** Also tells its open sandboxes, if the team now has a quota or a webhook. */
export async function changeTeam(
  { catalog, jobs }: Services,
  team: Team,
  change: (current: TeamRecord) => TeamRecord,
): Promise<TeamRecord> {
  const changed = await catalog.teams.change(team, change);
  if (enrolmentOf(changed)) {
    await jobs.startOrJoin('enrolSandboxes', `enrol-${changed.name}-${randomId()}`, changed.name);
  }
  return changed;
}
