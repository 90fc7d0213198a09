/** What a task's environment asks of its template. */
import { createHash } from 'node:crypto';
import { existsSync } from 'node:fs';
import { basename, join } from 'node:path';
import { messageOf } from '../../domain/errors.js';
import { parseImageName } from '../../domain/image-name.js';
import type { Connection } from '../connection.js';
import { BuildContext } from '../templates/archives.js';
import { type PackedStep, packSteps, startBuild } from '../templates/build.js';
import { type DockerStep, literal, quoted, readDockerfile } from '../templates/dockerfile.js';
import { readText } from '../text-files.js';
import type { EnvironmentTable } from './task-toml.js';

/** All that goes into a template. */
export interface Recipe {
  readonly from: string;
  readonly steps: readonly PackedStep[];
  readonly options: {
    readonly cpus: number;
    readonly memoryMb: number;
    readonly freeDiskMb?: number;
    readonly startCmd?: string;
  };
  readonly timeoutSeconds: number;
}

export const hasBuildFile = (folder: string): boolean =>
  ['Dockerfile', 'docker-compose.yaml'].some((name) => existsSync(join(folder, name)));

/** An ENTRYPOINT starts during the build, so it needs there what commands get later. */
function stepsForEntrypoint(workdir: string | undefined, variables: Readonly<Record<string, string>>): DockerStep[] {
  const args = Object.entries(variables).flatMap(([name, value]) => [name, literal(value)]);
  return [
    ...(args.length > 0 ? [{ type: 'ENV' as const, args }] : []),
    ...(workdir === undefined ? [] : [{ type: 'WORKDIR' as const, args: [literal(workdir)] }]),
  ];
}

export async function readRecipe(
  folder: string,
  table: EnvironmentTable,
  variables: Readonly<Record<string, string>> = {},
  _builder: 'auto' | 'quick' | 'buildkit' = 'auto',
): Promise<Recipe> {
  const where = basename(folder);
  if (existsSync(join(folder, 'docker-compose.yaml')))
    throw new Error(`${where}/docker-compose.yaml: Coppice does not support Compose`);
  const memoryMb = 2 * Math.ceil((table.memory_mb ?? table.memory ?? 1024) / 2);
  const options = { cpus: Math.ceil(table.cpus ?? 1), memoryMb, freeDiskMb: table.storage_mb ?? table.storage };
  const timeoutSeconds = table.build_timeout_sec;
  if (table.docker_image !== undefined) {
    parseImageName(table.docker_image);
    return { from: table.docker_image, steps: [], options, timeoutSeconds };
  }
  if (!hasBuildFile(folder)) throw new Error(`there is neither ${where}/Dockerfile nor a docker_image`);
  try {
    const { from, steps, entrypoint } = readDockerfile(readText(join(folder, 'Dockerfile')));
    parseImageName(from);
    // Harbor replaces CMD with one that only waits, and leaves ENTRYPOINT to run.
    const startCmd =
      entrypoint.length > 0 ? `exec ${quoted([...entrypoint, 'sh', '-c', 'sleep infinity'])}` : undefined;
    if (startCmd) steps.push(...stepsForEntrypoint(table.workdir, variables));
    return {
      from,
      steps: await packSteps(steps, new BuildContext(folder)),
      options: { ...options, startCmd },
      timeoutSeconds,
    };
  } catch (cause) {
    throw new Error(`${where}/${messageOf(cause).replace(/^(?!Dockerfile)/, 'Dockerfile: ')}`, { cause });
  }
}

export function templateNameOf({ from, steps, options }: Recipe): string {
  const content = [from, steps.map(({ type, args, archive }) => [type, args, archive?.hash]), options];
  return `task-${createHash('sha256').update(JSON.stringify(content)).digest('hex').slice(0, 24)}`;
}

/** Uploads and starts the build, and returns its path. `request` is added to the request that starts it. */
export const startRecipe = async (
  api: Connection,
  name: string,
  { from, steps, options }: Recipe,
  request?: object,
): Promise<string> => (await startBuild(api, name, from, steps, { ...options, cache: true, request })).path;
