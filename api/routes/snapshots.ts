import { randomUUID } from 'node:crypto';
import { z } from 'zod';
import { idSchema } from '../../domain/fleet/machine.js';
import { randomId } from '../../domain/keys.js';
import { defaultTag, type Template, type TemplateTarget } from '../../domain/templates/template.js';
import {
  buildOfTag,
  requireRoomForTags,
  snapshotsList,
  splitReference,
  tagInPlace,
  targetOfName,
} from '../../storage/catalog/templates.js';
import { type Api, asInE2b, idParams } from '../declarations.js';
import { idempotencyOf } from '../idempotency.js';
import { pageOf, pagingSchema, sendPage } from '../paging.js';
import { checkedSandboxId, waitOf, waitSchema } from '../sandbox-requests.js';
import type { Services } from '../services.js';
import { requireValid } from '../validation.js';
import { isoTime } from '../views.js';

const snapshotSchema = z.object({
  name: z.string().optional(),
  memory: z.literal(true, 'Coppice does not support snapshots of the disk alone; a pause can be one').optional(),
});
const listSchema = pagingSchema.extend({ sandboxID: z.string().optional(), name: z.string().optional() });

function snapshotView({ templateId, name, tags: [tag = defaultTag] }: TemplateTarget) {
  return { snapshotID: `${name ?? templateId}:${tag}`, names: name === undefined ? [] : [`${name}:${tag}`] };
}

/** A snapshot is a tagged build that was taken of a sandbox. */
function snapshotsIn(template: Template) {
  return template.tags.flatMap(({ tag }) => {
    const build = buildOfTag(template, tag);
    if (!build?.sandboxId) return [];
    const { takenAt } = build.snapshot;
    const view = {
      ...snapshotView({ ...template, tags: [tag] }),
      sandboxID: build.sandboxId,
      createdAt: isoTime(takenAt),
    };
    return { tag, takenAt, view };
  });
}

export function snapshotRoutes(app: Api, services: Services): void {
  const { workflows, catalog, keys } = services;

  app.post('/sandboxes/:id/snapshots', {
    schema: {
      summary: 'Snapshot a sandbox',
      params: idParams,
      body: snapshotSchema,
      querystring: waitSchema,
      takesKey: true,
      response: { 201: asInE2b },
    },
    attachValidation: true,
    async handler(request, reply) {
      requireValid(request, 'body');
      const { params, body, team } = request;
      const target = body.name ? targetOfName(body.name, team) : { templateId: randomId(), team, tags: [defaultTag] };
      const existing = body.name ? await catalog.templates.find(target.templateId, team) : undefined;
      // Now, and not only once the snapshot has been taken.
      requireRoomForTags(existing, target.tags);
      const sandboxId = checkedSandboxId(params.id);
      requireValid(request, 'querystring');
      const { result } = await workflows.update(sandboxId, 'snapshot', {
        operationId: randomId(),
        buildId: randomUUID(),
        target,
        replaces: existing?.tags.some(({ tag }) => target.tags.includes(tag)),
        wait: waitOf(services, request),
        idempotency: idempotencyOf(keys, request, body),
      });
      return reply.code(201).send(snapshotView(result.target));
    },
  });

  app.get('/snapshots', {
    schema: { summary: 'The snapshots, in pages', querystring: listSchema, response: { 200: asInE2b } },
    async handler({ query, team }, reply) {
      const { name, sandboxID } = query;
      if (name === undefined) {
        return sendPage(reply, query, async (request) => {
          if (sandboxID !== undefined && !idSchema.safeParse(sandboxID).success) return { items: [] };
          const { items, next } = await catalog.indexes.page(
            catalog.templates.records,
            snapshotsList(sandboxID),
            request,
            team,
          );
          const views = items.flatMap(
            ([[, id], template]) => snapshotsIn(template).find(({ tag }) => tag === tagInPlace(id))?.view ?? [],
          );
          return { items: views, next };
        });
      }
      const wanted = splitReference(name.toLowerCase());
      const template = await catalog.templates.find(name, team);
      const snapshots = (template && template.team === team ? snapshotsIn(template) : [])
        .filter(({ tag }) => wanted.tag === undefined || tag === wanted.tag)
        .filter(({ view }) => sandboxID === undefined || view.sandboxID === sandboxID);
      return pageOf(reply, snapshots, ({ takenAt, view }) => [takenAt, view.snapshotID], query).map(({ view }) => view);
    },
  });
}
