/** Looking templates up, publishing them and deleting them. */
import { z } from 'zod';
import { mapLimited } from '../../domain/async.js';
import { buildStatuses } from '../../domain/templates/build.js';
import type { PageRequest } from '../../storage/catalog/indexes.js';
import { splitReference } from '../../storage/catalog/templates.js';
import { type Api, asInE2b, idParams, noContent } from '../declarations.js';
import { commaList, pageOf, pagingSchema, sendAllPages, sendPage } from '../paging.js';
import type { Services } from '../services.js';
import { requireTemplate, templateNotFound } from '../templates/look-up.js';
import { buildView, namesOf, summariesOf, templateView } from '../templates/views.js';

const buildListSchema = pagingSchema.extend({
  statuses: commaList.pipe(z.array(z.enum(buildStatuses))).optional(),
  tags: commaList.optional(),
});

export function templateRoutes(app: Api, { catalog, buildWorkflows }: Services): void {
  async function readPage(request: PageRequest) {
    const { items, next } = await catalog.indexes.page(catalog.templates.records, 'templates', request);
    const view = async ([, template]: (typeof items)[number]) =>
      templateView(template, await catalog.builds.listOpen(template));
    return { items: await mapLimited(items, 16, view), next };
  }

  app.get('/templates', {
    schema: { summary: 'The templates', response: { 200: asInE2b } },
    handler: (_request, reply) => sendAllPages(reply, readPage),
  });

  app.get('/v2/templates', {
    schema: { summary: 'The templates, in pages', querystring: pagingSchema, response: { 200: asInE2b } },
    handler: ({ query }, reply) => sendPage(reply, query, readPage),
  });

  app.get('/v2/templates/:id', {
    schema: { summary: 'A template', params: idParams, response: { 200: asInE2b } },
    async handler({ params }) {
      const template = await requireTemplate(catalog, params.id);
      return templateView(template, await catalog.builds.list(template.templateId));
    },
  });

  app.get('/templates/aliases/:id', {
    schema: { summary: 'Look a template up by name', params: idParams, response: { 200: asInE2b } },
    async handler({ params: { id: reference } }) {
      const template = await requireTemplate(catalog, reference);
      if (splitReference(reference).tag !== undefined) await catalog.templates.resolve(reference);
      return { templateID: template.templateId, public: template.isPublic ?? false };
    },
  });

  app.get('/templates/:id/builds', {
    schema: {
      summary: "A template's builds, in pages",
      params: idParams,
      querystring: buildListSchema,
      response: { 200: asInE2b },
    },
    async handler({ params, query }, reply) {
      const { statuses, tags } = query;
      const template = await requireTemplate(catalog, params.id);
      const builds = summariesOf(template, await catalog.builds.list(template.templateId))
        .filter((build) => !statuses || statuses.includes(build.status))
        .filter((build) => !tags || tags.some((tag) => build.tags.includes(tag)));
      return pageOf(reply, builds, ({ createdAt, buildId }) => [createdAt, buildId], query).map(buildView);
    },
  });

  for (const path of ['/templates/:id', '/v2/templates/:id']) {
    app.patch(path, {
      schema: {
        summary: 'Mark a template as public',
        params: idParams,
        body: z.object({ public: z.boolean().optional() }),
        response: { 200: asInE2b },
      },
      async handler({ params, body }) {
        const template = await requireTemplate(catalog, params.id);
        if (body.public !== undefined) await catalog.templates.setPublic(template, body.public);
        return { names: namesOf(template) };
      },
    });
  }

  // Sandboxes that run from it are unharmed: their hosts keep what they use.
  app.delete('/templates/:id', {
    schema: { summary: 'Delete a template, a snapshot or one tag', params: idParams, response: { 204: noContent } },
    async handler({ params: { id: reference } }, reply) {
      const { tag } = splitReference(reference.toLowerCase());
      const template = await requireTemplate(catalog, reference);
      if (tag !== undefined && !template.tags.some((entry) => entry.tag === tag)) throw templateNotFound(reference);
      const records = await catalog.builds.list(template.templateId);
      const isUnderWay = records.some(({ status }) => status === 'waiting' || status === 'building');
      if (tag !== undefined && (template.tags.length > 1 || isUnderWay)) {
        await catalog.templates.removeTags(template, [tag]);
      } else {
        // Builds first: one that has no record does not bring its template back.
        for (const record of records) {
          if (record.status === 'building') await buildWorkflows.cancel(record.buildId);
          await catalog.builds.delete(record);
        }
        await catalog.templates.delete(template);
      }
      return reply.code(204).send();
    },
  });
}
