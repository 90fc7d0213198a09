/** Turns a recipe into the input of its build's workflow: finds what it names, and seals what may be secret. */
import { mapLimited } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { jsonBytes } from '../../domain/json.js';
import { requireRegistry } from '../../domain/teams/contacts.js';
import {
  type BaseRecipe,
  type BuildInput,
  buildLimits,
  type BuildRecord,
  type DockerfileSource,
  type DockerMeaning,
  type ImageSource,
  positional,
  type TemplateSource,
  type Upload,
} from '../../domain/templates/build.js';
import type { ImageMap } from '../../domain/templates/image-name.js';
import type { Services } from '../services.js';
import { dockerFaultOf, faultOf, hashSchema, type Recipe, type Source } from './recipe.js';

const defaultImage = 'e2bdev/base';
/** Half of what Temporal takes, since an activity gets the stage that the last one made as well. */
const maxInputBytes = 1 << 20;

function credentialsOf(registry: NonNullable<Source['fromImageRegistry']>): Record<string, string> {
  if (registry.type === 'registry') return { username: registry.username, password: registry.password };
  if (registry.type === 'gcp') return { username: '_json_key', password: registry.serviceAccountJson };
  const remedy = 'give the username AWS and the output of `aws ecr get-login-password` as plain credentials';
  throw new CoppiceError('Unsupported', `AWS keys for a registry are not supported by Coppice; ${remedy}`);
}

async function requireUpload({ catalog }: Services, templateId: string, hash: string, what: string): Promise<Upload> {
  const upload = await catalog.uploads.find(templateId, hash);
  if (upload) return upload;
  throw new CoppiceError('BadRequest', `${what} needs an upload, and there is none with the hash '${hash}'`);
}

async function sourceOf(
  services: Services,
  imageMap: ImageMap,
  record: BuildRecord,
  source: Source,
): Promise<ImageSource | TemplateSource> {
  const { templateId, team } = record;
  const { fromImage, fromTemplate, fromImageUpload, fromImageRegistry } = source;
  if ([fromImage, fromTemplate, fromImageUpload].filter(Boolean).length > 1) {
    throw new CoppiceError('BadRequest', 'Give only one of fromImage, fromTemplate and fromImageUpload');
  }
  const credentials = fromImageRegistry && services.keys.seal(credentialsOf(fromImageRegistry));
  if (fromImageUpload) {
    return { kind: 'archive', upload: await requireUpload(services, templateId, fromImageUpload, 'fromImageUpload') };
  }
  const name = fromImage || defaultImage;
  const location = fromTemplate ? { kind: 'template' as const, name: fromTemplate } : imageMap.locate(name);
  if (location.kind !== 'template') {
    requireRegistry(await services.catalog.teams.get(team), name);
    return { kind: 'image', name, credentials };
  }
  const { build } = await services.catalog.templates.resolve(location.name, team);
  const { snapshot, machine, defaults, launch, sandboxId } = build;
  return { ...location, stage: { snapshot, machine, defaults, launch }, isSandbox: sandboxId !== undefined };
}

async function materialsOf(
  services: Services,
  imageMap: ImageMap,
  record: BuildRecord,
  { context, images }: Pick<NonNullable<Recipe['buildKit']>, 'context' | 'images'>,
): Promise<Pick<DockerfileSource, 'context' | 'images'>> {
  return {
    context: await mapLimited(context, 8, async (contentHash) => ({
      contentHash,
      upload: await requireUpload(services, record.templateId, contentHash, 'The build context'),
    })),
    images: await mapLimited(images, 8, async ({ name, ...source }) => ({
      name,
      source: await sourceOf(services, imageMap, record, source),
    })),
  };
}

/** Of a recipe that starts from neither an image nor a Dockerfile. */
async function specialSourceOf(
  services: Services,
  imageMap: ImageMap,
  record: BuildRecord,
  recipe: Recipe,
): Promise<BaseRecipe['source'] | undefined> {
  const { stack, fromBuiltIn, fromImage, fromTemplate, fromImageUpload, docker, steps, startCmd, readyCmd } = recipe;
  if (!stack && !fromBuiltIn) return undefined;
  if ([stack, fromBuiltIn, fromImage, fromTemplate, fromImageUpload, docker].filter(Boolean).length > 1) {
    throw new CoppiceError(
      'BadRequest',
      `${stack ? 'stack' : 'fromBuiltIn'} goes with no other source, nor with docker`,
    );
  }
  if (!stack) return { kind: 'docker' };
  if (steps.length > 0 || startCmd || readyCmd) {
    throw new CoppiceError('BadRequest', 'stack takes no steps, no startCmd and no readyCmd');
  }
  const project = services.keys.seal({ json: JSON.stringify(stack.project) });
  return { kind: 'stack', project, ...(await materialsOf(services, imageMap, record, stack)) };
}

