/** Asking for a build, starting it and following it. */
import { randomUUID } from 'node:crypto';
import { z } from 'zod';
import { checked } from '../../domain/checked.js';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import { sizeSchema } from '../../domain/fleet/machine.js';
import { limits } from '../../domain/limits.js';
import type { Team } from '../../domain/teams/names.js';
import { buildLimits, type BuildRecord } from '../../domain/templates/build.js';
import { ImageMap } from '../../domain/templates/image-name.js';
import { checkedTag, requireRoomForTags, splitReference, targetOfName } from '../../storage/catalog/templates.js';
import { type Api, asInE2b, idParams, noContent } from '../declarations.js';
import type { Services } from '../services.js';
import { inputOf, uploadsNamedIn } from '../templates/build-input.js';
import { requireOwnTemplate } from '../templates/look-up.js';
import { type Recipe, recipeSchema } from '../templates/recipe.js';
import { logEntryView } from '../templates/views.js';
import { requireValid } from '../validation.js';
import { isoTime } from '../views.js';

const buildParams = idParams.extend({ buildId: z.string() });
type BuildParams = z.infer<typeof buildParams>;

const requestSchema = z.object({
  name: z.string().optional(),
  /** What older clients call the name. */
  alias: z.string().optional(),
  tags: z
    .array(z.string())
    .max(limits.tagsPerTemplate - 1)
    .default([]),
  cpuCount: sizeSchema.shape.cpuCount.default(2),
  memoryMB: sizeSchema.shape.memoryMb.multipleOf(2).default(1024),
  minFreeDiskMb: z.int().min(0).max(buildLimits.minFreeDiskMb).default(0),
  maxCpuCount: z.int().optional(),
  maxMemoryMB: z.int().optional(),
});

/** Coppice's own: the recipe is checked and kept, and a rollout that needs the template builds it. */
const deferralSchema = z.object({ deferred: z.boolean().default(false) });

/** A fault in `deferred` is reported by itself, ahead of the recipe's. */
const startSchema = z.preprocess((body) => {
  checked(deferralSchema, body);
  return body;
}, recipeSchema.extend(deferralSchema.shape));

const statusSchema = z.object({
  logsOffset: z.coerce.number().int().min(0).default(0),
  limit: z.coerce.number().int().min(0).max(limits.pageSize).default(limits.pageSize),
});

const buildNotFound = ({ id, buildId }: BuildParams): CoppiceError =>
  new CoppiceError('NotFound', `Template '${id}' has no build '${buildId}'`);

