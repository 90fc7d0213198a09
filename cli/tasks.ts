import type { Command } from 'commander';
import type { AddedTask } from '../client/tasks/send.js';
import { unreadGroups } from '../client/rollout.js';
import type { Result } from '../domain/rl/rollout.js';
import { examples, whole, withJsonFlag } from './flags.js';
import { plain, print, printTable } from './output.js';
import { causeOf, watch } from './rollout-report.js';
import { apiOf, withServerFlags } from './settings.js';
import {
  attemptsFlag,
  concurrencyFlag,
  lineOf,
  readAsFlagged,
  sayNotes,
  saySkipped,
  sendForRollout,
  sendWithProgress,
  taskOptionsOf,
  withSendingFlags,
  withTaskFlags,
} from './task-flags.js';
import { judgeTask } from './task-verdicts.js';

interface Options {
  readonly skipInvalid?: true;
  readonly deferBuilds?: true;
  readonly buildConcurrency?: number;
  readonly group?: number;
  readonly concurrency?: number;
  readonly attempts?: number;
}

async function checkedSizes({ group: groupSize = 2, concurrency, buildConcurrency, attempts }: Options) {
  const { rolloutRequestSchema } = await import('../domain/rl/rollout.js');
  const { checked } = await import('../domain/checked.js');
  const schema = rolloutRequestSchema.omit({ tasks: true, policy: true });
  return checked(schema, { groupSize, concurrency, buildConcurrency, attempts });
}

async function check(path: string, _options: Options, command: Command): Promise<void> {
  const { checkTasks } = await import('../client/tasks/tasks.js');
  const { accepted, refused } = await checkTasks(path, { ...(await taskOptionsOf(command)), purpose: 'check' });
  print(command, { accepted: accepted.map(({ name, where, notes }) => ({ name, where, notes })), refused }, () => {
    sayNotes(accepted);
    for (const remark of refused) console.log(lineOf(remark));
    console.log(`accepted ${accepted.length} of ${accepted.length + refused.length}`);
  });
  if (refused.length > 0) process.exitCode = 1;
}

async function add(path: string, options: Options, command: Command): Promise<void> {
  const { requireAdded } = await import('../client/tasks/send.js');
  const { buildConcurrency } = await checkedSizes(options);
  const tasks = await readAsFlagged(command, path);
  const sent = await sendWithProgress(apiOf(command), tasks, { deferBuilds: options.deferBuilds, buildConcurrency });
  print(command, sent.added, () => {
    for (const { taskId, name } of sent.added) console.log(`${taskId}  ${plain(name)}`);
  });
  requireAdded(sent, options.skipInvalid, saySkipped);
}

async function validate(path: string, options: Options, command: Command): Promise<void> {
  const { Coppice } = await import('../client/index.js');
  const sizes = await checkedSizes(options);
  const local = await readAsFlagged(command, path);
  const api = apiOf(command);
  const tasks = await sendForRollout(api, local, options.skipInvalid);

  async function run(type: 'oracle' | 'noop', some: readonly AddedTask[]): Promise<(task: AddedTask) => Result[]> {
    const byTask = new Map<string, Result[]>();
    if (some.length > 0) {
      const request = { ...sizes, name: 'tasks validate', tasks: some, policy: { type } };
      const rollout = await new Coppice({ url: api.url, apiKey: api.key }).startRollout(request);
      console.error(`Rollout ${rollout.rolloutId} (${type})`);
      const view = await watch(rollout, (result) =>
        byTask.set(result.task, [...(byTask.get(result.task) ?? []), result]),
      );
      if (view.state !== 'completed') {
        throw new Error(`Rollout ${rollout.rolloutId} ended as ${view.state}${causeOf(view)}`);
      }
      if (view.unread.length > 0) throw unreadGroups(view.unread);
    }
    return ({ name }) => byTask.get(name) ?? [];
  }

  const solved = new Set(local.filter(({ hasSolution }) => hasSolution).map(({ name }) => name));
  const oracleOf = await run(
    'oracle',
    tasks.filter(({ name }) => solved.has(name)),
  );
  // A build or a set-up that has just failed is not tried again.
  const mayBegin = (task: AddedTask) => !solved.has(task.name) || oracleOf(task).some(({ trajectory }) => trajectory);
  const noopOf = await run('noop', tasks.filter(mayBegin));

  const judged = tasks.map((task) => ({ ...task, ...judgeTask(oracleOf(task), noopOf(task)) }));
  const listed = judged.filter(({ verdict }) => verdict !== 'valid');
  print(command, judged, () => {
    const shown = (rewards: (number | null)[]): string => rewards.map(String).join(',') || '-';
    const rows = listed.map(({ name, verdict, oracle, noop, cause }) => [
      name,
      verdict,
      shown(oracle),
      shown(noop),
      cause?.slice(0, 300) ?? '',
    ]);
    if (rows.length > 0) printTable([['TASK', 'VERDICT', 'ORACLE', 'NO-OP', 'CAUSE'], ...rows]);
    console.log(`valid ${judged.length - listed.length} of ${judged.length}`);
  });
  if (listed.some(({ verdict }) => verdict !== 'no solution')) process.exitCode = 1;
}

export function addTaskCommands(program: Command): void {
  const tasks = program
    .command('tasks')
    .description("check, try and add a Harbor task's folder, a folder of those, or a JSON Lines file")
    .addHelpText('after', examples('tasks check examples/tasks', "tasks validate examples/tasks -i 'fix-*' --group 4"));

  withJsonFlag(withTaskFlags(tasks.command('check <tasks>')))
    .description('say which tasks would be refused, and why; needs no server')
    .action(check);

  withSendingFlags(withServerFlags(tasks.command('validate <tasks>')))
    .description('run the oracle and the no-op, and list the tasks that are broken, trivial or flaky')
    .option('--group <size>', 'episodes of each task with each of the two (default: 2)', whole)
    .addOption(concurrencyFlag())
    .addOption(attemptsFlag())
    .action(validate);

  withSendingFlags(withServerFlags(tasks.command('add <tasks>')))
    .description("build and upload, and print each task's id and name")
    .option('--defer-builds', 'leave each build to the first rollout that needs it')
    .action(add);
}