function meaningOf(
  { keys }: Services,
  { entrypoint, cmd, volumes, ...rest }: NonNullable<Recipe['docker']>,
): DockerMeaning {
  const lists = Object.entries({ entrypoint, cmd, volumes }).filter(([, list]) => list !== undefined);
  return {
    ...rest,
    runSettings: keys.seal(Object.fromEntries(lists.map(([name, list]) => [name, JSON.stringify(list)]))),
  };
}

export async function inputOf(
  services: Services,
  imageMap: ImageMap,
  record: BuildRecord,
  recipe: Recipe,
): Promise<BuildInput> {
  const { keys, config } = services;
  const { templateId, team, buildId, cpuCount, memoryMb, minFreeDiskMb } = record;
  if (jsonBytes(recipe) > buildLimits.recipeBytes) {
    throw new CoppiceError('BadRequest', `A build's steps may have at most ${buildLimits.recipeBytes} bytes in all`);
  }
  const steps = await mapLimited([...recipe.steps.entries()], 8, async ([index, { type, args, filesHash, force }]) => {
    const what = `Step ${index + 1} (${type})`;
    const fault = (recipe.docker ? dockerFaultOf : faultOf)(type, args ?? []);
    if (fault) throw new CoppiceError('BadRequest', `${what} ${fault}`);
    const upload = type === 'COPY' ? await requireUpload(services, templateId, filesHash ?? '', what) : undefined;
    const contentHash = (recipe.docker && upload && filesHash) ?? undefined;
    return { type, args: keys.seal(positional(args ?? [])), upload, contentHash, force: force ?? false };
  });
  if (recipe.buildKit && !recipe.docker) throw new CoppiceError('BadRequest', 'buildKit needs docker');
  const dockerfile: DockerfileSource | undefined = recipe.buildKit && {
    kind: 'dockerfile',
    dockerfile: keys.seal({ text: recipe.buildKit.text }),
    buildArguments: keys.seal(recipe.buildKit.buildArguments),
    ...(await materialsOf(services, imageMap, record, recipe.buildKit)),
  };
  const namesSource = Boolean(recipe.fromImage ?? recipe.fromTemplate ?? recipe.fromImageUpload);
  const source =
    (await specialSourceOf(services, imageMap, record, recipe)) ??
    (dockerfile && !namesSource ? dockerfile : await sourceOf(services, imageMap, record, recipe));
  const viaBuildKit = source === dockerfile ? undefined : dockerfile;
  const docker = recipe.docker && meaningOf(services, recipe.docker);
  const fallback = recipe.dockerDefaults ? { user: 'root', workdir: '/' } : { user: 'user', workdir: '' };
  const { startCmd: start = '', readyCmd: ready = '', force } = recipe;
  const launch = start || ready ? keys.seal({ start, ready }) : undefined;
  const base = { source, docker, fallback, cpuCount, memoryMb, minFreeDiskMb };
  const input = { templateId, team, buildId, base, steps, viaBuildKit, launch, force, timeScale: config.timeScale };
  if (jsonBytes(input) <= maxInputBytes) return input;
  const what = "A build's steps, once sealed, and the settings of the templates that it starts from";
  throw new CoppiceError('BadRequest', `${what} may have at most ${maxInputBytes} bytes in all`);
}

function textsIn(value: unknown): string[] {
  if (typeof value === 'string') return [value];
  return typeof value === 'object' && value !== null ? Object.values(value).flatMap(textsIn) : [];
}

/** The uploads that a recipe names, in whichever of its fields. */
export async function uploadsNamedIn({ catalog }: Services, templateId: string, recipe: Recipe): Promise<string[]> {
  const hashes = [...new Set(textsIn(recipe))].filter((text) => hashSchema.safeParse(text).success);
  const uploads = await mapLimited(hashes, 8, (hash) => catalog.uploads.find(templateId, hash));
  return hashes.filter((_, at) => uploads[at]);
}
