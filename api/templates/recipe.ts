/** Checks the request that starts a build, and turns it into its workflow's input. */
import { z } from 'zod';
import { mapLimited } from '../../domain/async.js';
import type {
  BuildInput,
  BuildRecord,
  DockerfileSource,
  DockerMeaning,
  ImageSource,
  StepType,
  TemplateSource,
  Upload,
} from '../../domain/templates/build.js';
import { buildLimits, guestKinds, positional, stepTypes } from '../../domain/templates/build.js';
import { CoppiceError } from '../../domain/errors.js';
import type { ImageMap } from '../../domain/templates/image-name.js';
import { jsonBytes } from '../../domain/json.js';
import { parse } from '../requests.js';
import type { Services } from '../services.js';

const defaultImage = 'e2bdev/base';
/** Half of what Temporal takes, since an activity gets the stage that the last one made as well. */
const maxInputBytes = 1 << 20;

export const hashSchema = z.string().regex(/^[\w-]{1,128}$/, 'must be up to 128 letters, digits, _ and -');

const text = z
  .string()
  .refine((value) => !value.includes('\0'), 'may not hold a NUL byte')
  .refine(
    (value) => Buffer.byteLength(value) <= buildLimits.argumentBytes,
    `may have at most ${buildLimits.argumentBytes} bytes`,
  );

const stepSchema = z.object({
  type: z.string().toUpperCase().pipe(z.enum(stepTypes)),
  args: z.array(text).nullish(),
  filesHash: hashSchema.or(z.literal('')).nullish(),
  force: z.boolean().nullish(),
});

const secret = z
  .string()
  .min(1)
  .max(16 << 10);
const registrySchema = z.discriminatedUnion('type', [
  z.object({ type: z.literal('registry'), username: secret, password: secret }),
  z.object({ type: z.literal('gcp'), serviceAccountJson: secret }),
  z.object({ type: z.literal('aws') }),
]);

const sourceSchema = z.object({
  fromImage: z.string().optional(),
  fromTemplate: z.string().max(400).optional(),
  fromImageRegistry: registrySchema.optional(),
  // Coppice's own.
  fromImageUpload: hashSchema.optional(),
});
type Source = z.infer<typeof sourceSchema>;

const buildKitSchema = z.strictObject({
  text: z.string(),
  buildArguments: z.record(z.string().regex(/^[^=\0]+$/), text).default({}),
  context: z.array(hashSchema).max(buildLimits.steps).default([]),
  images: z
    .array(sourceSchema.extend({ name: z.string().regex(/^[\w.:@/[\]-]{1,512}$/) }))
    .max(buildLimits.imagesPerDockerfile),
});

export const recipeSchema = sourceSchema.extend({
  steps: z.array(stepSchema).max(buildLimits.steps).default([]),
  startCmd: text.optional(),
  readyCmd: text.optional(),
  force: z.boolean().default(false),
  // The last three are Coppice's own.
  dockerDefaults: z.boolean().default(false),
  docker: z
    .strictObject({
      guest: z.enum(guestKinds),
      hasDockerfile: z.boolean().default(true),
      startsCommands: z.boolean().default(false),
      entrypoint: z.array(text).optional(),
      cmd: z.array(text).optional(),
      volumes: z.array(text).max(buildLimits.steps).optional(),
    })
    .optional(),
  buildKit: buildKitSchema.optional(),
});
type Recipe = z.infer<typeof recipeSchema>;

/** With Docker's meaning, RUN and COPY have other arguments. */
function dockerFaultOf(type: StepType, args: readonly string[]): string | undefined {
  if (type === 'RUN') return args[0] ? undefined : 'takes a program and its arguments';
  if (type !== 'COPY') return faultOf(type, args);
  const [destination = '', owner = '', mode = '', ...sources] = args;
  if (sources.length === 0) return 'takes a destination, an owner, a mode and sources';
  return sources.map((source) => faultOf(type, [source, destination, owner, mode])).find(Boolean);
}

function faultOf(type: StepType, args: readonly string[]): string | undefined {
  const [first = '', second = '', , mode = ''] = args;
  switch (type) {
    case 'RUN':
      return first && args.length <= 2 ? undefined : 'takes a command and, optionally, a user';
    case 'COPY':
      if (!first || !second || args.length > 4) {
        return 'takes a source, a destination and, optionally, an owner and a mode';
      }
      if (/(^|\/)\.\.(\/|$)/.test(first)) return 'has a source outside the build context';
      return /^(0?[0-7]{1,4})?$/.test(mode) ? undefined : 'has a mode that is not octal';
    case 'ENV':
    case 'ARG':
      if (args.length === 0 || args.length % 2 !== 0) return 'takes pairs of a name and a value';
      return args.every((name, at) => at % 2 || /^[^=]+$/.test(name))
        ? undefined
        : 'has a name that is empty or holds =';
    case 'WORKDIR':
      return first && args.length === 1 ? undefined : 'takes one path';
    case 'USER':
      return first && args.length === 1 ? undefined : 'takes one name';
  }
}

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
  templateId: string,
  source: Source,
): Promise<ImageSource | TemplateSource> {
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
  if (location.kind !== 'template') return { kind: 'image', name, credentials };
  const { snapshot, machine, defaults, launch, sandboxId } = (await services.catalog.templates.resolve(location.name))
    .build;
  return { ...location, stage: { snapshot, machine, defaults, launch }, isSandbox: sandboxId !== undefined };
}

async function dockerfileOf(
  services: Services,
  imageMap: ImageMap,
  templateId: string,
  { text: content, buildArguments, context, images }: z.infer<typeof buildKitSchema>,
): Promise<DockerfileSource> {
  return {
    kind: 'dockerfile',
    dockerfile: services.keys.seal({ text: content }),
    buildArguments: services.keys.seal(buildArguments),
    context: await mapLimited(context, 8, async (contentHash) => ({
      contentHash,
      upload: await requireUpload(services, templateId, contentHash, 'The build context'),
    })),
    images: await mapLimited(images, 8, async ({ name, ...source }) => ({
      name,
      source: await sourceOf(services, imageMap, templateId, source),
    })),
  };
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
  body: unknown,
): Promise<BuildInput> {
  const { keys, config } = services;
  const { templateId, buildId, cpuCount, memoryMb, minFreeDiskMb } = record;
  const recipe = parse(recipeSchema, body);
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
  const dockerfile = recipe.buildKit && (await dockerfileOf(services, imageMap, templateId, recipe.buildKit));
  const namesSource = Boolean(recipe.fromImage ?? recipe.fromTemplate ?? recipe.fromImageUpload);
  const source = dockerfile && !namesSource ? dockerfile : await sourceOf(services, imageMap, templateId, recipe);
  const viaBuildKit = source === dockerfile ? undefined : dockerfile;
  const docker = recipe.docker && meaningOf(services, recipe.docker);
  const fallback = recipe.dockerDefaults ? { user: 'root', workdir: '/' } : { user: 'user', workdir: '' };
  const { startCmd: start = '', readyCmd: ready = '', force } = recipe;
  const launch = start || ready ? keys.seal({ start, ready }) : undefined;
  const base = { source, docker, fallback, cpuCount, memoryMb, minFreeDiskMb };
  const input = { templateId, buildId, base, steps, viaBuildKit, launch, force, timeScale: config.timeScale };
  if (jsonBytes(input) <= maxInputBytes) return input;
  const what = "A build's steps, once sealed, and the settings of the templates that it starts from";
  throw new CoppiceError('BadRequest', `${what} may have at most ${maxInputBytes} bytes in all`);
}
