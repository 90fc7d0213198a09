import { existsSync, rmSync } from 'node:fs';
import { type Command, Option } from 'commander';
import { Rollout } from '../client/rollout.js';
import type { RolloutView } from '../domain/rl/rollout.js';
import { decimal, duration, examples, whole } from './flags.js';
import { print, printTable, withProgress } from './output.js';
import { policyOf, type PolicyOptions, withPolicyFlags } from './policy-flags.js';
import { addExportCommand } from './rollout-export.js';
import { addRolloutInspectionCommands } from './rollout-inspection.js';
import { follow, openResults, progressOf } from './rollout-report.js';
import { apiOf, withServerFlags } from './settings.js';
import { nearestName } from './suggest.js';
import { attemptsFlag, concurrencyFlag, readAsFlagged, sendForRollout, withSendingFlags } from './task-flags.js';

interface Options extends PolicyOptions {
  readonly group?: number;
  readonly concurrency?: number;
  readonly buildConcurrency?: number;
  readonly skipInvalid?: true;
  readonly agentErrorReward?: number;
  readonly attempts?: number;
  readonly maxSteps?: number;
  readonly stepTimeout?: number;
  readonly checkpointEvery?: number;
  readonly keep?: string;
  readonly keepFor?: number;
  readonly name?: string;
  readonly tree?: string;
  readonly treeRoots?: number;
  readonly treeRounds?: number;
  readonly treeFanOut?: number;
  readonly treeSeed?: number;
  readonly out?: string;
  readonly json?: true;
  readonly detach?: true;
}

function treeOf({ tree, treeRoots, treeRounds, treeFanOut, treeSeed }: Options): object | undefined {
  const shape = { roots: treeRoots, rounds: treeRounds, fanOut: treeFanOut, seed: treeSeed };
  if (tree !== undefined) return { branchAt: tree, ...shape };
  if (Object.values(shape).some((value) => value !== undefined)) throw new Error('The --tree-… flags need --tree');
  return undefined;
}

async function start(path: string, options: Options, command: Command): Promise<void> {
  const [{ rolloutRequestSchema }, { checked }, { Coppice }] = await Promise.all([
    import('../domain/rl/rollout.js'),
    import('../domain/checked.js'),
    import('../client/index.js'),
  ]);
  const { group: groupSize, concurrency, buildConcurrency, attempts, name, out } = options;
  const { maxSteps, stepTimeout: stepTimeoutSeconds, checkpointEvery, agentErrorReward, keep, keepFor } = options;
  if (keepFor !== undefined && keep === undefined) throw new Error('--keep-for needs --keep failed or --keep all');
  const asked = {
    policy: policyOf(options),
    groupSize,
    tree: treeOf(options),
    concurrency,
    buildConcurrency,
    attempts,
    name,
    episode: { maxSteps, stepTimeoutSeconds, checkpointEvery, agentErrorReward, keep, keepSeconds: keepFor },
  };
  const request = checked(rolloutRequestSchema.omit({ tasks: true }), asked);
  const local = await readAsFlagged(command, path, options.policy === 'oracle' ? 'oracle' : 'agent');

  const api = apiOf(command);
  const file = openResults(out, 'wx');
  // Or the empty file would block the same command next time.
  const removeResults = (): void => {
    if (out !== undefined) rmSync(out, { force: true });
  };
  const giveUp = (signal: NodeJS.Signals): void => {
    removeResults();
    process.kill(process.pid, signal);
  };
  process.once('SIGINT', giveUp).once('SIGTERM', giveUp);
  let rollout: Rollout;
  try {
    const tasks = await sendForRollout(api, local, options.skipInvalid);
    rollout = await new Coppice({ url: api.url, apiKey: api.key }).startRollout({ ...request, tasks });
  } catch (error) {
    removeResults();
    throw error;
  } finally {
    process.off('SIGINT', giveUp).off('SIGTERM', giveUp);
  }
  if (options.detach) return console.log(rollout.rolloutId);
  console.error(`Rollout ${rollout.rolloutId}`);
  await follow(rollout, file, options.json ?? false);
}

/** Since `run` may be left out, any other word would be taken for its tasks. */
function refuseUnknownCommand(rollout: Command): void {
  const [word = ''] = rollout.args;
  const names = rollout.commands.map((command) => command.name());
  if (!/^[a-z][a-z-]*$/i.test(word) || names.includes(word) || existsSync(word)) return;
  const nearest = nearestName(word, names);
  const remedy = nearest === undefined ? `The commands are ${names.join(', ')}.` : `Did you mean ${nearest}?`;
  throw new Error(`'${word}' is no command of \`coppice rollout\`, and no file or folder. ${remedy}`);
}

