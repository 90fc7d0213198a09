import { z } from 'zod';
import { mapLimited } from '../../domain/async.js';
import type { Keys } from '../../domain/keys.js';
import { isRolloutOver } from '../../domain/rl/rollout-states.js';
import {
  resultsPageSchema,
  type RolloutPlan,
  rolloutRequestSchema,
  rolloutViewSchema,
} from '../../domain/rl/rollout.js';
import type { Api } from '../declarations.js';
import { idempotencyOf } from '../idempotency.js';
import { pageOf, pagingSchema } from '../paging.js';
import { rolloutParams } from '../rl/ids.js';
import type { Services } from '../services.js';
import { requireValid } from '../validation.js';

const resultsQuerySchema = z.object({
  cursor: z.coerce.number().int().min(0).default(0),
  wait: z.coerce.number().min(0).max(55).default(0),
});

/** The request, with its model's key sealed. */
function planOf(keys: Keys, { policy, ...rest }: z.output<typeof rolloutRequestSchema>): RolloutPlan {
  if (policy.type !== 'chat') return { ...rest, policy };
  const apiKey = policy.apiKey === undefined ? undefined : keys.seal({ apiKey: policy.apiKey });
  return { ...rest, policy: { ...policy, apiKey } };
}

export function rolloutRoutes(app: Api, { rollouts, keys, catalog: { rl } }: Services): void {
  app.post('/coppice/v1/rollouts', {
    schema: {
      summary: 'Start a rollout',
      body: rolloutRequestSchema,
      takesKey: true,
      response: { 201: rolloutViewSchema },
    },
    async handler(request, reply) {
      const plan = planOf(keys, request.body);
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
    handler({ params, query }, reply) {
      const deadline = Date.now() + 1000 * query.wait;
      return rollouts.results(params.id, query.cursor, () => Date.now() < deadline && !reply.raw.destroyed);
    },
  });

  for (const [name, summary] of [
    ['pause', 'Pause a rollout'],
    ['resume', 'Resume a rollout'],
    ['cancel', 'Cancel a rollout'],
  ] as const) {
    app.post(`/coppice/v1/rollouts/:id/${name}`, {
      schema: { summary, params: rolloutParams, response: { 200: rolloutViewSchema } },
      handler: ({ params }) => rollouts.send(params.id, name),
    });
  }
}
