/** Looking templates up, publishing them and deleting them. */
import { z } from 'zod';
import { mapLimited } from '../../domain/async.js';
import type { Team } from '../../domain/teams/names.js';
import { buildStatuses } from '../../domain/templates/build.js';
import { mergedPage, type PageRequest } from '../../storage/catalog/indexes.js';
import { splitReference } from '../../storage/catalog/templates.js';
import { type Api, asInE2b, idParams, noContent } from '../declarations.js';
import { commaList, pageOf, pagingSchema, sendAllPages, sendPage } from '../paging.js';
import type { Services } from '../services.js';
import { requireOwnTemplate, requireTemplate, templateNotFound } from '../templates/look-up.js';
import { buildView, namesOf, summariesOf, templateView } from '../templates/views.js';

const buildListSchema = pagingSchema.extend({
  statuses: commaList.pipe(z.array(z.enum(buildStatuses))).optional(),
  tags: commaList.optional(),
});

export function templateRoutes(app: Api, { catalog, buildWorkflows }: Services): void {
  async function readPage(team: Team, request: PageRequest) {
    const { indexes, templates, builds } = catalog;
    const pages = await Promise.all([
      indexes.page(templates.records, 'templates', request, team),
      indexes.page(templates.records, 'published', request, undefined),
    ]);
    const { items, next } = mergedPage(pages, request.limit);
    const view = async ([, template]: (typeof items)[number]) =>
      templateView(template, template.team === team ? await builds.listOpen(template) : [], team);
    return { items: await mapLimited(items, 16, view), next };
  }

  app.get('/templates', {
    schema: { summary: 'The templates', response: { 200: asInE2b } },
    handler: ({ team }, reply) => sendAllPages(reply, (request) => readPage(team, request)),
  });

  app.get('/v2/templates', {
    schema: { summary: 'The templates, in pages', querystring: pagingSchema, response: { 200: asInE2b } },
    handler: ({ query, team }, reply) => sendPage(reply, query, (request) => readPage(team, request)),
  });

  app.get('/v2/templates/:id', {
    schema: { summary: 'A template', params: idParams, response: { 200: asInE2b } },
    async handler({ params, team }) {
      const template = await requireTemplate(catalog, params.id, team);
      return templateView(template, template.team === team ? await catalog.builds.list(template.templateId) : [], team);
    },
  });

  app.get('/templates/aliases/:id', {
    schema: { summary: 'Look a template up by name', params: idParams, response: { 200: asInE2b } },
    async handler({ params: { id: reference }, team }) {
      const template = await requireTemplate(catalog, reference, team);
      if (splitReference(reference).tag !== undefined) await catalog.templates.resolve(reference, team);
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
    async handler({ params, query, team }, reply) {
      const { statuses, tags } = query;
      const template = await requireOwnTemplate(catalog, params.id, team);
      const builds = summariesOf(template, await catalog.builds.list(template.templateId))
        .filter((build) => !statuses || statuses.includes(build.status))
        .filter((build) => !tags || tags.some((tag) => build.tags.includes(tag)));
      return pageOf(reply, builds, ({ createdAt, buildId }) => [createdAt, buildId], query).map(buildView);
    },
  });

  for (const path of ['/templates/:id', '/v2/templates/:id']) {
    app.patch(path, {
      schema: {
        summary: 'Publish a template to all teams, or withdraw it',
        params: idParams,
        body: z.object({ public: z.boolean().optional() }),
        response: { 200: asInE2b },
      },
      async handler({ params, body, team }) {
        const template = await requireOwnTemplate(catalog, params.id, team);
        if (body.public !== undefined) await catalog.templates.setPublic(template, body.public);
        return { names: namesOf(template) };
      },
    });
  }

  // Sandboxes that run from it are unharmed: their hosts keep what they use.
  app.delete('/templates/:id', {
    schema: { summary: 'Delete a template, a snapshot or one tag', params: idParams, response: { 204: noContent } },
    async handler({ params: { id: reference }, team }, reply) {
      const { tag } = splitReference(reference.toLowerCase());
      const template = await requireOwnTemplate(catalog, reference, team);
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
