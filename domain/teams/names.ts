/** A team's name, or nothing for the default team. So whatever was stored with no owner is the default team's. */
export type Team = string | undefined;

export const defaultTeamName = 'default';

export const teamName = (team: Team): string => team ?? defaultTeamName;

export const teamOfName = (name: string): Team => (name === defaultTeamName ? undefined : name);

/** For text that is hashed into an id, which then differs between teams. The default team's stays as it is. */
export const withinTeam = (team: Team, text: string): string => (team === undefined ? text : `${team}/${text}`);

/** So that the API knows whose a workflow is before it has run. */
export const ownerMemo = (team: Team) => (team === undefined ? undefined : { team });