export function addRolloutCommands(program: Command): void {
  const rollout = program.command('rollout').description('run a policy on tasks, and grade it');
  rollout.hook('preSubcommand', refuseUnknownCommand);
  const subcommand = (usage: string, isDefault = false): Command =>
    withServerFlags(rollout.command(usage, { isDefault }));
  const outFlag = ['--out <file>', 'write a line of JSON for each episode'] as const;

  const run = withPolicyFlags(subcommand('run <tasks>', true))
    .description(
      "start a rollout of a Harbor task's folder, a folder of those, or a JSON Lines file; `run` may be left out",
    )
    .option('--group <size>', 'episodes of each task (default: 1)', whole)
    .addOption(concurrencyFlag())
    .addOption(attemptsFlag())
    .option('--max-steps <count>', 'then an episode is truncated (default: 100)', whole)
    .option('--step-timeout <seconds>', 'for each command (default: 600)', whole)
    .option('--checkpoint-every <steps>', 'steps between checkpoints; 0 for none (default: 1)', whole)
    .option('--agent-error-reward <reward>', 'for an agent that breaks its verifier or its guest (default: 0)', decimal)
    .addOption(
      new Option('--keep <episodes>', 'whose checkpoints to keep, for `coppice episodes` (default: none)').choices([
        'none',
        'failed',
        'all',
      ]),
    )
    .option('--keep-for <time>', 'such as 90m, 12h or 3d (default: 7d)', duration)
    .option('--name <text>', 'shown in lists')
    .addOption(new Option('--tree <where>', 'make each group a tree, and branch there').choices(['random', 'entropy']))
    .option('--tree-roots <count>', 'leaves that start at the set-up (default: 1)', whole)
    .option('--tree-rounds <count>', 'in which the rest start (default: 3)', whole)
    .option('--tree-fan-out <count>', 'leaves at each chosen point (default: 1)', whole)
    .option('--tree-seed <number>', 'of the random choice', whole)
    .option(...outFlag)
    .addOption(new Option('--detach', "print the rollout's id, and do not wait").conflicts('out'))
    .addHelpText(
      'after',
      examples(
        'rollout examples/tasks --policy oracle --group 4 --out results.jsonl',
        "rollout my-set --policy oracle -i 'git-*' -l 20 --skip-invalid --timeout-multiplier 2",
        'rollout tasks.jsonl --policy chat --base-url http://127.0.0.1:8000/v1 --model qwen',
      ),
    );
  withSendingFlags(run).action(start);

  subcommand('attach <id>')
    .description('follow a rollout from its first result; --out is written anew')
    .option(...outFlag)
    .action(async (id: string, { out, json }: Options, command: Command) => {
      const attached = new Rollout(apiOf(command), id);
      await attached.describe();
      await follow(attached, openResults(out, 'w'), json ?? false);
    });

  addExportCommand(subcommand('export <id>'));
  addRolloutInspectionCommands(subcommand);

  subcommand('ls')
    .description('show the rollouts, newest first')
    .action(async (_options, command: Command) => {
      const views = await apiOf(command).list<RolloutView>('/coppice/v1/rollouts');
      const rows = views.map((view) => [
        view.rolloutId,
        view.name ?? '-',
        view.policy,
        view.createdAt,
        progressOf(view),
      ]);
      print(command, views, () => printTable([['ROLLOUT', 'NAME', 'POLICY', 'STARTED', 'PROGRESS'], ...rows]));
    });

  subcommand('rm <ids...>')
    .description('delete rollouts that have ended, with their results, trajectories and kept checkpoints')
    .action(async (ids: string[], _options, command: Command) => {
      const removed = [];
      for (const rolloutId of ids) {
        const { objects, bytes } = await withProgress(
          `Removing ${rolloutId}`,
          new Rollout(apiOf(command), rolloutId).remove(),
        );
        removed.push({ rolloutId, objects, bytes });
        if (!command.optsWithGlobals<Options>().json) {
          console.log(`Removed ${rolloutId}: ${objects} object(s), ${(bytes / 2 ** 20).toFixed(1)} MiB.`);
        }
      }
      print(command, removed, () => undefined);
    });

  const verbs = {
    pause: 'start nothing new, and ask the policy nothing',
    resume: 'go on after a pause',
    cancel: 'end it, and free its VMs',
  };
  for (const verb of ['pause', 'resume', 'cancel'] as const) {
    const sending = subcommand(`${verb} <id>`).description(verbs[verb]);
    if (verb === 'resume') sending.option('--weights-version <name>', 'recorded with later turns');
    sending.action(async (id: string, { weightsVersion }: Options, command: Command) => {
      const view = await new Rollout(apiOf(command), id)[verb](weightsVersion);
      print(command, view, () => console.log(progressOf(view)));
    });
  }
}
