/** Asking for a build, starting it and following it. */
import { randomUUID } from 'node:crypto';
import { WorkflowExecutionAlreadyStartedError, WorkflowNotFoundError } from '@temporalio/client';
import type { FastifyInstance, FastifyRequest } from 'fastify';
import { z } from 'zod';
import { ignore, mapLimited } from '../../domain/async.js';
import { type BuildInput, buildLimits, type BuildRecord, buildWorkflowId } from '../../domain/templates/build.js';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import { ImageMap } from '../../domain/templates/image-name.js';
import { limits } from '../../domain/limits.js';
import { sizeSchema } from '../../domain/fleet/machine.js';
import { controlQueue } from '../../domain/temporal/names.js';
import { checkedTag, splitReference, targetOfName } from '../../storage/catalog/templates.js';
import type { buildTemplate } from '../../workflows/templates/workflow.js';
import { paramOf, parse } from '../requests.js';
import type { Services } from '../services.js';
import { callTemporal } from '../temporal/calls.js';
import { hashSchema, inputOf, recipeSchema } from './recipe.js';
import { iso, logEntryView, requireRoomForTags, requireTemplate } from './views.js';

const temporalWaitMs = 20_000;

export const requestSchema = z.object({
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

export const statusSchema = z.object({
  logsOffset: z.coerce.number().int().min(0).default(0),
  limit: z.coerce.number().int().min(0).max(limits.pageSize).default(limits.pageSize),
});

/** Coppice's own: the recipe is checked and kept, and a rollout that needs the template builds it. */
export const deferralSchema = z.object({ deferred: z.boolean().default(false) });

function textsIn(value: unknown): string[] {
  if (typeof value === 'string') return [value];
  return typeof value === 'object' && value !== null ? Object.values(value).flatMap(textsIn) : [];
}

/** The uploads that a checked request names, in whichever of its fields. */
async function uploadsNamedIn({ catalog }: Services, templateId: string, body: unknown): Promise<string[]> {
  const texts = new Set(textsIn(parse(recipeSchema, body)));
  const hashes = [...texts].filter((text) => hashSchema.safeParse(text).success);
  const uploads = await mapLimited(hashes, 8, (hash) => catalog.uploads.find(templateId, hash));
  return hashes.filter((_, at) => uploads[at]);
}

async function startWorkflow({ temporal, config }: Services, input: BuildInput): Promise<void> {
  await callTemporal(temporal, temporalWaitMs * config.timeScale, 'write', async () => {
    try {
      await temporal.workflow.start<typeof buildTemplate>('buildTemplate', {
        workflowId: buildWorkflowId(input.buildId),
        taskQueue: controlQueue,
        workflowIdReusePolicy: 'REJECT_DUPLICATE',
        args: [input],
      });
    } catch (error) {
      if (!(error instanceof WorkflowExecutionAlreadyStartedError)) throw error;
    }
  });
}

async function cancelWorkflow({ temporal, config }: Services, buildId: string): Promise<void> {
  const handle = temporal.workflow.getHandle(buildWorkflowId(buildId));
  await callTemporal(temporal, temporalWaitMs * config.timeScale, 'write', () =>
    handle.cancel().catch((error: unknown) => {
      if (!(error instanceof WorkflowNotFoundError)) throw error;
    }),
  );
}

/** Forgets the build, and stops it if it runs. */
export async function cancelBuild(services: Services, record: BuildRecord): Promise<void> {
  if (record.status === 'building') await cancelWorkflow(services, record.buildId);
  await services.catalog.builds.delete(record);
}

/** A workflow that an operator terminated could not say so, and its clients would wait for ever. */
async function noticeTermination({ temporal, catalog }: Services, record: BuildRecord): Promise<void> {
  const handle = temporal.workflow.getHandle(buildWorkflowId(record.buildId));
  const described = await temporal.withDeadline(Date.now() + 1000, () => handle.describe()).catch(ignore);
  if (described?.status.name !== 'TERMINATED') return;
  await catalog.builds.advance(record, { status: 'error', reason: { message: "The build's workflow was terminated" } });
}

export function buildRoutes(app: FastifyInstance, services: Services): void {
  const { catalog, keys, config } = services;
  const imageMap = new ImageMap(config.imageMap);

  const buildOf = async (request: FastifyRequest) => {
    const template = await requireTemplate(catalog, paramOf(request, 'id'));
    const ref = { templateId: template.templateId, buildId: paramOf(request, 'buildId') };
    const record = z.uuid().safeParse(ref.buildId).success ? await catalog.builds.get(ref) : undefined;
    const notFound = new CoppiceError('NotFound', `Template '${paramOf(request, 'id')}' has no build '${ref.buildId}'`);
    return { ...ref, template, record, notFound };
  };

  app.post('/v3/templates', async (request, reply) => {
    const body = parse(requestSchema, request.body);
    const { cpuCount, memoryMB: memoryMb, minFreeDiskMb, name: reference = body.alias ?? '' } = body;
    if ((body.maxCpuCount ?? cpuCount) !== cpuCount || (body.maxMemoryMB ?? memoryMb) !== memoryMb) {
      throw new CoppiceError(
        'Unsupported',
        'maxCpuCount and maxMemoryMB: not supported by Coppice, where sizes are fixed',
      );
    }
    const target = targetOfName(reference);
    const { templateId, name = '' } = target;
    const isTagImplied = splitReference(reference).tag === undefined && body.tags.length > 0;
    const tags = [...new Set([...(isTagImplied ? [] : target.tags), ...body.tags.map(checkedTag)])];
    requireRoomForTags(await catalog.templates.find(templateId), tags);
    const buildId = randomUUID();
    const now = Date.now();
    const asked = { templateId, name, tags, buildId, cpuCount, memoryMb, minFreeDiskMb };
    await catalog.builds.add({ ...asked, status: 'waiting', createdAt: now, updatedAt: now });
    // The name last, since nothing shows a build that has no template.
    const { isPublic = false } = await catalog.templates.reserve(target);
    return reply
      .code(202)
      .send({ templateID: templateId, buildID: buildId, public: isPublic, names: [name], aliases: [name], tags });
  });

  app.post('/v2/templates/:id/builds/:buildId', async (request, reply) => {
    const { record, notFound } = await buildOf(request);
    if (!record) throw notFound;
    const recipeDigest = keys.digest(`recipe ${JSON.stringify(request.body ?? {})}`);
    if (record.status === 'waiting' && parse(deferralSchema, request.body).deferred) {
      const input = await inputOf(services, imageMap, record, request.body);
      await catalog.builds.defer(record, input, await uploadsNamedIn(services, record.templateId, request.body));
    } else if (record.status === 'waiting') {
      // The workflow first: a build that reads `building` always has one.
      await startWorkflow(services, await inputOf(services, imageMap, record, request.body));
      await catalog.builds.advance(record, { status: 'building', recipeDigest }).catch((error: unknown) => {
        const fault = `The build has started, but could not be recorded; send this again. ${messageOf(error)}`;
        throw new CoppiceError('OutcomeUnknown', fault);
      });
    } else if ((record.recipeDigest ?? recipeDigest) !== recipeDigest) {
      throw new CoppiceError('WrongState', `Build ${record.buildId} was already started, with other steps`);
    }
    return reply.code(202).send();
  });

  app.post('/coppice/v1/templates/:id/builds/:buildId/cancel', async (request, reply) => {
    const { record, notFound } = await buildOf(request);
    if (!record) throw notFound;
    if (record.status === 'building') await cancelWorkflow(services, record.buildId);
    await catalog.builds.advance(record, { status: 'error', reason: { message: 'The build was cancelled' } });
    return reply.code(204).send();
  });

  app.get('/templates/:id/builds/:buildId/status', async (request) => {
    const { logsOffset, limit } = parse(statusSchema, request.query);
    // The record before the log, so that no line comes after an answer that says the build has ended.
    const { template, templateId, buildId, record, notFound } = await buildOf(request);
    if (!record && !template.builds.some((build) => build.buildId === buildId)) throw notFound;
    const entries = (await catalog.buildLogs.read(buildId, logsOffset)).slice(0, limit);
    if (record?.status === 'building' && entries.length === 0) await noticeTermination(services, record);
    return {
      templateID: templateId,
      buildID: buildId,
      status: record?.status ?? 'ready',
      reason: record?.reason,
      logs: entries.map(({ at, message }) => `[${iso(at)}] ${message}\n`),
      logEntries: entries.map(logEntryView),
    };
  });
}