export function templateBuildRoutes(app: Api, services: Services): void {
  const { catalog, keys, config, buildWorkflows } = services;
  const imageMap = new ImageMap(config.imageMap);

  /** A build that is ready may have outlived its record. */
  async function findBuild({ id, buildId }: BuildParams, team: Team) {
    const template = await requireOwnTemplate(catalog, id, team);
    const isWellFormed = z.uuid().safeParse(buildId).success;
    const record = isWellFormed ? await catalog.builds.get({ templateId: template.templateId, buildId }) : undefined;
    return { template, record };
  }

  async function requireRecord(params: BuildParams, team: Team): Promise<BuildRecord> {
    const { record } = await findBuild(params, team);
    if (!record) throw buildNotFound(params);
    return record;
  }

  async function defer(record: BuildRecord, recipe: Recipe): Promise<void> {
    const input = await inputOf(services, imageMap, record, recipe);
    await catalog.builds.defer(record, input, await uploadsNamedIn(services, record.templateId, recipe));
  }

  async function start(record: BuildRecord, recipe: Recipe, recipeDigest: string): Promise<void> {
    // The workflow first: a build that reads `building` always has one.
    await buildWorkflows.start(await inputOf(services, imageMap, record, recipe));
    await catalog.builds.advance(record, { status: 'building', recipeDigest }).catch((error: unknown) => {
      const fault = `The build has started, but could not be recorded; send this again. ${messageOf(error)}`;
      throw new CoppiceError('OutcomeUnknown', fault);
    });
  }

  /** A workflow that an operator terminated could not say so, and its clients would wait for ever. */
  async function noticeTermination(record: BuildRecord): Promise<void> {
    if (!(await buildWorkflows.wasTerminated(record.buildId))) return;
    await catalog.builds.advance(record, {
      status: 'error',
      reason: { message: "The build's workflow was terminated" },
    });
  }

  app.post('/v3/templates', {
    schema: { summary: 'Ask for a build', body: requestSchema, response: { 202: asInE2b } },
    async handler({ body, team }, reply) {
      const { cpuCount, memoryMB: memoryMb, minFreeDiskMb } = body;
      if ((body.maxCpuCount ?? cpuCount) !== cpuCount || (body.maxMemoryMB ?? memoryMb) !== memoryMb) {
        throw new CoppiceError(
          'Unsupported',
          'maxCpuCount and maxMemoryMB: not supported by Coppice, where sizes are fixed',
        );
      }
      const reference = body.name ?? body.alias ?? '';
      const target = targetOfName(reference, team);
      const { templateId, name = '' } = target;
      const isTagImplied = splitReference(reference).tag === undefined && body.tags.length > 0;
      const tags = [...new Set([...(isTagImplied ? [] : target.tags), ...body.tags.map(checkedTag)])];
      // Now, and not only once the build has run.
      requireRoomForTags(await catalog.templates.find(templateId, team), tags);
      const buildId = randomUUID();
      const now = Date.now();
      const asked = { templateId, team, name, tags, buildId, cpuCount, memoryMb, minFreeDiskMb };
      await catalog.builds.add({ ...asked, status: 'waiting', createdAt: now, updatedAt: now });
      // The name last, since nothing shows a build that has no template.
      const { isPublic = false } = await catalog.templates.reserve(target, buildId);
      return reply
        .code(202)
        .send({ templateID: templateId, buildID: buildId, public: isPublic, names: [name], aliases: [name], tags });
    },
  });

  app.post('/v2/templates/:id/builds/:buildId', {
    schema: {
      summary: 'Start a build, or defer it to a rollout',
      params: buildParams,
      body: startSchema,
      response: { 202: asInE2b },
    },
    attachValidation: true,
    async handler(request, reply) {
      const record = await requireRecord(request.params, request.team);
      const recipeDigest = keys.digest(`recipe ${JSON.stringify(request.bodyAsSent ?? {})}`);
      if (record.status === 'waiting') {
        requireValid(request, 'body');
        const { deferred, ...recipe } = request.body;
        if (deferred) await defer(record, recipe);
        else await start(record, recipe, recipeDigest);
      } else if ((record.recipeDigest ?? recipeDigest) !== recipeDigest) {
        throw new CoppiceError('WrongState', `Build ${record.buildId} was already started, with other steps`);
      }
      return reply.code(202).send();
    },
  });

  app.get('/templates/:id/builds/:buildId/status', {
    schema: {
      summary: 'How a build stands, and its log',
      params: buildParams,
      querystring: statusSchema,
      response: { 200: asInE2b },
    },
    async handler({ params, query, team }) {
      const { buildId } = params;
      // The record before the log, so that no line comes after an answer that says the build has ended.
      const { template, record } = await findBuild(params, team);
      if (!record && !template.builds.some((build) => build.buildId === buildId)) throw buildNotFound(params);
      const entries = (await catalog.buildLogs.read(buildId, query.logsOffset)).slice(0, query.limit);
      if (record?.status === 'building' && entries.length === 0) await noticeTermination(record);
      return {
        templateID: template.templateId,
        buildID: buildId,
        status: record?.status ?? 'ready',
        reason: record?.reason,
        logs: entries.map(({ at, message }) => `[${isoTime(at)}] ${message}\n`),
        logEntries: entries.map(logEntryView),
      };
    },
  });

  app.post('/coppice/v1/templates/:id/builds/:buildId/cancel', {
    schema: { summary: 'Stop a build that has not ended', params: buildParams, response: { 204: noContent } },
    async handler({ params, team }, reply) {
      const record = await requireRecord(params, team);
      if (record.status === 'building') await buildWorkflows.cancel(record.buildId);
      await catalog.builds.advance(record, { status: 'error', reason: { message: 'The build was cancelled' } });
      return reply.code(204).send();
    },
  });
}
