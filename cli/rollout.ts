import { rmSync } from 'node:fs';
import { type Command, Option } from 'commander';
import { Rollout } from '../client/rollout.js';
import type { RolloutRequest, RolloutView } from '../domain/rl/rollout.js';
import { decimal, examples, whole } from './flags.js';
import { print, printTable } from './output.js';
import { addExportCommand } from './rollout-export.js';
import { follow, openResults, progressOf } from './rollout-report.js';
import { apiOf, withServerFlags } from './settings.js';
import { attemptsFlag, concurrencyFlag, readAsFlagged, sendForRollout, withSendingFlags } from './task-flags.js';

interface Options {
  readonly policy: RolloutRequest['policy']['type'];
  readonly group?: number;
  readonly concurrency?: number;
  readonly buildConcurrency?: number;
  readonly skipInvalid?: true;
  readonly agentErrorReward?: number;
  readonly attempts?: number;
  readonly maxSteps?: number;
  readonly stepTimeout?: number;
  readonly checkpointEvery?: number;
  readonly name?: string;
  readonly baseUrl?: string;
  readonly model?: string;
  readonly systemPrompt?: string;
  readonly parameters?: string;
  readonly requestTimeout?: number;
  readonly patience?: number;
  readonly weightsVersion?: string;
  readonly requireTokens?: true;
  readonly commands?: string;
  readonly taskQueue?: string;
  readonly activity?: string;
  readonly out?: string;
  readonly json?: true;
  readonly detach?: true;
}

const flagsOfPolicy = {
  chat: [
    'baseUrl',
    'model',
    'systemPrompt',
    'parameters',
    'requestTimeout',
    'patience',
    'weightsVersion',
    'requireTokens',
    'commands',
  ],
  activity: ['taskQueue', 'activity'],
} as const;
const flagOf = (key: string): string => `--${key.replace(/[A-Z]/g, '-$&').toLowerCase()}`;

function policyOf(options: Options): unknown {
  const { policy: type, taskQueue, activity } = options;
  for (const [owner, keys] of Object.entries(flagsOfPolicy)) {
    const stray = keys.find((key) => owner !== type && options[key] !== undefined);
    if (stray) throw new Error(`${flagOf(stray)} is for --policy ${owner}`);
  }
  if (type === 'chat') return chatPolicyOf(options);
  if (type !== 'activity') return { type };
  if (taskQueue === undefined) throw new Error('--policy activity needs --task-queue');
  return { type, taskQueue, activity };
}

function chatPolicyOf(options: Options): unknown {
  const { policy: type, baseUrl, model, systemPrompt } = options;
  if (baseUrl === undefined || model === undefined) throw new Error('--policy chat needs --base-url and --model');
  try {
    const parameters: unknown = JSON.parse(options.parameters ?? '{}');
    return {
      type,
      baseUrl,
      model,
      systemPrompt,
      parameters,
      timeoutSeconds: options.requestTimeout,
      patienceSeconds: options.patience,
      weightsVersion: options.weightsVersion,
      requireTokens: options.requireTokens,
      commands: options.commands,
      apiKey: process.env.COPPICE_CHAT_API_KEY || undefined,
    };
  } catch (cause) {
    throw new Error(`--parameters must be JSON, such as '{"temperature": 1}'`, { cause });
  }
}

async function start(path: string, options: Options, command: Command): Promise<void> {
  const [{ rolloutRequestSchema }, { checked }, { Coppice }] = await Promise.all([
    import('../domain/rl/rollout.js'),
    import('../domain/checked.js'),
    import('../client/index.js'),
  ]);
  const { group: groupSize, concurrency, buildConcurrency, attempts, name, out } = options;
  const { maxSteps, stepTimeout: stepTimeoutSeconds, checkpointEvery, agentErrorReward } = options;
  const asked = {
    policy: policyOf(options),
    groupSize,
    concurrency,
    buildConcurrency,
    attempts,
    name,
    episode: { maxSteps, stepTimeoutSeconds, checkpointEvery, agentErrorReward },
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

export function addRolloutCommands(program: Command): void {
  const rollout = program.command('rollout').description('run a policy on tasks, and grade it');
  const subcommand = (usage: string, isDefault = false): Command =>
    withServerFlags(rollout.command(usage, { isDefault }));
  const outFlag = ['--out <file>', 'write a line of JSON for each episode'] as const;

  const run = subcommand('run <tasks>', true)
    .description(
      "start a rollout of a Harbor task's folder, a folder of those, or a JSON Lines file; `run` may be left out",
    )
    .addOption(
      new Option('--policy <type>', 'who acts').choices(['oracle', 'noop', 'chat', 'activity']).makeOptionMandatory(),
    )
    .option('--group <size>', 'episodes of each task (default: 1)', whole)
    .addOption(concurrencyFlag())
    .addOption(attemptsFlag())
    .option('--max-steps <count>', 'then an episode is truncated (default: 100)', whole)
    .option('--step-timeout <seconds>', 'for each command (default: 600)', whole)
    .option('--checkpoint-every <steps>', 'steps between checkpoints; 0 for none (default: 1)', whole)
    .option('--agent-error-reward <reward>', 'for an agent that breaks its verifier or its guest (default: 0)', decimal)
    .option('--name <text>', 'shown in lists')
    .option('--base-url <url>', 'chat: up to /chat/completions; a key goes in COPPICE_CHAT_API_KEY')
    .option('--model <name>', 'chat: the model')
    .option('--system-prompt <text>', 'chat: in place of the built-in one')
    .option('--parameters <json>', 'chat: added to each request')
    .option('--request-timeout <seconds>', 'chat: then a request is sent again (default: 3600)', whole)
    .option('--patience <seconds>', 'chat: how long the server may keep failing (default: 900)', whole)
    .option('--weights-version <name>', 'chat: recorded with each turn, unless the server names its own')
    .option('--require-tokens', 'chat: fail an episode whose server gives no token ids or logprobs')
    .addOption(
      new Option('--commands <form>', 'chat: how the model gives a command (default: tool)').choices([
        'tool',
        'fenced',
      ]),
    )
    .option('--task-queue <name>', "activity: where your policy's worker listens")
    .option('--activity <name>', 'activity: its name (default: act)')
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

  const verbs = {
    pause: 'start nothing new, and ask the policy nothing',
    resume: 'go on after a pause',
    cancel: 'end it, and free its VMs',
  };
  for (const verb of ['pause', 'resume', 'cancel'] as const) {
    subcommand(`${verb} <id>`)
      .description(verbs[verb])
      .action(async (id: string, _options, command: Command) => {
        const view = await new Rollout(apiOf(command), id)[verb]();
        print(command, view, () => console.log(progressOf(view)));
      });
  }
}
