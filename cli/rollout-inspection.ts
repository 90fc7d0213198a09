/** The commands that look into a rollout, or do a part of it again. */
import { rmSync } from 'node:fs';
import { type Command, Option } from 'commander';
import { listEpisodes } from '../client/episode-list.js';
import { Rollout } from '../client/rollout.js';
import type { RolloutView } from '../domain/rl/rollout.js';
import type { Comparison, RolloutReport, RolloutStorage } from '../domain/rl/summaries.js';
import { examples, whole } from './flags.js';
import { counted, plain, print, printTable, sizeText, withJobProgress, withProgress } from './output.js';
import { follow, openResults, printSummary, progressOf } from './rollout-report.js';
import { correctionOf, selectionOf, withCorrectionFlags, withSelectionFlags } from './selection-flags.js';
import { apiOf } from './settings.js';

interface Options {
  readonly wholeGroups?: true;
  readonly name?: string;
  readonly concurrency?: number;
  readonly out?: string;
  readonly detach?: true;
  readonly json?: true;
}

const scoreText = (score: number | null): string => score?.toFixed(3) ?? '-';

function printRollout(view: RolloutView, report: RolloutReport, storage: RolloutStorage): void {
  const about = storage.isEstimate ? 'about ' : '';
  const outcomes = Object.entries(view.progress.outcomes).flatMap(([name, count]) =>
    count > 0 ? `${count} ${name}` : [],
  );
  const facts = {
    Rollout: view.rolloutId,
    Name: view.name,
    'Retry of': view.retryOf,
    Policy: view.policy,
    State: view.error === undefined ? view.state : `${view.state}: ${view.error}`,
    Progress: view.endedAt === null ? progressOf(view) : `${view.progress.finished}/${view.progress.total} episodes`,
    Outcomes: outcomes.join(', '),
    Warning: view.warning,
    Warnings: report.withWarning > 0 && `on ${counted(report.withWarning, 'reward')}; see episodes ls --warned`,
    'No spread': view.groupSize > 1 && `${report.groupsWithNoSpread} of ${counted(report.groups, 'group')}`,
    Regraded: view.regradedAt,
    Kept: `${counted(report.kept, 'episode')}${report.firstExpiry ? `; the first expires at ${report.firstExpiry}` : ''}`,
    Holds: `${about}${sizeText(storage.checkpointBytes)} in ${counted(storage.checkpoints, 'checkpoint')}, and ${about}${sizeText(storage.stepBytes)} of steps`,
  };
  printTable(Object.entries(facts).flatMap(([name, value]) => (value ? [[name, value]] : [])));
}

async function show(id: string, { json }: Options, command: Command): Promise<void> {
  const api = apiOf(command);
  const rollout = new Rollout(api, id);
  const view = await rollout.describe();
  const [report, storage] = await withProgress('Measuring', Promise.all([rollout.report(), rollout.storage()]));
  print(command, { ...view, report, storage }, () => printRollout(view, report, storage));
  if (json) return;
  const { episodes } = await listEpisodes(api, { rollout: id, open: false });
  if (episodes.length === 0) return;
  console.log();
  printSummary(episodes, view.groupSize);
}

async function retry(id: string, { wholeGroups, name, out, detach, json }: Options, command: Command): Promise<void> {
  const results = openResults(out, 'wx');
  const retried = await new Rollout(apiOf(command), id)
    .retry({ ...selectionOf(command), wholeGroups, name })
    .catch((error: unknown) => {
      if (out !== undefined) rmSync(out);
      throw error;
    });
  if (detach) return console.log(retried.rolloutId);
  console.error(`Rollout ${retried.rolloutId}`);
  await follow(retried, results, json ?? false);
}

async function regrade(id: string, { concurrency }: Options, command: Command): Promise<void> {
  const api = apiOf(command);
  const rollout = new Rollout(api, id);
  const before = await rollout.describe();
  const selection = selectionOf(command);
  const taskNames = async () =>
    (await listEpisodes(api, { ...selection, rollout: id })).episodes.map(({ task }) => task);
  const request = { ...selection, concurrency, tests: await correctionOf(command, api, taskNames) };
  const counts = await withJobProgress('Regrading', (watch) => rollout.regrade(request, watch));
  const means = [before, await rollout.describe()].map(({ progress }) => scoreText(progress.meanReward));
  print(command, counts, () => {
    console.log(
      `Regraded ${counted(counts.regraded, 'episode')}, and ${counts.changed} changed. Mean reward ${means.join(' → ')}`,
    );
  });
  if (counts.skipped > 0) {
    console.error(`${counted(counts.skipped, 'episode')} kept the old grade, for lack of a kept last checkpoint.`);
  }
  if (counts.failed > 0) {
    throw new Error(`${counted(counts.failed, 'episode')} could not be regraded: ${plain(counts.error ?? '')}`);
  }
}

function printComparison({ tasks, shared }: Comparison): void {
  const signed = (value: number | null): string => (value !== null && value > 0 ? '+' : '') + scoreText(value);
  const overall = shared.a === null || shared.b === null ? null : shared.b - shared.a;
  printTable([
    ['TASK', 'A', 'B', 'B - A', 'EPISODES'],
    ...tasks.map(({ task, a, b, difference }) => [
      task,
      scoreText(a.meanReward),
      scoreText(b.meanReward),
      signed(difference),
      `${a.episodes}, ${b.episodes}`,
    ]),
    ['in both', scoreText(shared.a), scoreText(shared.b), signed(overall), ''],
  ]);
  console.log(
    `B is better at ${counted(shared.better, 'task')}, worse at ${shared.worse}, and the same at ${shared.same}.`,
  );
}

export function addRolloutInspectionCommands(subcommand: (usage: string) => Command): void {
  subcommand('show <id>').description('show its state, its rewards by task, and the bytes that it holds').action(show);

  withSelectionFlags(subcommand('retry <id>'))
    .description('run some of its episodes again, as a new rollout; by default, those that got no reward or never ran')
    .option('--whole-groups', 'run all of each group that has such an episode')
    .option('--name <text>', 'of the new rollout')
    .option('--out <file>', 'write a line of JSON for each episode')
    .addOption(new Option('--detach', "print the new rollout's id, and do not wait").conflicts('out'))
    .addHelpText('after', examples('rollout retry $id --outcome agent_timeout', 'rollout retry $id --task fix-median'))
    .action(retry);

  withCorrectionFlags(withSelectionFlags(subcommand('regrade <id>')))
    .description('grade its kept episodes again, with no call to the policy; the old grades stay on record')
    .option('--concurrency <count>', 'gradings at once (default: 4)', whole)
    .addHelpText(
      'after',
      examples('rollout regrade $id --tests my-set', 'rollout regrade $id --outcome verifier_error'),
    )
    .action(regrade);

  subcommand('compare <a> <b>')
    .description('show the mean rewards of two rollouts, task by task')
    .action(async (a: string, b: string, _options, command: Command) => {
      const comparison = await new Rollout(apiOf(command), a).compare(b);
      print(command, comparison, () => printComparison(comparison));
    });
}
