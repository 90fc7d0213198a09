import { setTimeout as sleep } from 'node:timers/promises';
import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { ignore, mapLimited } from '../../domain/async.js';
import { CoppiceError, hasType, messageOf } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import { isRolloutOver } from '../../domain/rl/messages.js';
import { firstRolloutView, withEveryCounter } from '../../domain/rl/rollout-view.js';
import { type ResultsPage, type RolloutPlan, rolloutRequestSchema, type RolloutView } from '../../domain/rl/rollout.js';
import { rolloutWorkflowId } from '../../domain/temporal/names.js';
import { idempotencyOf, pageOf, pagingSchema, parse } from '../requests.js';
import type { Services } from '../services.js';
import { describe, idOf, notFound, start, update } from './workflows.js';

const resultsPerPage = 1000;
const pollMs = 250;

export const resultsQuerySchema = z.object({
  cursor: z.coerce.number().int().min(0).default(0),
  wait: z.coerce.number().min(0).max(55).default(0),
});

export function rolloutRoutes(app: FastifyInstance, services: Services): void {
  const {
    catalog: { rl },
    keys,
  } = services;

  async function read(rolloutId: string): Promise<RolloutView> {
    const described = await describe(services, rolloutWorkflowId(rolloutId));
    const shown = described?.memo.view as RolloutView | undefined;
    const view = shown ? withEveryCounter(shown) : await rl.rollouts.get(rolloutId);
    if (!view) throw notFound('Rollout', rolloutId);
    return described?.isOpen || isRolloutOver(view.state)
      ? view
      : {
          ...view,
          state: 'failed',
          error: `Its workflow was ${described?.status ?? 'lost'}`,
          endedAt: described?.closedAt ?? null,
        };
  }

  app.post('/coppice/v1/rollouts', async (request, reply) => {
    const { policy, ...rest } = parse(rolloutRequestSchema, request.body);
    const sealKey = (apiKey: string | undefined) => (apiKey === undefined ? undefined : keys.seal({ apiKey }));
    const plan: RolloutPlan = {
      ...rest,
      policy: policy.type === 'chat' ? { ...policy, apiKey: sealKey(policy.apiKey) } : policy,
    };
    await rl.tasks.requireRunnable(plan);
    const idempotency = idempotencyOf(services, request, request.body);
    const rolloutId = idempotency?.key ?? randomId();
    const view = firstRolloutView(rolloutId, plan);
    const summary = `${plan.tasks.length} task(s) × ${plan.groupSize}`;
    await start(services, {
      type: 'rollout',
      workflowId: rolloutWorkflowId(rolloutId),
      input: plan,
      summary,
      memo: { view },
      idempotency,
    });
    // It runs now, so no failure may be answered as a refusal. Its workflow records it too, a little later.
    await rl.rollouts.update(rolloutId, (current) => current ?? view).catch(ignore);
    return reply.code(201).send(await read(rolloutId).catch(() => view));
  });

  app.get('/coppice/v1/rollouts', async (request, reply) => {
    const stored = [...(await rl.rollouts.all()).values()];
    const page = pageOf(
      reply,
      stored,
      (view) => [Date.parse(view.createdAt), view.rolloutId],
      parse(pagingSchema, request.query),
    );
    return mapLimited(page, 8, async (view) => (isRolloutOver(view.state) ? view : read(view.rolloutId)));
  });

  app.get('/coppice/v1/rollouts/:id', (request) => read(idOf(request, 'Rollout')));

  app.get('/coppice/v1/rollouts/:id/results', async (request, reply): Promise<ResultsPage> => {
    const rolloutId = idOf(request, 'Rollout');
    const { cursor, wait } = parse(resultsQuerySchema, request.query);
    const deadline = Date.now() + 1000 * wait;
    let view = await read(rolloutId);
    while (
      view.progress.groupsFinished <= cursor &&
      !isRolloutOver(view.state) &&
      Date.now() < deadline &&
      !reply.raw.destroyed
    ) {
      await sleep(pollMs);
      view = await read(rolloutId);
    }
    const { groupsFinished } = view.progress;
    if (cursor > groupsFinished) {
      throw new CoppiceError('BadRequest', `cursor: only ${groupsFinished} group(s) have finished`);
    }
    const count = Math.min(groupsFinished - cursor, Math.ceil(resultsPerPage / view.groupSize));
    const groups = await mapLimited([...Array(count).keys()], 16, async (at) => {
      const results = await rl.groups.get(`${rolloutId}/${cursor + at}`).catch((error: unknown) => {
        if (!hasType(error, 'Corrupt')) throw error;
        return messageOf(error);
      });
      return results ?? `Results ${cursor + at} of rollout ${rolloutId} are not in the store`;
    });
    const errors = groups.filter((group) => typeof group === 'string');
    return {
      results: groups.filter((group) => typeof group !== 'string').flat(),
      ...(errors.length > 0 && { errors }),
      cursor: cursor + count,
      done: isRolloutOver(view.state) && cursor + count === groupsFinished,
    };
  });

  for (const name of ['pause', 'resume', 'cancel']) {
    app.post(`/coppice/v1/rollouts/:id/${name}`, async (request) => {
      const rolloutId = idOf(request, 'Rollout');
      await update(services, rolloutWorkflowId(rolloutId), name, {});
      const view = await read(rolloutId);
      if (name === 'cancel' || ['running', 'paused'].includes(view.state)) return view;
      throw new CoppiceError('WrongState', `Rollout ${rolloutId} is ${view.state}`);
    });
  }
}
