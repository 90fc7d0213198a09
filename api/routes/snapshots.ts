import { randomUUID } from 'node:crypto';
import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { randomId } from '../../domain/keys.js';
import { defaultTag, type TemplateTarget } from '../../domain/templates/template.js';
import { buildOfTag, splitReference, targetOfName } from '../../storage/catalog/templates.js';
import { idempotencyOf, pageOf, pagingSchema, parse, sandboxIdOf, waitOf } from '../requests.js';
import type { Services } from '../services.js';
import { requireRoomForTags } from '../templates/views.js';
import { isoTime } from '../views.js';
import { withMemory } from './lifecycle.js';

export const snapshotSchema = z.object({ name: z.string().optional(), memory: withMemory });
export const snapshotListSchema = pagingSchema.extend({
  sandboxID: z.string().optional(),
  name: z.string().optional(),
});

function snapshotView({ templateId, name, tags: [tag = defaultTag] }: TemplateTarget) {
  return { snapshotID: `${name ?? templateId}:${tag}`, names: name === undefined ? [] : [`${name}:${tag}`] };
}

export function snapshotRoutes(app: FastifyInstance, services: Services): void {
  const { workflows, catalog } = services;

  app.post('/sandboxes/:id/snapshots', async (request, reply) => {
    const body = parse(snapshotSchema, request.body);
    const target = body.name ? targetOfName(body.name) : { templateId: randomId(), tags: [defaultTag] };
    const existing = body.name ? await catalog.templates.find(target.templateId) : undefined;
    requireRoomForTags(existing, target.tags);
    const { result } = await workflows.update(sandboxIdOf(request), 'snapshot', {
      operationId: randomId(),
      buildId: randomUUID(),
      target,
      replaces: existing?.tags.some(({ tag }) => target.tags.includes(tag)),
      wait: waitOf(services, request),
      idempotency: idempotencyOf(services, request, body),
    });
    return reply.code(201).send(snapshotView(result.target));
  });

  app.get('/snapshots', async (request, reply) => {
    const query = parse(snapshotListSchema, request.query);
    const wanted = query.name === undefined ? undefined : splitReference(query.name.toLowerCase());
    const templates = wanted ? [await catalog.templates.find(wanted.name)] : await catalog.templates.all();
    const snapshots = templates.flatMap(
      (template) =>
        template?.tags.flatMap(({ tag }) => {
          const build = buildOfTag(template, tag);
          const matches = build?.sandboxId === (query.sandboxID ?? build?.sandboxId) && tag === (wanted?.tag ?? tag);
          return build?.sandboxId && matches ? { view: snapshotView({ ...template, tags: [tag] }), build } : [];
        }) ?? [],
    );
    return pageOf(reply, snapshots, ({ build, view }) => [build.snapshot.takenAt, view.snapshotID], query).map(
      ({ view, build }) => ({ ...view, sandboxID: build.sandboxId, createdAt: isoTime(build.snapshot.takenAt) }),
    );
  });
}
