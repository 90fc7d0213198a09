import { z } from 'zod';
import { CoppiceError } from '../../domain/errors.js';
import { limits } from '../../domain/limits.js';
import { defaultTag } from '../../domain/templates/template.js';
import { checkedTag } from '../../storage/catalog/templates.js';
import { type Api, asInE2b, idParams, noContent } from '../declarations.js';
import type { Services } from '../services.js';
import { requireOwner, requireOwnTemplate, requireTemplate } from '../templates/look-up.js';
import { isoTime } from '../views.js';

const referenceSchema = z.string().min(1).max(400);
const tagsSchema = z.array(z.string()).min(1).max(limits.tagsPerTemplate);

export function templateTagRoutes(app: Api, { catalog }: Services): void {
  // A tag that only a running build has is listed too, so that a client can wait for it instead of building again.
  app.get('/templates/:id/tags', {
    schema: { summary: "A template's tags", params: idParams, response: { 200: asInE2b } },
    async handler({ params, team }) {
      const template = await requireTemplate(catalog, params.id, team);
      const coming = (template.team === team ? await catalog.builds.list(template.templateId) : [])
        .filter(({ status }) => status === 'building')
        .flatMap(({ tags, buildId, createdAt }) => tags.map((tag) => ({ tag, buildId, createdAt })));
      const byTag = new Map([...coming, ...template.tags].map((entry) => [entry.tag, entry]));
      return [...byTag.values()].map(({ tag, buildId, createdAt = template.createdAt }) => ({
        tag,
        buildID: buildId,
        createdAt: isoTime(createdAt),
      }));
    },
  });

  app.post('/templates/tags', {
    schema: {
      summary: 'Tag a build',
      body: z.object({ target: referenceSchema, tags: tagsSchema }),
      response: { 201: asInE2b },
    },
    async handler({ body, team }, reply) {
      const { template, build } = await catalog.templates.resolve(body.target, team);
      requireOwner(template, template.templateId, team);
      // E2B takes `name:tag` here too.
      const tags = [...new Set(body.tags.map((tag) => checkedTag(tag.replace(/^[\w/-]+:(?=.)/, ''))))];
      await catalog.templates.assignTags(template, build.buildId, tags);
      return reply.code(201).send({ buildID: build.buildId, tags });
    },
  });

  app.delete('/templates/tags', {
    schema: {
      summary: 'Remove tags',
      body: z.object({ name: referenceSchema, tags: tagsSchema }),
      response: { 204: noContent },
    },
    async handler({ body, team }, reply) {
      const tags = body.tags.map(checkedTag);
      if (tags.includes(defaultTag)) throw new CoppiceError('BadRequest', `The tag '${defaultTag}' cannot be removed`);
      await catalog.templates.removeTags(await requireOwnTemplate(catalog, body.name, team), tags);
      return reply.code(204).send();
    },
  });
}
