import { z } from 'zod';
import { ignore } from '../../domain/async.js';
import { CoppiceError, hasType, problemOf } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import { resultOf } from '../../domain/rl/actions.js';
import { toAtif } from '../../domain/rl/atif.js';
import { stepRequestSchema } from '../../domain/rl/decision.js';
import {
  advancedSchema,
  advanceRequestSchema,
  branchRequestSchema,
  checkpointRequestSchema,
  episodeViewSchema,
  gradeSchema,
  resetSchema,
  stepResultSchema,
} from '../../domain/rl/episode.js';
import { correctedGradeRequestSchema } from '../../domain/rl/inspection.js';
import { rlLimits } from '../../domain/rl/limits.js';
import { pathOf } from '../../storage/rl/rl-catalog.js';
import { whenCallEnds, whenCallerLeaves } from '../callers.js';
import type { Api } from '../declarations.js';
import { idempotencyOf } from '../idempotency.js';
import { patienceOf, resultsQuerySchema } from '../rl/following.js';
import { episodeParams } from '../rl/ids.js';
import type { Services } from '../services.js';
import { requireValid } from '../validation.js';
import { errorView } from '../views.js';

export function episodeRoutes(app: Api, { episodes, inspections, keys, catalog: { rl } }: Services): void {
  // A refusal for being at the wrong place also says where to go on from. Other errors go on to the app's handler.
  app.setErrorHandler(async (error, { params }, reply) => {
    if (!hasType(error, 'WrongPosition')) throw error;
    const { generation, nextIndex } = (await episodes.read((params as { id: string }).id)).view;
    return reply.code(409).send({ ...errorView(problemOf(error)), generation, nextIndex });
  });

  app.post('/coppice/v1/episodes', {
    schema: {
      summary: 'Start an episode',
      body: resetSchema,
      takesKey: true,
      response: { 201: episodeViewSchema.extend({ instruction: z.string() }) },
    },
    async handler(request, reply) {
      const idempotency = idempotencyOf(keys, request, request.body);
      const episodeId = idempotency?.key ?? randomId();
      const closeUnlessAnswered = (hasCallerLeft: boolean): void => {
        if (hasCallerLeft || reply.statusCode >= 500) episodes.close(episodeId).catch(ignore);
      };
      try {
        await episodes.open(episodeId, request.body, keys, request.team, idempotency);
      } finally {
        // With no key, a caller who has left or was refused can never learn the episode's id.
        if (!idempotency) whenCallEnds(reply, closeUnlessAnswered);
      }
      try {
        const view = await episodes.started(episodeId);
        reply.code(201);
        return view;
      } catch (error) {
        // The key is free once the workflow has closed, and a repeat may come at once.
        if (idempotency && !hasType(error, 'OutcomeUnknown')) await episodes.awaitEnd(episodeId);
        throw error;
      }
    },
  });

  app.get('/coppice/v1/episodes/:id', {
    schema: {
      summary: 'An episode, after waiting a while for its end',
      params: episodeParams,
      querystring: resultsQuerySchema.pick({ wait: true }),
      response: { 200: episodeViewSchema },
    },
    handler: ({ params, query }, reply) => episodes.viewAtEnd(params.id, patienceOf(query.wait, reply)),
  });

  app.delete('/coppice/v1/episodes/:id', {
    schema: { summary: 'Close an episode', params: episodeParams, response: { 200: episodeViewSchema } },
    async handler({ params }) {
      await episodes.close(params.id);
      return (await episodes.read(params.id)).view;
    },
  });

  app.post('/coppice/v1/episodes/:id/steps', {
    schema: {
      summary: 'Take a step',
      params: episodeParams,
      body: stepRequestSchema,
      response: { 200: stepResultSchema },
    },
    bodyLimit: rlLimits.actionBytes,
    config: { takesModelText: true },
    handler: ({ params, body }, reply) => episodes.step(params.id, body, () => reply.raw.destroyed),
  });

  app.get('/coppice/v1/episodes/:id/steps/:index', {
    schema: {
      summary: "A step's result",
      params: episodeParams.extend({ index: z.coerce.number().int().min(0) }),
      response: { 200: stepResultSchema },
    },
    async handler({ params: { id, index } }) {
      const path = pathOf(await episodes.read(id));
      if (index >= path.length) throw new CoppiceError('NotFound', `Episode ${id} has finished ${path.length} step(s)`);
      return resultOf(await rl.steps.get(path, index), index);
    },
  });

  app.post('/coppice/v1/episodes/:id/checkpoint', {
    schema: {
      summary: 'Take a checkpoint',
      params: episodeParams,
      body: checkpointRequestSchema,
      response: { 200: episodeViewSchema },
    },
    handler: ({ params, body }) => episodes.send(params.id, 'checkpoint', body),
  });

  app.post('/coppice/v1/episodes/:id/branch', {
    schema: {
      summary: 'Branch an episode',
      params: episodeParams,
      body: branchRequestSchema,
      takesKey: true,
      response: { 201: z.array(episodeViewSchema) },
    },
    async handler(request, reply) {
      const { params, body } = request;
      const idempotency = idempotencyOf(keys, request, body);
      const key = idempotency ? keys.digest(`${params.id} ${idempotency.key} ${idempotency.fingerprint}`) : randomId();
      const views = await inspections.branch(params.id, { ...body, key });
      return reply.code(201).send(views);
    },
  });

  app.post('/coppice/v1/episodes/:id/grade', {
    schema: {
      summary: 'Grade a fork of an episode',
      params: episodeParams,
      body: correctedGradeRequestSchema,
      response: { 200: gradeSchema },
    },
    handler: ({ params, body }, reply) => inspections.grade(params.id, body, whenCallerLeaves(reply)),
  });

  app.post('/coppice/v1/episodes/:id/advance', {
    schema: {
      summary: 'Grade a subtask, and begin the next',
      params: episodeParams,
      body: advanceRequestSchema,
      response: { 200: advancedSchema },
    },
    handler: ({ params, body }) => episodes.send(params.id, 'advance', body),
  });

  app.get('/coppice/v1/episodes/:id/instruction', {
    schema: {
      summary: "The task's instruction, or that of the subtask under way",
      params: episodeParams,
      response: { 200: z.object({ instruction: z.string() }) },
    },
    handler: async ({ params }) => ({ instruction: await episodes.instructionOf(params.id) }),
  });

  app.get('/coppice/v1/episodes/:id/trajectory', {
    schema: {
      summary: 'The trajectory, in ATIF',
      params: episodeParams,
      querystring: z.object({ prompts: z.enum(['whole', 'compact']).default('whole') }),
      response: { 200: z.looseObject({}) },
    },
    attachValidation: true,
    async handler(request) {
      requireValid(request, 'params');
      const story = await rl.storyOf(await episodes.read(request.params.id));
      requireValid(request, 'querystring');
      return toAtif(story, request.query.prompts);
    },
  });
}
