import { type Command, InvalidArgumentError } from 'commander';
import type { KeyView, TeamSettings, TeamView, Usage } from '../domain/teams/team.js';
import { examples, whole } from './flags.js';
import { print, printTable, sizeText, withProgress } from './output.js';
import { apiOf, withServerFlags } from './settings.js';

/** Commander turns a null into an empty text, so the word stands for it until the call. */
const unlimited = 'any';
const orAny =
  <Value>(read: (text: string) => Value) =>
  (text: string) =>
    text.toLowerCase() === unlimited ? unlimited : read(text);
const commaList = (text: string): string[] =>
  text
    .split(',')
    .map((entry) => entry.trim())
    .filter(Boolean);

function yesOrNo(text: string): boolean {
  if (/^(yes|no)$/i.test(text)) return text.toLowerCase() === 'yes';
  throw new InvalidArgumentError('It must be yes or no.');
}

const withLimitFlags = (command: Command): Command =>
  command
    .option('--max-sandboxes <count>', 'that may run at once, or any', orAny(whole))
    .option('--max-cpus <count>', 'of those together, or any', orAny(whole))
    .option('--max-memory-mb <size>', 'of those together, or any', orAny(whole))
    .option('--registries <hosts>', "with commas; '' for none, or any", orAny(commaList))
    .option('--model-endpoints <urls>', "with commas; '' for none, or any", orAny(commaList))
    .option('--private-ports <yes|no>', "whether its new sandboxes' ports always need the traffic token", yesOrNo);

const settingsOf = (options: object): Partial<TeamSettings> =>
  Object.fromEntries(Object.entries(options).map(([name, value]) => [name, value === unlimited ? null : value]));

const pathOf = (name: string): string => `/coppice/v1/teams/${encodeURIComponent(name)}`;
const listText = (list: string[] | null): string => (list ? list.join(',') || 'none' : unlimited);

function printTeams(teams: readonly TeamView[]): void {
  const rows = teams.map(({ name, revoked, maxSandboxes, maxCpus, maxMemoryMb, registries, modelEndpoints }) => [
    name,
    revoked ? 'revoked' : 'active',
    ...[maxSandboxes, maxCpus, maxMemoryMb].map((most) => most ?? unlimited),
    ...[registries, modelEndpoints].map(listText),
  ]);
  printTable([['TEAM', 'STATE', 'SANDBOXES', 'CPUS', 'MEMORY MiB', 'REGISTRIES', 'MODEL ENDPOINTS'], ...rows]);
}

async function sendTeam(command: Command, method: string, path: string, body: object): Promise<void> {
  const team = await apiOf(command).call<TeamView>(method, path, body);
  print(command, team, () => printTeams([team]));
}

async function showUsage(name: string | undefined, _options: unknown, command: Command): Promise<void> {
  const team = await apiOf(command).call<TeamView & { usage: Usage }>(
    'GET',
    name === undefined ? '/coppice/v1/team' : pathOf(name),
  );
  const { running, paused, cpus, memoryMb, volumes, volumeBytes } = team.usage;
  print(command, team, () =>
    printTable([
      [team.name, 'USES', 'QUOTA'],
      ['running sandboxes', running, team.maxSandboxes ?? unlimited],
      ['processors', cpus, team.maxCpus ?? unlimited],
      ['memory, MiB', memoryMb, team.maxMemoryMb ?? unlimited],
      ['paused sandboxes', paused],
      ['volumes', `${volumes} (${sizeText(volumeBytes)})`],
    ]),
  );
}

export function addTeamCommands(program: Command): void {
  const teams = withServerFlags(program.command('teams'))
    .description('make, list, limit and revoke teams')
    .addHelpText('after', examples('teams add vision --max-sandboxes 200', 'keys add vision', 'teams usage vision'));
  teams
    .command('list', { isDefault: true })
    .alias('ls')
    .description('show the teams and their limits')
    .action(async (_options, command: Command) => {
      const all = await apiOf(command).call<TeamView[]>('GET', '/coppice/v1/teams');
      print(command, all, () => printTeams(all));
    });
  withLimitFlags(teams.command('add <name>'))
    .description('make a team; `coppice keys add` then gives it a key')
    .action((name: string, options: object, command: Command) =>
      sendTeam(command, 'POST', '/coppice/v1/teams', { name, ...settingsOf(options) }),
    );
  withLimitFlags(teams.command('set <name>'))
    .description("change a team's limits")
    .action((name: string, options: object, command: Command) =>
      sendTeam(command, 'PATCH', pathOf(name), settingsOf(options)),
    );
  teams.command('usage [name]').description('show what a team uses; by default, your own').action(showUsage);
  teams
    .command('revoke <name>')
    .description("refuse all of a team's keys; its data stays, and its sandboxes run until their timeouts")
    .action((name: string, _options, command: Command) => sendTeam(command, 'PATCH', pathOf(name), { revoked: true }));
  teams
    .command('restore <name>')
    .description("accept a revoked team's keys again")
    .action((name: string, _options, command: Command) => sendTeam(command, 'PATCH', pathOf(name), { revoked: false }));
}

export function addKeyCommands(program: Command): void {
  const keys = withServerFlags(program.command('keys')).description(
    'make, list and revoke API keys, or reseal with a new secret',
  );
  keys
    .command('list', { isDefault: true })
    .alias('ls')
    .description('show the keys, less those of COPPICE_API_KEY')
    .action(async (_options, command: Command) => {
      const all = await apiOf(command).call<KeyView[]>('GET', '/coppice/v1/keys');
      const rows = all.map(({ keyId, team, isAdmin, suffix, createdAt, name }) => [
        keyId,
        team,
        isAdmin ? 'yes' : 'no',
        suffix,
        createdAt,
        name,
      ]);
      print(command, all, () => printTable([['ID', 'TEAM', 'ADMIN', 'ENDS IN', 'MADE', 'NAME'], ...rows]));
    });
  keys
    .command('add <team>')
    .description('make a key and print it; it cannot be shown again')
    .option('--name <text>', 'a note of what it is for')
    .option('--admin', 'let it manage teams, keys and hosts')
    .action(async (team: string, { name, admin }: { name?: string; admin?: true }, command: Command) => {
      const made = await apiOf(command).call<{ key: string }>('POST', '/coppice/v1/keys', {
        team,
        name,
        isAdmin: admin,
      });
      print(command, made, () => console.log(made.key));
    });
  keys
    .command('revoke <id>')
    .description('refuse a key from now on')
    .action((id: string, _options, command: Command) =>
      apiOf(command).call('DELETE', `/coppice/v1/keys/${encodeURIComponent(id)}`),
    );
  keys
    .command('reseal')
    .description('seal what is stored with the present COPPICE_SECRET, so that COPPICE_OLD_SECRET can go')
    .action(async (_options, command: Command) => {
      const resealing = apiOf(command).runJob<{ records: number; unopened: number }>('/coppice/v1/reseal');
      const result = await withProgress('Resealing', resealing);
      print(command, result, () => console.log(`Resealed ${result.records} record(s).`));
      if (result.unopened > 0) {
        throw new Error(
          `${result.unopened} value(s) open with no secret that the cluster has. Check COPPICE_OLD_SECRET`,
        );
      }
    });
}
