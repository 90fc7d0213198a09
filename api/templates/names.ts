/** Looking templates up, tagging them and deleting them. */
import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { buildStatuses } from '../../domain/templates/build.js';
import { CoppiceError } from '../../domain/errors.js';
import { limits } from '../../domain/limits.js';
import { defaultTag, type Template } from '../../domain/templates/template.js';
import { checkedTag, splitReference } from '../../storage/catalog/templates.js';
import { pageOf, pagingSchema, paramOf, parse } from '../requests.js';
import type { Services } from '../services.js';
import { cancelBuild } from './builds.js';
import { buildView, iso, namesOf, requireTemplate, summariesOf, templateView } from './views.js';

const tagsSchema = z.array(z.string()).min(1).max(limits.tagsPerTemplate);
const listSchema = z
  .union([z.string(), z.array(z.string())])
  .transform((given) => [given].flat().flatMap((text) => text.split(',')));

export const buildListSchema = pagingSchema.extend({
  statuses: listSchema.pipe(z.array(z.enum(buildStatuses))).optional(),
  tags: listSchema.optional(),
});
export const assignTagsSchema = z.object({ target: z.string().min(1).max(400), tags: tagsSchema });
export const removeTagsSchema = z.object({ name: z.string().min(1).max(400), tags: tagsSchema });
export const publishSchema = z.object({ public: z.boolean().optional() });

/** Snapshots of sandboxes have a list of their own. */
const isSnapshot = ({ builds }: Template): boolean => builds.length > 0 && builds.every(({ sandboxId }) => sandboxId);

function lookUpRoutes(app: FastifyInstance, { catalog }: Services): void {
  const views = async () => {
    const [templates, records] = await Promise.all([catalog.templates.all(), catalog.builds.list()]);
    const recordsOf = ({ templateId }: Template) => records.filter((record) => record.templateId === templateId);
    return templates.flatMap((template) => (isSnapshot(template) ? [] : templateView(template, recordsOf(template))));
  };

  app.get('/templates', views);

  app.get('/v2/templates', async (request, reply) => {
    const query = parse(pagingSchema, request.query);
    return pageOf(reply, await views(), (view) => [Date.parse(view.createdAt), view.templateID], query);
  });

  app.get('/v2/templates/:id', async (request) => {
    const template = await requireTemplate(catalog, paramOf(request, 'id'));
    return templateView(template, await catalog.builds.list(template.templateId));
  });

  app.get('/templates/aliases/:id', async (request) => {
    const reference = paramOf(request, 'id');
    const template = await requireTemplate(catalog, reference);
    if (splitReference(reference).tag !== undefined) await catalog.templates.resolve(reference);
    return { templateID: template.templateId, public: template.isPublic ?? false };
  });

  app.get('/templates/:id/builds', async (request, reply) => {
    const { statuses, tags, ...paging } = parse(buildListSchema, request.query);
    const template = await requireTemplate(catalog, paramOf(request, 'id'));
    const builds = summariesOf(template, await catalog.builds.list(template.templateId)).filter(
      (build) => (statuses?.includes(build.status) ?? true) && (tags?.some((tag) => build.tags.includes(tag)) ?? true),
    );
    return pageOf(reply, builds, ({ createdAt, buildId }) => [createdAt, buildId], paging).map(buildView);
  });
}

function tagRoutes(app: FastifyInstance, { catalog }: Services): void {
  // A tag that only a running build has is listed too, so that a client can wait for it instead of building again.
  app.get('/templates/:id/tags', async (request) => {
    const template = await requireTemplate(catalog, paramOf(request, 'id'));
    const coming = (await catalog.builds.list(template.templateId))
      .filter(({ status }) => status === 'building')
      .flatMap(({ tags, buildId, createdAt }) => tags.map((tag) => ({ tag, buildId, createdAt })));
    return [...new Map([...coming, ...template.tags].map((entry) => [entry.tag, entry])).values()].map(
      ({ tag, buildId, createdAt = template.createdAt }) => ({ tag, buildID: buildId, createdAt: iso(createdAt) }),
    );
  });

  app.post('/templates/tags', async (request, reply) => {
    const body = parse(assignTagsSchema, request.body);
    const { template, build } = await catalog.templates.resolve(body.target);
    // E2B takes `name:tag` here too.
    const tags = [...new Set(body.tags.map((tag) => checkedTag(tag.replace(/^[\w/-]+:(?=.)/, ''))))];
    await catalog.templates.assignTags(template, build.buildId, tags);
    return reply.code(201).send({ buildID: build.buildId, tags });
  });

  app.delete('/templates/tags', async (request, reply) => {
    const body = parse(removeTagsSchema, request.body);
    const tags = body.tags.map(checkedTag);
    if (tags.includes(defaultTag)) throw new CoppiceError('BadRequest', `The tag '${defaultTag}' cannot be removed`);
    await catalog.templates.removeTags(await requireTemplate(catalog, body.name), tags);
    return reply.code(204).send();
  });
}

export function nameRoutes(app: FastifyInstance, services: Services): void {
  const { catalog } = services;
  lookUpRoutes(app, services);
  tagRoutes(app, services);

  for (const path of ['/templates/:id', '/v2/templates/:id']) {
    app.patch(path, async (request) => {
      const body = parse(publishSchema, request.body);
      const template = await requireTemplate(catalog, paramOf(request, 'id'));
      if (body.public !== undefined) await catalog.templates.setPublic(template, body.public);
      return { names: namesOf(template) };
    });
  }

  // Sandboxes that run from it are unharmed: their hosts keep what they use.
  app.delete('/templates/:id', async (request, reply) => {
    const reference = paramOf(request, 'id');
    const { tag } = splitReference(reference.toLowerCase());
    const template = await requireTemplate(catalog, reference);
    if (tag !== undefined && !template.tags.some((entry) => entry.tag === tag)) {
      throw new CoppiceError('TemplateNotFound', `Template '${reference}' not found`);
    }
    const records = await catalog.builds.list(template.templateId);
    const isUnderWay = records.some(({ status }) => status === 'waiting' || status === 'building');
    if (tag !== undefined && (template.tags.length > 1 || isUnderWay)) {
      await catalog.templates.removeTags(template, [tag]);
    } else {
      // Builds first: one that has no record does not bring its template back.
      for (const record of records) await cancelBuild(services, record);
      await catalog.templates.delete(template);
    }
    return reply.code(204).send();
  });
}
