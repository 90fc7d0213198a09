import { CoppiceError } from '../../domain/errors.js';
import { defaultTeamName, type Team, teamName } from '../../domain/teams/names.js';
import { newTeam, teamLimits, teamNameSchema, type TeamRecord, teamRecordSchema } from '../../domain/teams/team.js';
import type { ObjectStore } from '../stores/object-store.js';
import { RecentReads } from '../stores/recent-reads.js';
import { Records } from '../stores/records.js';

/** How soon every process knows of a change to a team or a key. */
export const teamLagMs = 2000;

const teamNotFound = (name: string): CoppiceError => new CoppiceError('NotFound', `Team ${name} was not found`);

/** The default team always exists, and has a record only once it has been changed. */
export class Teams {
  readonly #records: Records<TeamRecord>;
  readonly #recent: RecentReads<TeamRecord>;

  constructor(store: ObjectStore) {
    this.#records = new Records(store, 'teams/records/', teamRecordSchema);
    this.#recent = new RecentReads(this.#records, teamLagMs);
  }

  async find(name: string): Promise<TeamRecord | undefined> {
    if (name === defaultTeamName) return (await this.#recent.get(name, true)) ?? newTeam(name);
    return teamNameSchema.safeParse(name).success ? this.#recent.get(name) : undefined;
  }

  /** It may be `teamLagMs` old. */
  async get(team: Team): Promise<TeamRecord> {
    const record = await this.find(teamName(team));
    if (!record) throw teamNotFound(teamName(team));
    return record;
  }

  async requireUnrevoked(team: Team): Promise<void> {
    if ((await this.get(team)).revoked) throw new CoppiceError('Unauthorized', `Team ${teamName(team)} is revoked`);
  }

  async getFresh(team: Team): Promise<TeamRecord> {
    const known = await this.get(team);
    return (await this.#records.get(known.name)) ?? known;
  }

  async list(): Promise<TeamRecord[]> {
    const all = new Map([[defaultTeamName, newTeam(defaultTeamName)], ...(await this.#records.all())]);
    return [...all.values()];
  }

  async add(record: TeamRecord): Promise<void> {
    if ((await this.#records.ids()).length >= teamLimits.teams) {
      throw new CoppiceError('WrongState', `A cluster may have at most ${teamLimits.teams} teams`);
    }
    await this.#records.update(record.name, (current) => {
      if (!current && record.name !== defaultTeamName) return record;
      throw new CoppiceError('WrongState', `Team ${record.name} already exists`);
    });
  }

  async change(team: Team, change: (current: TeamRecord) => TeamRecord): Promise<TeamRecord> {
    const known = await this.get(team);
    const changed = await this.#records.update(known.name, (current) => change(current ?? known));
    this.#recent.noteWrite(known.name, changed);
    return changed;
  }
}
