import { z } from 'zod';
import { mapLimited } from '../../domain/async.js';
import { sealedPolicy } from '../../domain/rl/policy.js';
import { isRolloutOver } from '../../domain/rl/rollout-states.js';
import {
  resultsPageSchema,
  resumeRequestSchema,
  rolloutRequestSchema,
  rolloutViewSchema,
} from '../../domain/rl/rollout.js';
import { requireSoundTree } from '../../domain/rl/tree.js';
import type { Api } from '../declarations.js';
import { idempotencyOf } from '../idempotency.js';
import { pageOf, pagingSchema } from '../paging.js';
import { patienceOf, resultsQuerySchema } from '../rl/following.js';
import { rolloutParams } from '../rl/ids.js';
import { taskIdsOf } from '../rl/inline-tasks.js';
import type { Services } from '../services.js';
import { requireValid } from '../validation.js';

export function rolloutRoutes(app: Api, { rollouts, keys, catalog }: Services): void {
  const { rl } = catalog;

  app.post('/coppice/v1/rollouts', {
    schema: {
      summary: 'Start a rollout',
      body: rolloutRequestSchema,
      takesKey: true,
      response: { 201: rolloutViewSchema },
    },
    async handler(request, reply) {
      const { body } = request;
      requireSoundTree(body);
      const plan = {
        ...body,
        tasks: await taskIdsOf(body.tasks, catalog, keys),
        policy: sealedPolicy(body.policy, keys),
      };
      await rl.tasks.requireRunnable(plan);
      const view = await rollouts.start(plan, idempotencyOf(keys, request, request.bodyAsSent));
      return reply.code(201).send(view);
    },
  });

  app.get('/coppice/v1/rollouts', {
    schema: {
      summary: 'The rollouts, in pages',
      querystring: pagingSchema,
      response: { 200: z.array(rolloutViewSchema) },
    },
    attachValidation: true,
    async handler(request, reply) {
      const stored = [...(await rl.rollouts.all()).values()];
      requireValid(request, 'querystring');
      const page = pageOf(reply, stored, (view) => [Date.parse(view.createdAt), view.rolloutId], request.query);
      return mapLimited(page, 8, async (view) => (isRolloutOver(view.state) ? view : rollouts.read(view.rolloutId)));
    },
  });

  app.get('/coppice/v1/rollouts/:id', {
    schema: { summary: 'A rollout', params: rolloutParams, response: { 200: rolloutViewSchema } },
    handler: ({ params }) => rollouts.read(params.id),
  });

  app.get('/coppice/v1/rollouts/:id/results', {
    schema: {
      summary: 'Finished groups, from a cursor on',
      params: rolloutParams,
      querystring: resultsQuerySchema,
      response: { 200: resultsPageSchema },
    },
    handler: ({ params, query }, reply) => rollouts.results(params.id, query.cursor, patienceOf(query.wait, reply)),
  });

  app.post('/coppice/v1/rollouts/:id/resume', {
    schema: {
      summary: 'Resume a rollout',
      params: rolloutParams,
      body: resumeRequestSchema,
      response: { 200: rolloutViewSchema },
    },
    handler: ({ params, body }) => rollouts.send(params.id, 'resume', body),
  });

  for (const [name, summary] of [
    ['pause', 'Pause a rollout'],
    ['cancel', 'Cancel a rollout'],
  ] as const) {
    app.post(`/coppice/v1/rollouts/:id/${name}`, {
      schema: { summary, params: rolloutParams, response: { 200: rolloutViewSchema } },
      handler: ({ params }) => rollouts.send(params.id, name),
    });
  }
}
