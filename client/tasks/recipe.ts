/** What a task's environment asks of its template. */
import { createHash } from 'node:crypto';
import { basename, join } from 'node:path';
import { messageOf } from '../../domain/errors.js';
import type { Variables } from '../../domain/process/config.js';
import { parseImageName } from '../../domain/templates/image-name.js';
import type { Connection } from '../connection.js';
import { isPresent } from '../links.js';
import { startBuild } from '../templates/build.js';
import { type Builder, type BuildPlan, planDockerfile } from '../templates/plan.js';
import type { ReadOptions } from './options.js';
import type { EnvironmentTable } from './task-toml.js';

/** All that goes into a template. */
export interface Recipe {
  readonly plan: BuildPlan;
  readonly options: { readonly cpus: number; readonly memoryMb: number; readonly freeDiskMb?: number };
  readonly timeoutSeconds: number;
  /** They may hold a registry's login. */
  readonly variables: Variables;
}

export const hasBuildFile = (folder: string): boolean =>
  ['Dockerfile', 'docker-compose.yaml'].some((name) => isPresent(join(folder, name)));

async function planOf(folder: string, image: string | undefined, builder: Builder | undefined): Promise<BuildPlan> {
  const where = basename(folder);
  if (isPresent(join(folder, 'docker-compose.yaml'))) {
    throw new Error(`${where}/docker-compose.yaml: Coppice does not support Compose`);
  }
  if (image !== undefined) {
    parseImageName(image);
    return { from: image, steps: [], docker: { guest: 'container', hasDockerfile: false, startsCommands: false } };
  }
  if (!hasBuildFile(folder)) throw new Error(`there is neither ${where}/Dockerfile nor a docker_image`);
  try {
    return await planDockerfile(folder, { guest: 'container', builder });
  } catch (cause) {
    throw new Error(`${where}/${messageOf(cause).replace(/^(?!Dockerfile)/, 'Dockerfile: ')}`, { cause });
  }
}

export async function readRecipe(
  folder: string,
  table: EnvironmentTable,
  { builder, variables }: ReadOptions,
): Promise<Recipe> {
  const memoryMb = 2 * Math.ceil((table.memory_mb ?? table.memory ?? 1024) / 2);
  return {
    plan: await planOf(folder, table.docker_image, builder),
    options: { cpus: Math.ceil(table.cpus ?? 1), memoryMb, freeDiskMb: table.storage_mb ?? table.storage },
    timeoutSeconds: table.build_timeout_sec,
    variables,
  };
}

/** An archive counts by its hash, which is all of it that JSON shows. */
export function templateNameOf({ plan, options }: Recipe): string {
  const content = JSON.stringify([{ ...plan, notices: undefined }, options]);
  return `task-${createHash('sha256').update(content).digest('hex').slice(0, 24)}`;
}

/** Uploads and starts the build, and returns its path. `request` is added to the request that starts it. */
export async function startRecipe(api: Connection, name: string, recipe: Recipe, request?: object): Promise<string> {
  const { plan, options, variables } = recipe;
  return (await startBuild(api, name, plan, { ...options, variables, cache: true, request })).path;
}
