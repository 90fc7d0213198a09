import { type Command, Option } from 'commander';
import { Connection } from '../client/connection.js';
import { driverNames } from '../domain/fleet/machine.js';
import { type Config, configKeys, readConfig, variableFor } from '../domain/process/config.js';
import { fileKeyFor, readConfigFile } from './config-file.js';
import { withJsonFlag } from './flags.js';
import { apiUrlOf, rememberedPort, withLocalSecrets } from './local-settings.js';
import { didYouMean } from './suggest.js';

/** The settings that have a flag as well as a variable. Secrets have none, since `ps` would show them. */
const flags = {
  port: ['--port <port>', "the API's port; Temporal, its UI and the hosts take the next ones (default: 8400)"],
  dataDir: ['--data-dir <folder>', 'where everything is kept (default: ~/.local/share/coppice)'],
  vmm: ['--vmm <name>', `auto, ${driverNames.join(' or ')} (default: auto)`],
  hosts: ['--hosts <count>', 'how many hosts to run on this machine (default: 1)'],
  listen: ['--listen <address>', 'the address to listen on (default: 127.0.0.1)'],
  store: ['--store <location>', 'a folder, or s3://bucket/prefix'],
  s3Endpoint: ['--s3-endpoint <url>', 'for a server other than AWS'],
  temporalAddress: ['--temporal-address <host:port>', "Temporal's frontend"],
  temporalNamespace: ['--temporal-namespace <name>', '(default: default)'],
  hostId: ['--host-id <id>', "unique in the cluster (default: the machine's name)"],
  hostPort: ['--host-port <port>', 'where the API reaches this host (default: 8403)'],
  hostUrl: ['--host-url <url>', 'that port, as the API sees it'],
} as const satisfies Partial<Record<keyof Config, readonly [string, string]>>;

type Flag = keyof typeof flags;

export const clusterFlags = ['store', 's3Endpoint', 'temporalAddress', 'temporalNamespace'] as const;

export function withFlags(command: Command, ...keys: readonly Flag[]): Command {
  for (const key of keys) command.addOption(new Option(flags[key][0], `${flags[key][1]} [${variableFor(key)}]`));
  return command;
}

/** Variables of this family that are not settings. */
const otherVariables = ['CONFIG', 'CHAT_API_KEY', 'REGISTRY', 'REGISTRY_USERNAME', 'REGISTRY_PASSWORD'].map(
  (name) => `COPPICE_${name}`,
);

function refuseUnknownVariables(): void {
  const known = [...configKeys.map(variableFor), ...otherVariables];
  const unknown = Object.keys(process.env).find((name) => name.startsWith('COPPICE_') && !known.includes(name));
  if (unknown !== undefined) throw new Error(`${unknown} is not a setting.${didYouMean(unknown, known)}`);
}

/** Each setting that was given, and where: a flag beats a variable, and a variable the file. */
function givenTo(command: Command): Map<string, { value: string; source: string }> {
  refuseUnknownVariables();
  const { config: file = process.env.COPPICE_CONFIG, ...options } =
    command.optsWithGlobals<Record<string, string | undefined>>();
  const inFile = file ? readConfigFile(file) : {};
  const entries = configKeys.flatMap((key) => {
    const [flag] = key in flags ? flags[key as Flag][0].split(' ') : [];
    const candidates = [
      { value: flag && options[key], source: flag ?? '' },
      { value: process.env[variableFor(key)], source: variableFor(key) },
      { value: inFile[key], source: `${fileKeyFor(key)} in ${file ?? ''}` },
    ];
    const { value, source = '' } = candidates.find((candidate) => candidate.value) ?? {};
    return value ? [[key, { value, source }] as const] : [];
  });
  return new Map(entries);
}

export function configOf(command: Command): Config {
  const given = givenTo(command);
  const variables = Object.fromEntries([...given].map(([key, { value }]) => [variableFor(key), value]));
  return readConfig({ ...process.env, ...variables }, (key) => given.get(key)?.source ?? variableFor(key));
}

/** For commands that talk to a running server. */
export function clientConfigOf(command: Command): Config {
  const config = configOf(command);
  return givenTo(command).has('port') ? config : { ...config, port: rememberedPort(config) ?? config.port };
}

function isLocalUrl(url: string, config: Config): boolean {
  if (!URL.canParse(url)) return false;
  const { hostname, port } = new URL(url);
  const local = new URL(apiUrlOf(config));
  return port === local.port && [local.hostname, 'localhost', '127.0.0.1', '[::1]'].includes(hostname);
}

/** The server that the E2B variables name, or else the local one. `--port` and `--data-dir` mean the local one. */
export function apiOf(command: Command): Connection {
  const { E2B_API_URL: named, E2B_API_KEY: key } = process.env;
  const config = clientConfigOf(command);
  const hasFlag = (['port', 'dataDir'] as const).some((flag) => givenTo(command).get(flag)?.source.startsWith('--'));
  const url = named && (!hasFlag || isLocalUrl(named, config)) ? named : undefined;
  const apiKey = (url ? key : undefined) ?? withLocalSecrets(config).apiKey?.split(',')[0];
  return new Connection({ url: url ?? apiUrlOf(config), apiKey });
}

export const withServerFlags = (command: Command): Command => withJsonFlag(withFlags(command, 'port', 'dataDir'));
