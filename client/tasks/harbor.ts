/** Reads a Harbor task's folder. Nothing here talks to a server. */
import { existsSync } from 'node:fs';
import { basename, join, posix, resolve } from 'node:path';
import { parse } from 'smol-toml';
import { checked } from '../../domain/checked.js';
import type { TaskRequest } from '../../domain/rl/task.js';
import { readText } from '../text-files.js';
import { hasBuildFile, readRecipe, type Recipe } from './recipe.js';
import { TaskFolder } from './folders.js';
import { egressOf, type EnvironmentTable, resolveVariables, taskTomlSchema } from './task-toml.js';

/** Turns what is on this machine into names on a server. */
export interface Sender {
  template(recipe: Recipe): Promise<string>;
  files(folder: TaskFolder): Promise<string>;
}

export interface LocalTask {
  readonly name: string;
  readonly hasSolution: boolean;
  request(sender: Sender): Promise<TaskRequest>;
}

const canaryLine = /^(<!--.*canary.*-->|#.*canary.*)$/i;

function readInstruction(folder: string): string {
  if (!existsSync(join(folder, 'instruction.md'))) throw new Error('there is no instruction.md');
  const lines = readText(join(folder, 'instruction.md')).split('\n');
  while (canaryLine.test(lines[0]?.trim() ?? '')) lines.shift();
  while (lines[0]?.trim() === '') lines.shift();
  return lines.join('\n');
}

async function readEnvironment(task: string, context: 'environment' | 'tests', field: string, table: EnvironmentTable) {
  const env = resolveVariables(`${field}.env`, table.env);
  const recipe = await readRecipe(join(task, context), table);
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
    ...{ workdir, env, healthcheck, network: egressOf(table) },
    template: await sender.template(recipe),
    files: files && !files.isEmpty ? await sender.files(files) : undefined,
  });
}

export async function readHarborTask(folder: string): Promise<LocalTask> {
  const toml = checked(taskTomlSchema, parse(readText(join(folder, 'task.toml'))));
  const { environment, agent, verifier } = toml;
  const name = toml.task?.name ?? basename(resolve(folder));
  const instruction = readInstruction(folder);
  const [tests, solution] = [new TaskFolder(folder, 'tests'), new TaskFolder(folder, 'solution')];
  const agentsEnvironment = await readEnvironment(folder, 'environment', 'environment', environment);

  const isSeparate = verifier.environment_mode === 'separate' || verifier.environment !== undefined;
  const table = verifier.environment ?? environment;
  const hasOwnImage =
    isSeparate && (verifier.environment?.docker_image !== undefined || hasBuildFile(join(folder, 'tests')));
  const { docker_image: image } = (hasOwnImage ? verifier.environment : environment) ?? {};
  const verifiersEnvironment = isSeparate
    ? await readEnvironment(folder, hasOwnImage ? 'tests' : 'environment', 'verifier.environment', {
        ...table,
        docker_image: image,
      })
    : undefined;
  if (!hasOwnImage && !tests.has('test.sh')) throw new Error('there is no tests/test.sh');

  const [verifierEnv, solutionEnv] = [
    resolveVariables('verifier.env', verifier.env),
    resolveVariables('solution.env', toml.solution.env),
  ];
  const hasSolution = solution.has('solve.sh');
  return {
    name,
    hasSolution,
    request: async (sender) => ({
      name,
      instruction,
      environment: await agentsEnvironment(sender),
      agent: { user: agent.user, timeoutSeconds: agent.timeout_sec, network: egressOf(agent, environment) },
      solution: hasSolution
        ? { command: '/solution/solve.sh', files: await sender.files(solution), env: solutionEnv }
        : undefined,
      verifier: {
        command: hasOwnImage ? 'chmod +x /tests/test.sh 2> /dev/null; /tests/test.sh' : '/tests/test.sh',
        files: hasOwnImage ? undefined : await sender.files(tests),
        user: verifier.user,
        timeoutSeconds: verifier.timeout_sec,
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
