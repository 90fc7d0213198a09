/** Reads a Harbor task's folder. Nothing here talks to a server. */
import { basename, join, posix, resolve } from 'node:path';
import { parse } from 'smol-toml';
import { checked } from '../../domain/checked.js';
import type { TaskRequest } from '../../domain/rl/task.js';
import { storableMetadata } from '../../domain/rl/task-metadata.js';
import { isPresent } from '../links.js';
import { readText } from '../text-files.js';
import { hasBuildFile, readRecipe, type Recipe } from './recipe.js';
import { TaskFolder } from './folders.js';
import type { ReadOptions } from './options.js';
import { overridden, scaledSeconds } from './overrides.js';
import { egressOf, type EnvironmentTable, resolveVariables, taskTomlSchema, type VariableSource } from './task-toml.js';

/** Turns what is on this machine into names on a server. */
export interface Sender {
  template(recipe: Recipe): Promise<string>;
  files(folder: TaskFolder): Promise<string>;
}

export interface LocalTask {
  readonly name: string;
  readonly instruction: string;
  /** Its folder, or its line. */
  readonly where: string;
  readonly hasSolution: boolean;
  /** What its user should know, though it can run. */
  readonly notes: readonly string[];
  request(sender: Sender): Promise<TaskRequest>;
}

const canaryLine = /^(<!--.*canary.*-->|#.*canary.*)$/i;

function readInstruction(folder: string): string {
  if (!isPresent(join(folder, 'instruction.md'))) throw new Error('there is no instruction.md');
  const lines = readText(join(folder, 'instruction.md')).split('\n');
  while (canaryLine.test(lines[0]?.trim() ?? '')) lines.shift();
  while (lines[0]?.trim() === '') lines.shift();
  return lines.join('\n');
}

interface Reading {
  readonly task: string;
  readonly options: ReadOptions;
  readonly variables: VariableSource;
}

async function readEnvironment(
  { task, options, variables }: Reading,
  context: 'environment' | 'tests',
  field: string,
  table: EnvironmentTable,
) {
  const env = resolveVariables(`${field}.env`, table.env, variables);
  const recipe = await readRecipe(join(task, context), overridden(table, options), options);
  const files =
    context === 'environment' && !hasBuildFile(join(task, context)) ? new TaskFolder(task, context) : undefined;
  const { workdir, healthcheck: check } = table;
  const healthcheck = check && {
    command: check.command,
    intervalSeconds: check.interval_sec,
    timeoutSeconds: check.timeout_sec,
    startPeriodSeconds: check.start_period_sec,
    startIntervalSeconds: check.start_interval_sec,
    retries: check.retries,
  };
  return async (sender: Sender): Promise<TaskRequest['environment']> => ({
    workdir,
    env,
    healthcheck,
    network: egressOf(table),
    template: await sender.template(recipe),
    buildTimeoutSeconds: recipe.timeoutSeconds,
    files: files && !files.isEmpty ? await sender.files(files) : undefined,
  });
}

export async function readHarborTask(folder: string, options: ReadOptions): Promise<LocalTask> {
  const toml = checked(taskTomlSchema, parse(readText(join(folder, 'task.toml')), { integersAsBigInt: 'asNeeded' }));
  const { environment, agent, verifier } = toml;
  const name = toml.task?.name ?? basename(resolve(folder));
  const instruction = readInstruction(folder);
  const tests = new TaskFolder(folder, 'tests');
  const solution = new TaskFolder(folder, 'solution');
  const { metadata, notes: metadataNotes } = storableMetadata(toml.metadata);
  const notes = new Set([...tests.notes, ...solution.notes, ...metadataNotes]);
  const noteUnset = (variable: string) => void notes.add(`it needs the variable ${variable}, which is not set`);
  const variables = { given: options.variables, onUnset: options.purpose === 'check' ? noteUnset : undefined };
  const reading = { task: folder, options, variables };
  const agentsEnvironment = await readEnvironment(reading, 'environment', 'environment', environment);

  const isSeparate = verifier.environment_mode === 'separate' || verifier.environment !== undefined;
  const table = verifier.environment ?? environment;
  const hasOwnImage =
    isSeparate && (verifier.environment?.docker_image !== undefined || hasBuildFile(join(folder, 'tests')));
  const { docker_image: image } = (hasOwnImage ? verifier.environment : environment) ?? {};
  const verifiersEnvironment = isSeparate
    ? await readEnvironment(reading, hasOwnImage ? 'tests' : 'environment', 'verifier.environment', {
        ...table,
        docker_image: image,
      })
    : undefined;
  if (!hasOwnImage && !tests.has('test.sh')) throw new Error('there is no tests/test.sh');

  const verifierEnv = resolveVariables('verifier.env', verifier.env, variables);
  const hasSolution = options.purpose !== 'agent' && solution.has('solve.sh');
  // Harbor's oracle sets the first.
  const solutionTable = hasSolution ? { DEBIAN_FRONTEND: 'noninteractive', ...toml.solution.env } : {};
  const solutionEnv = resolveVariables('solution.env', solutionTable, variables);
  const agentSeconds = agent.timeout_sec === undefined ? undefined : scaledSeconds(agent.timeout_sec, 'agent', options);
  return {
    name,
    instruction,
    where: folder,
    hasSolution,
    notes: [...notes],
    request: async (sender) => ({
      name,
      instruction,
      metadata,
      environment: await agentsEnvironment(sender),
      agent: { user: agent.user, timeoutSeconds: agentSeconds, network: egressOf(agent, environment) },
      solution: hasSolution
        ? { command: '/solution/solve.sh', files: await sender.files(solution), env: solutionEnv }
        : undefined,
      verifier: {
        command: hasOwnImage ? 'chmod +x /tests/test.sh 2> /dev/null; /tests/test.sh' : '/tests/test.sh',
        files: hasOwnImage ? undefined : await sender.files(tests),
        user: verifier.user,
        timeoutSeconds: scaledSeconds(verifier.timeout_sec, 'verifier', options),
        env: verifierEnv,
        network: egressOf(verifier, table),
        collect: verifier.collect.map(({ command, user, timeout_sec: timeoutSeconds }) => ({
          command,
          user,
          timeoutSeconds,
        })),
        environment: await verifiersEnvironment?.(sender),
        artifacts: isSeparate
          ? toml.artifacts.map(({ source, exclude }) => ({ path: posix.normalize(source), exclude }))
          : [],
      },
    }),
  };
}
