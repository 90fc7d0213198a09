import { ignore, mapLimited } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { jobViewSchema } from '../../domain/http/views.js';
import type { FoundChanges } from '../../domain/rl/file-changes.js';
import type { BlameInput } from '../../domain/rl/inspection-messages.js';
import {
  blameRequestSchema,
  blameSchema,
  diffRequestSchema,
  diffSchema,
  episodeForkSchema,
  forkRequestSchema,
} from '../../domain/rl/inspection.js';
import { toTranscript, transcriptSchema } from '../../domain/rl/transcript.js';
import { whenCallerLeaves } from '../callers.js';
import type { Api } from '../declarations.js';
import { describeChanges } from '../rl/diffs.js';
import { episodeParams } from '../rl/ids.js';
import type { Services } from '../services.js';

const blameJobSchema = jobViewSchema.extend({ result: blameSchema.optional() });
const blameWorkflowId = (episodeId: string): string => `blame-${episodeId}`;

export function episodeInspectionRoutes(app: Api, services: Services): void {
  const { episodes, inspections, jobs, keys } = services;
  const { rl } = services.catalog;

  app.get('/coppice/v1/episodes/:id/transcript', {
    schema: { summary: 'An episode, for a person to read', params: episodeParams, response: { 200: transcriptSchema } },
    async handler({ params }) {
      const record = await episodes.read(params.id);
      const { view } = record;
      const [story, task, grade, earlierGrades] = await Promise.all([
        rl.storyOf(record),
        rl.tasks.get(view.grade?.correctedTaskId ?? view.taskId),
        view.grade && rl.verifierOutputs.expand(view.grade),
        view.earlierGrades && mapLimited(view.earlierGrades, 8, (earlier) => rl.verifierOutputs.expand(earlier)),
      ]);
      return { ...toTranscript(story, task.verifier.command), episode: { ...view, grade, earlierGrades } };
    },
  });

  app.post('/coppice/v1/episodes/:id/fork', {
    schema: {
      summary: 'Start a throwaway sandbox from a step of an episode',
      params: episodeParams,
      body: forkRequestSchema,
      response: { 201: episodeForkSchema },
    },
    async handler({ params: { id: episodeId }, body }, reply) {
      const { step } = await inspections.locate(episodeId, body);
      const fork = await inspections.workflows.run(
        'forkEpisode',
        { ...body, episodeId, step },
        whenCallerLeaves(reply),
      );
      const envdAccessToken = keys.envdToken(fork.sandboxId);
      const trafficAccessToken = keys.trafficToken(fork.sandboxId);
      return reply.code(201).send({ ...fork, step, envdAccessToken, trafficAccessToken });
    },
  });

  app.post('/coppice/v1/episodes/:id/diff', {
    schema: {
      summary: 'The files that changed between two steps',
      params: episodeParams,
      body: diffRequestSchema,
      response: { 200: diffSchema },
    },
    async handler({ params: { id: episodeId }, body: { from, path, ...body } }, reply) {
      await inspections.locate(episodeId, { step: from });
      const { step: to } = await inspections.locate(episodeId, { step: body.to });
      const diffId = await inspections.workflows.run(
        'diffEpisode',
        { episodeId, from, to, path },
        whenCallerLeaves(reply),
      );
      const found = JSON.parse((await rl.scratch.read(diffId)).toString()) as FoundChanges;
      await rl.scratch.delete(diffId).catch(ignore);
      return { from, to, files: await describeChanges(found), omitted: found.omitted };
    },
  });

  app.post('/coppice/v1/episodes/:id/blame', {
    schema: {
      summary: 'Start to grade each checkpoint, to find the steps at which the reward changed',
      params: episodeParams,
      body: blameRequestSchema,
      response: { 202: blameJobSchema },
    },
    async handler({ params: { id: episodeId }, body: { from, concurrency, ...body } }, reply) {
      const { view, step: to } = await inspections.locate(episodeId, { step: body.to });
      if (from > to) throw new CoppiceError('BadRequest', `from: must be at most ${to}`);
      const input: BlameInput = {
        episodeId,
        from,
        to,
        concurrency,
        correctedTaskId: await inspections.correct(view, body.tests),
      };
      const job = await jobs.startAlone('blameEpisode', blameWorkflowId(episodeId), input, JSON.stringify(input));
      return reply.code(202).send(job);
    },
  });

  app.get('/coppice/v1/episodes/:id/blame', {
    schema: { summary: 'How the latest blame stands', params: episodeParams, response: { 200: blameJobSchema } },
    handler: async ({ params }) => blameJobSchema.parse(await jobs.view(blameWorkflowId(params.id))),
  });

  app.delete('/coppice/v1/episodes/:id/blame', {
    schema: { summary: 'Stop a blame', params: episodeParams, response: { 200: blameJobSchema } },
    handler: async ({ params }) => blameJobSchema.parse(await jobs.cancel(blameWorkflowId(params.id))),
  });
}
