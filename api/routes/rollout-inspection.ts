import { z } from 'zod';
import { CoppiceError } from '../../domain/errors.js';
import { jobViewSchema } from '../../domain/http/views.js';
import { randomId } from '../../domain/keys.js';
import type { RegradeInput } from '../../domain/rl/inspection-messages.js';
import { regradeRequestSchema, regradeSchema, retryRequestSchema } from '../../domain/rl/inspection.js';
import { isKept } from '../../domain/rl/keeping.js';
import { rlLimits } from '../../domain/rl/limits.js';
import { isRolloutOver } from '../../domain/rl/rollout-states.js';
import { rolloutViewSchema } from '../../domain/rl/rollout.js';
import {
  compare,
  comparisonSchema,
  type EpisodeSummary,
  reportOf,
  rolloutReportSchema,
  rolloutStorageSchema,
  selectorOf,
} from '../../domain/rl/summaries.js';
import { regradeWorkflowId } from '../../domain/temporal/names.js';
import { measureRollout } from '../../storage/rl/rollout-storage.js';
import type { Api } from '../declarations.js';
import { idempotencyOf } from '../idempotency.js';
import { rolloutParams } from '../rl/ids.js';
import { planRetry, requireKnownTasks } from '../rl/retries.js';
import type { Services } from '../services.js';

const regradeJobSchema = jobViewSchema.extend({ result: regradeSchema.optional() });

function requireKept(selected: readonly EpisodeSummary[], rolloutId: string): void {
  if (selected.length === 0) throw new CoppiceError('BadRequest', `No episode of rollout ${rolloutId} matches`);
  if (selected.some(isKept)) return;
  const cause = selected.some(({ keptUntil }) => keptUntil) ? 'have expired' : 'were not kept; see the option keep';
  throw new CoppiceError('WrongState', `The checkpoints of these episodes of rollout ${rolloutId} ${cause}`);
}

export function rolloutInspectionRoutes(app: Api, services: Services): void {
  const { rollouts, episodeLists, inspections, jobs, keys, catalog } = services;
  const { rl } = catalog;

  app.get('/coppice/v1/rollouts/:id/report', {
    schema: {
      summary: "How a rollout's rewards are spread",
      params: rolloutParams,
      response: { 200: rolloutReportSchema },
    },
    async handler({ params }) {
      const { finished, underWay } = await episodeLists.ofRollout(params.id);
      return reportOf(finished, underWay);
    },
  });

  app.get('/coppice/v1/rollouts/:id/storage', {
    schema: {
      summary: 'What a rollout holds in the store',
      params: rolloutParams,
      response: { 200: rolloutStorageSchema },
    },
    async handler({ params }) {
      const { finished, underWay } = await episodeLists.ofRollout(params.id);
      return measureRollout(
        catalog,
        params.id,
        [...finished, ...underWay].map(({ episodeId }) => episodeId),
      );
    },
  });

  app.get('/coppice/v1/rollouts/:id/compare/:other', {
    schema: {
      summary: 'Two rollouts, task by task',
      params: z.object({ id: rolloutParams.shape.id, other: rolloutParams.shape.id }),
      response: { 200: comparisonSchema },
    },
    async handler({ params }) {
      const [a, b] = await Promise.all([episodeLists.ofRollout(params.id), episodeLists.ofRollout(params.other)]);
      for (const error of [...a.errors, ...b.errors]) throw new CoppiceError('Corrupt', error);
      return compare(a.finished, b.finished);
    },
  });

  app.post('/coppice/v1/rollouts/:id/retry', {
    schema: {
      summary: 'Start a rollout that runs some episodes of this one again',
      params: rolloutParams,
      body: retryRequestSchema,
      takesKey: true,
      response: { 201: rolloutViewSchema },
    },
    async handler(request, reply) {
      const { params, body } = request;
      const plan = await planRetry(rl, await episodeLists.ofEndedRollout(params.id), body);
      return reply.code(201).send(await rollouts.start(plan, idempotencyOf(keys, request, [params.id, body])));
    },
  });

  app.post('/coppice/v1/rollouts/:id/regrade', {
    schema: {
      summary: 'Start to grade the kept episodes again, perhaps with corrected tests',
      params: rolloutParams,
      body: regradeRequestSchema,
      response: { 202: regradeJobSchema },
    },
    async handler({ params: { id: rolloutId }, body }, reply) {
      const { tests = {}, concurrency, ...given } = body;
      const { view, finished } = await episodeLists.ofEndedRollout(rolloutId);
      requireKnownTasks(
        given,
        finished.map(({ task }) => task),
        rolloutId,
      );
      const corrected = await inspections.correctedTasks(tests, view.team);
      const tasks = tests.tasks
        ? (given.tasks ?? [...corrected.keys()]).filter((name) => corrected.has(name))
        : given.tasks;
      if (tasks?.length === 0) throw new CoppiceError('BadRequest', 'None of the corrected tasks is among those named');
      const selection = { ...given, tasks };
      const selected = finished.filter(selectorOf(selection));
      requireKept(selected, rolloutId);
      if ((await rl.regrades.ids(`${rolloutId}/`)).length >= rlLimits.regradesPerRollout) {
        throw new CoppiceError('WrongState', `A rollout may be regraded at most ${rlLimits.regradesPerRollout} times`);
      }

      const input: RegradeInput = { rolloutId, regradeId: randomId(), concurrency };
      const orderId = `${rolloutId}/${input.regradeId}`;
      const { command, files } = tests;
      // A workflow that was terminated did not record its end.
      await rl.rollouts.update(rolloutId, (stored) => (stored && isRolloutOver(stored.state) ? stored : view));
      await rl.regrades.put(orderId, {
        createdAt: new Date().toISOString(),
        selection,
        tests: { command, files },
        taskIds: [...corrected],
      });
      const job = await jobs.startAlone('regradeRollout', regradeWorkflowId(rolloutId), input, JSON.stringify(body), {
        total: selected.length,
        ifNotStarted: () => rl.regrades.delete(orderId),
      });
      return reply.code(202).send(job);
    },
  });

  app.get('/coppice/v1/rollouts/:id/regrade', {
    schema: { summary: 'How the latest regrading stands', params: rolloutParams, response: { 200: regradeJobSchema } },
    handler: async ({ params }) => regradeJobSchema.parse(await jobs.view(regradeWorkflowId(params.id))),
  });

  app.delete('/coppice/v1/rollouts/:id/regrade', {
    schema: {
      summary: 'Stop a regrading. The episodes that it has done keep their new grades',
      params: rolloutParams,
      response: { 200: regradeJobSchema },
    },
    handler: async ({ params }) => regradeJobSchema.parse(await jobs.cancel(regradeWorkflowId(params.id))),
  });
}
