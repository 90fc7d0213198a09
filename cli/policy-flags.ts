/** The flags of `coppice rollout` that say who acts. */
import { type Command, Option } from 'commander';
import type { PolicyRequest } from '../domain/rl/policy.js';
import { repeated, whole } from './flags.js';

export interface PolicyOptions {
  readonly policy: PolicyRequest['type'];
  readonly baseUrl?: string;
  readonly model?: string;
  readonly parameters?: string;
  readonly requestTimeout?: number;
  readonly patience?: number;
  readonly weightsVersion?: string;
  readonly requireTokens?: true;
  readonly systemPrompt?: string;
  readonly commands?: string;
  readonly agentCommand?: string;
  readonly agentInstall?: string;
  readonly agentInstallOnline?: true;
  readonly agentEnv?: readonly string[];
  readonly silence?: number;
  readonly taskQueue?: string;
  readonly activity?: string;
}

const owners: readonly (readonly [PolicyOptions['policy'][], (keyof PolicyOptions)[]])[] = [
  [
    ['chat', 'agent'],
    ['baseUrl', 'model', 'parameters', 'requestTimeout', 'patience', 'weightsVersion', 'requireTokens'],
  ],
  [['chat'], ['systemPrompt', 'commands']],
  [['agent'], ['agentCommand', 'agentInstall', 'agentInstallOnline', 'agentEnv', 'silence']],
  [['activity'], ['taskQueue', 'activity']],
];
const flagOf = (key: string): string => `--${key.replace(/[A-Z]/g, '-$&').toLowerCase()}`;

function parametersOf(text = '{}'): unknown {
  try {
    return JSON.parse(text);
  } catch (cause) {
    throw new Error(`--parameters must be JSON, such as '{"temperature": 1}'`, { cause });
  }
}

function modelOf(options: PolicyOptions): object {
  const { policy: type, baseUrl, model, weightsVersion, requireTokens } = options;
  if (baseUrl === undefined || model === undefined) throw new Error(`--policy ${type} needs --base-url and --model`);
  return {
    type,
    baseUrl,
    model,
    weightsVersion,
    requireTokens,
    parameters: parametersOf(options.parameters),
    timeoutSeconds: options.requestTimeout,
    patienceSeconds: options.patience,
    apiKey: process.env.COPPICE_CHAT_API_KEY || undefined,
  };
}

function variableOf(given: string): [string, string] {
  const [, name, value] = /^([^=]+)=(.*)$/s.exec(given) ?? [];
  if (name === undefined || value === undefined) throw new Error('--agent-env takes NAME=VALUE');
  return [name, value];
}

function agentOf(options: PolicyOptions): object {
  const { agentCommand: command, agentInstall: install, agentEnv, silence: silenceSeconds } = options;
  if (command === undefined) throw new Error('--policy agent needs --agent-command');
  const env = agentEnv && Object.fromEntries(agentEnv.map(variableOf));
  return { command, install, env, silenceSeconds, installNetwork: options.agentInstallOnline && {} };
}

export function policyOf(options: PolicyOptions): unknown {
  const { policy: type, taskQueue, activity, systemPrompt, commands } = options;
  for (const [types, keys] of owners) {
    const stray = keys.find((key) => !types.includes(type) && options[key] !== undefined);
    if (stray) throw new Error(`${flagOf(stray)} is for --policy ${types.join(' or ')}`);
  }
  if (type === 'chat') return { ...modelOf(options), systemPrompt, commands };
  if (type === 'agent') return { ...modelOf(options), ...agentOf(options) };
  if (type !== 'activity') return { type };
  if (taskQueue === undefined) throw new Error('--policy activity needs --task-queue');
  return { type, taskQueue, activity };
}

export const withPolicyFlags = (command: Command): Command =>
  command
    .addOption(
      new Option('--policy <type>', 'who acts')
        .choices(['oracle', 'noop', 'chat', 'agent', 'activity'])
        .makeOptionMandatory(),
    )
    .option('--base-url <url>', 'chat, agent: up to /chat/completions; a key goes in COPPICE_CHAT_API_KEY')
    .option('--model <name>', 'chat, agent: the model')
    .option('--parameters <json>', 'chat, agent: added to each request')
    .option('--request-timeout <seconds>', 'chat, agent: then a request is sent again (default: 3600)', whole)
    .option('--patience <seconds>', 'chat, agent: how long the server may keep failing (default: 900)', whole)
    .option('--weights-version <name>', 'chat, agent: recorded with each turn, unless the server names its own')
    .option('--require-tokens', 'chat, agent: fail an episode whose server gives no token ids or logprobs')
    .option('--system-prompt <text>', 'chat: in place of the built-in one')
    .addOption(
      new Option('--commands <form>', 'chat: how the model gives a command (default: tool)').choices([
        'tool',
        'fenced',
      ]),
    )
    .option('--agent-command <script>', 'agent: runs it in the guest')
    .option('--agent-install <script>', 'agent: runs as root, once for each group')
    .option('--agent-install-online', "agent: the installation reaches the internet, whatever the task's rules")
    .option('--agent-env <NAME=VALUE>', 'agent: a variable of both; may be repeated', repeated)
    .option('--silence <seconds>', 'agent: the longest that it may go without calling the model (default: 3600)', whole)
    .option('--task-queue <name>', "activity: where your policy's worker listens")
    .option('--activity <name>', 'activity: its name (default: act)');
