/** The flags that select episodes, and those that correct a task's tests. */
import { basename, normalize } from 'node:path';
import { type Command, InvalidArgumentError, Option } from 'commander';
import type { Connection } from '../client/connection.js';
import { readNamedText } from '../client/text-files.js';
import type { Outcome } from '../domain/rl/episode.js';
import type { CorrectionRequest, Selection } from '../domain/rl/inspection.js';
import { noOutcomes } from '../domain/rl/rollout-view.js';
import { decimal, repeated } from './flags.js';
import { sayNotes, sendWithProgress } from './task-flags.js';

interface Options {
  readonly task?: string[];
  readonly outcome?: Outcome[];
  readonly reward?: number;
  readonly minReward?: number;
  readonly maxReward?: number;
  readonly failed?: true;
  readonly tests?: string;
  readonly testFile?: string[];
  readonly verify?: string;
}

function outcomes(text: string, earlier: string[] = []): string[] {
  const given = text.split(',').map((name) => name.trim().toLowerCase().replace('-', '_'));
  if (given.every((name) => Object.hasOwn(noOutcomes, name))) return [...earlier, ...given];
  throw new InvalidArgumentError(`It must be ${Object.keys(noOutcomes).join(', ')}, or several of those.`);
}

export const withSelectionFlags = (command: Command): Command =>
  command
    .option('--task <name>', 'only of this task; may be repeated', repeated)
    .option('--outcome <names>', 'only with this outcome, such as verifier_error; may be repeated', outcomes)
    .addOption(
      new Option('--reward <number>', 'only with this reward').argParser(decimal).conflicts(['minReward', 'maxReward']),
    )
    .option('--min-reward <number>', 'only with this reward or more', decimal)
    .option('--max-reward <number>', 'only with this reward or less', decimal)
    .option('--failed', 'only with a reward under 1, or with none');

export function selectionOf(command: Command): Selection {
  const { task, outcome, reward, minReward = reward, maxReward = reward, failed } = command.opts<Options>();
  return { tasks: task, outcomes: outcome, minReward, maxReward, failed };
}

export const withCorrectionFlags = (command: Command): Command =>
  command
    .option(
      '--tests <tasks>',
      'corrected tasks, as `rollout` takes them; the tests of the one with the same name are used',
    )
    .option(
      '--test-file <file>',
      'put it in /tests: a.py as /tests/a.py, and x/tests/unit/a.py as /tests/unit/a.py; may be repeated',
      repeated,
    )
    .option('--verify <command>', "in place of the verifier's command");

/** Of a set, only the tasks that have one of those names are sent. */
async function sendCorrected(api: Connection, path: string, names: ReadonlySet<string>): Promise<string[]> {
  const [{ checkTasks, errorOfFaults }, { requireAdded }] = await Promise.all([
    import('../client/tasks/tasks.js'),
    import('../client/tasks/send.js'),
  ]);
  const { accepted, refused } = await checkTasks(path);
  const wanted = accepted.filter(({ name }) => names.has(name));
  if (refused.length > 0 && wanted.length < names.size) {
    throw errorOfFaults(`${refused.length} task(s) cannot run:`, refused);
  }
  if (wanted.length === 0) throw new Error(`${path} has no task named ${[...names].slice(0, 5).join(' or ')}`);
  sayNotes(wanted);
  return requireAdded(await sendWithProgress(api, wanted, {})).map(({ taskId }) => taskId);
}

/** One that is in a folder named `tests` keeps its place below that. */
function readTestFiles(paths: readonly string[]): Record<string, string> {
  const files = new Map<string, string>();
  for (const path of paths) {
    const place = /.*\/tests\/(.+)/.exec(`/${normalize(path)}`)?.[1] ?? basename(path);
    if (files.has(place)) throw new Error(`Two test files would both be /tests/${place}`);
    files.set(place, readNamedText(path));
  }
  return Object.fromEntries(files);
}

export async function correctionOf(
  command: Command,
  api: Connection,
  taskNames: () => Promise<string[]>,
): Promise<CorrectionRequest | undefined> {
  const { tests, testFile, verify } = command.opts<Options>();
  if ((tests ?? testFile ?? verify) === undefined) return undefined;
  return {
    files: testFile && readTestFiles(testFile),
    tasks: tests === undefined ? undefined : await sendCorrected(api, tests, new Set(await taskNames())),
    command: verify,
  };
}
