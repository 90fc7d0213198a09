import { existsSync } from 'node:fs';
import { basename, join } from 'node:path';
import { Argument, type Command, Option } from 'commander';
import type { templateView } from '../api/templates/views.js';
import type { Connection } from '../client/connection.js';
import { repeated, whole, withJsonFlag } from './flags.js';
import { print, printTable } from './output.js';
import { apiOf, withFlags } from './settings.js';
import type { BuildOptions } from '../client/templates/build.js';
import type { Builder } from '../client/templates/plan.js';

interface DockerfileOptions extends BuildOptions {
  readonly file?: string;
  readonly from?: string;
  readonly buildArg?: string[];
  readonly builder?: Builder;
}

const builtInMemoryMb = 2048;

const withSizeFlags = (command: Command, memoryMb: number): Command =>
  command
    .option('--tag <tag>', 'tag the build; may be repeated (default: default)', repeated)
    .option('--cpus <count>', 'processors of each sandbox (default: 2)', whole)
    .option('--memory-mb <size>', `memory of each sandbox (default: ${memoryMb})`, whole)
    .option('--free-disk-mb <size>', 'disk space beyond the image and the usual 8 GiB', whole);

const withBuildFlags = (command: Command): Command =>
  withSizeFlags(command, 1024)
    .option('--start-cmd <command>', 'a command that every sandbox finds running')
    .option('--ready-cmd <command>', 'repeated until it succeeds; then the snapshot is taken')
    .option('--no-cache', 'pull the image and run every step again');

/** As with Docker, a name alone takes its value from the environment. */
function buildArgumentsOf(given: readonly string[]): Record<string, string> {
  return Object.fromEntries(
    given.flatMap((text) => {
      const [, name = '', value = process.env[name]] = /^([^=]*)(?:=(.*))?$/s.exec(text) ?? [];
      return value === undefined ? [] : [[name, value] as const];
    }),
  );
}

/** The parser and the archiver are loaded only here, so that other commands start quickly. */
async function buildDockerfile(
  api: Connection,
  name: string,
  folder: string,
  options: DockerfileOptions,
): Promise<void> {
  const { build } = await import('../client/templates/build.js');
  const { planDockerfile } = await import('../client/templates/plan.js');
  const { file = join(folder, 'Dockerfile'), from, builder } = options;
  if (!existsSync(file)) throw new Error(`There is no ${file}; name another with --file`);
  const buildArguments = buildArgumentsOf(options.buildArg ?? []);
  const plan = await planDockerfile(folder, { guest: 'sandbox', file: options.file, from, buildArguments, builder });
  for (const notice of plan.notices ?? []) console.error(notice);
  console.log(await build(api, name, plan, { ...options, onLine: console.error }));
}

const nameOfImage = (image: string): string =>
  basename(image)
    .toLowerCase()
    .replace(/@.*|:latest$|\.(tar(\.gz)?|tgz)$/, '')
    .replace(/[^a-z0-9_-]+/g, '-');

async function pull(image: string, name: string | undefined, options: BuildOptions, command: Command): Promise<void> {
  const { build } = await import('../client/templates/build.js');
  const plan = { from: image, steps: [] };
  console.log(await build(apiOf(command), name ?? nameOfImage(image), plan, { ...options, onLine: console.error }));
}

async function add(kind: string, name: string | undefined, options: BuildOptions, command: Command): Promise<void> {
  const { build } = await import('../client/templates/build.js');
  const api = apiOf(command);
  const asked = { ...options, memoryMb: options.memoryMb ?? builtInMemoryMb, cache: true, onLine: console.error };
  if (kind === 'docker') {
    console.log(await build(api, name ?? kind, { steps: [] }, { ...asked, request: { fromBuiltIn: kind } }));
    return;
  }
  const { interpreterCommands, interpreterTemplate, planInterpreter } =
    await import('../client/templates/interpreter.js');
  const plan = await planInterpreter();
  console.log(await build(api, name ?? interpreterTemplate, plan, { ...asked, ...interpreterCommands }));
}

async function list(_options: unknown, command: Command): Promise<void> {
  const templates = await apiOf(command).call<ReturnType<typeof templateView>[]>('GET', '/templates');
  print(command, templates, () => {
    const rows = templates.map(
      ({ names, templateID, tags, buildStatus, cpuCount, memoryMB, diskSizeMB, updatedAt }) => [
        names[0] ?? templateID,
        tags.join(',') || '-',
        buildStatus,
        cpuCount,
        memoryMB,
        diskSizeMB,
        updatedAt,
      ],
    );
    printTable([['NAME', 'TAGS', 'STATUS', 'CPUS', 'MEMORY MiB', 'DISK MiB', 'UPDATED'], ...rows.sort()]);
  });
}

export function addTemplateCommands(program: Command): void {
  const template = program.command('template').description('build, list and delete templates');
  const subcommand = (usage: string): Command => withFlags(template.command(usage), 'port', 'dataDir');

  withBuildFlags(subcommand('build <name> [folder]'))
    .description("build a template from a folder's Dockerfile")
    .option('-f, --file <path>', 'the Dockerfile (default: the one in the folder)')
    .option('--from <image>', 'use this in place of FROM: an image, ./a-layout-or-archive, or template:<name>')
    .option('--build-arg <name[=value]>', 'set an ARG; may be repeated', repeated)
    .addOption(
      new Option('--builder <which>', 'by default, the quick one where it equals Docker').choices([
        'auto',
        'quick',
        'buildkit',
      ]),
    )
    .action((name: string, folder: string | undefined, options: DockerfileOptions, command: Command) =>
      buildDockerfile(apiOf(command), name, folder ?? '.', options),
    );

  withBuildFlags(subcommand('pull <image> [name]'))
    .description('make a template of an image in a registry, or of ./a-layout-or-archive')
    .action(pull);

  withSizeFlags(subcommand('add'), builtInMemoryMb)
    .description('make a template that comes with Coppice: one with Docker running, or the code interpreter')
    .addArgument(new Argument('<kind>').choices(['docker', 'code-interpreter']))
    .argument('[name]', 'by default, docker or code-interpreter-v1')
    .action(add);

  withJsonFlag(subcommand('list')).alias('ls').description('show the templates').action(list);

  subcommand('rm <names...>')
    .description('delete templates, or with name:tag one tag; sandboxes that run from them go on')
    .action(async (names: string[], _options, command: Command) => {
      for (const name of names) await apiOf(command).call('DELETE', `/templates/${encodeURIComponent(name)}`);
    });
}
