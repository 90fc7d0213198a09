import { type Command, Option } from 'commander';
import { Episode } from '../client/episode.js';
import { listEpisodes, type EpisodeFilter } from '../client/episode-list.js';
import type { EpisodeView } from '../domain/rl/episode.js';
import { printBlame, printDiff, printGrade, printSummaries, printTranscript } from './episode-report.js';
import { examples, whole } from './flags.js';
import { counted, print, withJobProgress, withProgress } from './output.js';
import { correctionOf, selectionOf, withCorrectionFlags, withSelectionFlags } from './selection-flags.js';
import { apiOf, withServerFlags } from './settings.js';

interface Options extends Pick<EpisodeFilter, 'rollout' | 'group' | 'sort'> {
  readonly spread: boolean;
  readonly open?: true;
  readonly warned?: true;
  readonly reverse?: true;
  readonly limit: number;
  readonly step?: number;
  readonly from?: number;
  readonly to?: number;
  readonly path?: string;
  readonly nameOnly?: true;
  readonly concurrency?: number;
  readonly json?: true;
}

async function open(id: string, command: Command) {
  const api = apiOf(command);
  const view = await api.call<EpisodeView>(
    'GET',
    `/coppice/v1/episodes/${encodeURIComponent(id.trim().toLowerCase())}`,
  );
  const tests = () => correctionOf(command, api, () => Promise.resolve([view.task]));
  return { api, episode: new Episode(api, view), tests };
}

async function list(options: Options, command: Command): Promise<void> {
  const { rollout, group, spread, open: isOpen, warned, sort = 'start', reverse, limit } = options;
  const isDescending = (sort === 'start' && rollout === undefined) !== (reverse === true);
  const filter = { ...selectionOf(command), rollout, group, open: isOpen, warned, noSpread: !spread || undefined };
  const order = isDescending ? 'desc' : 'asc';
  const { episodes, total, unreadableGroups } = await listEpisodes(
    apiOf(command),
    { ...filter, sort, order },
    limit || Infinity,
  );
  print(command, episodes, () => printSummaries(episodes));
  if (episodes.length < total) console.error(`These are ${episodes.length} of ${total}; --limit 0 shows all.`);
  if (unreadableGroups > 0) throw new Error(`The results of ${counted(unreadableGroups, 'group')} cannot be read`);
}

async function shell(id: string, words: string[], { step, json }: Options, command: Command): Promise<void> {
  if (json && words.length > 0) throw new Error('With --json no command is run; leave out one or the other');
  const { api, episode } = await open(id, command);
  const fork = await withProgress('Forking', episode.fork({ step }));
  if (json) return print(command, fork, () => undefined);
  process.exitCode = await (await import('./episode-shell.js')).enterFork(api, fork, words);
}

async function blame(id: string, { from, to, concurrency, json }: Options, command: Command): Promise<void> {
  const { episode, tests } = await open(id, command);
  const request = { from, to, concurrency, tests: await tests() };
  const found = await withJobProgress('Grading checkpoints', (watch) => episode.blame(request, watch));
  const transcript = json ? undefined : await episode.transcript();
  print(command, found, () => transcript && printBlame(found, transcript));
  if (found.failures.length > 0) process.exitCode = 1;
}

export function addEpisodeCommands(program: Command): void {
  const episodes = program
    .command('episodes')
    .alias('episode')
    .description('find out why an episode scored what it did');
  const subcommand = (usage: string, description: string): Command =>
    withServerFlags(episodes.command(usage)).description(description);
  const stepFlag = ['--step <number>', 'after so many steps; 0 is the set-up (default: the last)', whole] as const;
  const withRangeFlags = (command: Command): Command =>
    command
      .option('--from <step>', '(default: 0, the set-up)', whole)
      .option('--to <step>', '(default: the last)', whole);

  withSelectionFlags(
    subcommand('ls', 'list episodes, newest first, or those of a rollout').option('--rollout <id>', 'only of this'),
  )
    .option('--group <number>', "only of this group of the rollout's", whole)
    .option('--no-spread', "only of the rollout's groups whose rewards are all the same")
    .option('--open', 'only those that have not ended')
    .option('--warned', 'only those whose reward has a warning')
    .addOption(new Option('--sort <by>', 'least first').choices(['task', 'outcome', 'reward', 'steps']))
    .option('--reverse', 'in the opposite order')
    .option('--limit <count>', '0 for all', whole, 100)
    .addHelpText('after', examples('episodes ls --rollout $rollout --failed', 'episodes ls --outcome verifier_error'))
    .action(list);

  subcommand('show <id>', "print its steps, and its verifier's output").action(
    async (id: string, _options, command: Command) => {
      const transcript = await (await open(id, command)).episode.transcript();
      print(command, transcript, () => printTranscript(transcript));
    },
  );

  subcommand(
    'shell <id> [command...]',
    "open a shell in a throwaway fork, with a step's processes, folder and variables",
  )
    .option(...stepFlag)
    .addHelpText('after', examples('episodes shell $id --step 6', 'episodes shell $id --step 6 -- ps aux'))
    .addHelpText('after', '\nWith --json, it prints the fork and leaves it running for five minutes.')
    .action(shell);

  withRangeFlags(subcommand('diff <id>', 'show the files that changed between two steps'))
    .addOption(new Option('--step <number>', 'in this one step').argParser(whole).conflicts(['from', 'to']))
    .option('--path <folder>', 'only in this folder (default: /)')
    .option('--name-only', 'leave out what changed within files')
    .addHelpText('after', examples('episodes diff $id --step 7', 'episodes diff $id --from 2 --to 6 --path /app'))
    .action(async (id: string, { step, from, to, path, nameOnly }: Options, command: Command) => {
      if (step === 0) throw new Error('Step 0 is the set-up, and no step comes before it');
      const range = step === undefined ? { from, to } : { from: step - 1, to: step };
      const diff = await withProgress('Comparing', (await open(id, command)).episode.diff({ ...range, path }));
      print(command, diff, () => printDiff(diff, !nameOnly));
    });

  withCorrectionFlags(
    subcommand('grade <id>', 'run its tests, or corrected ones, in a fork of a step').option(...stepFlag),
  )
    .addHelpText('after', examples('episodes grade $id --step 3', 'episodes grade $id --tests my-set/fix-median'))
    .action(async (id: string, { step }: Options, command: Command) => {
      const { episode, tests } = await open(id, command);
      const grade = await withProgress('Grading', episode.grade(step, await tests()));
      print(command, grade, () => printGrade(grade));
    });

  withCorrectionFlags(
    withRangeFlags(subcommand('blame <id>', 'grade each checkpoint, and show where the reward changed')),
  )
    .option('--concurrency <count>', 'gradings at once (default: 4)', whole)
    .action(blame);
}
