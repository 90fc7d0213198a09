import { z } from 'zod';
import { mapLimited } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { jobViewSchema } from '../../domain/http/views.js';
import { rlLimits } from '../../domain/rl/limits.js';
import { sealedPolicy } from '../../domain/rl/policy.js';
import { isRolloutOver } from '../../domain/rl/rollout-states.js';
import {
  resultsPageSchema,
  resumeRequestSchema,
  rolloutRequestSchema,
  rolloutViewSchema,
} from '../../domain/rl/rollout.js';
import { requireSoundTree } from '../../domain/rl/tree.js';
import { type Team, withinTeam } from '../../domain/teams/names.js';
import { regradeWorkflowId, rolloutWorkflowId } from '../../domain/temporal/names.js';
import { asUnreadable } from '../../storage/stores/records.js';
import type { Api } from '../declarations.js';
import { idempotencyOf } from '../idempotency.js';
import { pagingSchema, sendPage } from '../paging.js';
import { patienceOf, resultsQuerySchema } from '../rl/following.js';
import { rolloutParams } from '../rl/ids.js';
import { taskIdsOf } from '../rl/inline-tasks.js';
import type { Services } from '../services.js';

const removalId = (rolloutId: string, team: Team): string => `removal-${withinTeam(team, rolloutId)}`;

export function rolloutRoutes(app: Api, { rollouts, keys, catalog, jobs, workflows, owners }: Services): void {
  const { rl } = catalog;

  app.post('/coppice/v1/rollouts', {
    schema: {
      summary: 'Start a rollout',
      body: rolloutRequestSchema,
      takesKey: true,
      response: { 201: rolloutViewSchema },
    },
    bodyLimit: rlLimits.rolloutBodyBytes,
    async handler(request, reply) {
      const { body, team } = request;
      requireSoundTree(body);
      const plan = {
        ...body,
        team,
        tasks: await taskIdsOf(body.tasks, catalog, keys, team),
        policy: sealedPolicy(body.policy, keys),
      };
      // Reading any more would outlast the call. The rollout then fails, with the same words.
      if (plan.tasks.length <= rlLimits.perWorkflow.tasks) await rl.tasks.requireRunnable(plan);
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
    async handler({ query, team }, reply) {
      const page = await sendPage(reply, query, (request) =>
        catalog.indexes.page(rl.rollouts, 'rollouts', request, team),
      );
      return mapLimited(page, 8, async ([, view]) =>
        isRolloutOver(view.state) ? view : rollouts.read(view.rolloutId),
      );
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

  app.post('/coppice/v1/rollouts/:id/removal', {
    schema: {
      summary: 'Start to delete a rollout that has ended, with all its data',
      params: rolloutParams,
      response: { 202: jobViewSchema },
    },
    async handler({ params: { id: rolloutId }, team }, reply) {
      // A repeat joins the removal under way. One that is damaged can be removed too.
      const isUnderWay = await workflows.isOpen(removalId(rolloutId, team));
      if (!isUnderWay) await owners.requireRollout(rolloutId, team);
      const view = isUnderWay ? undefined : await rollouts.read(rolloutId).catch(asUnreadable);
      if (view && 'state' in view && !isRolloutOver(view.state)) {
        throw new CoppiceError('WrongState', `Rollout ${rolloutId} is ${view.state}; wait for its end, or cancel it`);
      }
      // It shows its end a moment before it has stored it.
      if (await workflows.isOpen(rolloutWorkflowId(rolloutId))) await rollouts.awaitClose(rolloutId);
      if (view && 'state' in view && view.state === 'failed' && (await workflows.hasOpenChildren(rolloutId))) {
        throw new CoppiceError('WrongState', `Rollout ${rolloutId} still has open episodes; wait, or close them`);
      }
      if (await workflows.isOpen(regradeWorkflowId(rolloutId))) {
        throw new CoppiceError('WrongState', `Rollout ${rolloutId} is being regraded; wait for that, or stop it`);
      }
      return reply.code(202).send(await jobs.startOrJoin('removeRollout', removalId(rolloutId, team), rolloutId));
    },
  });

  app.get('/coppice/v1/rollouts/:id/removal', {
    schema: { summary: 'How its removal stands', params: rolloutParams, response: { 200: jobViewSchema } },
    handler: ({ params, team }) => jobs.view(removalId(params.id, team)),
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
