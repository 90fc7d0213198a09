import { z } from 'zod';
import { inheritedSchema, sequenceSchema, sequencesPageSchema } from '../../domain/rl/sequences.js';
import type { Api } from '../declarations.js';
import { patienceOf, resultsQuerySchema } from '../rl/following.js';
import { episodeParams, rolloutParams } from '../rl/ids.js';
import { SequenceReader } from '../rl/sequences.js';
import type { Services } from '../services.js';

export function sequenceRoutes(app: Api, { episodes, rollouts, catalog: { rl } }: Services): void {
  app.get('/coppice/v1/episodes/:id/sequences', {
    schema: {
      summary: "An episode's token ids, loss mask and logprobs",
      params: episodeParams,
      querystring: z.object({ inherited: inheritedSchema }),
      response: { 200: z.object({ sequences: z.array(sequenceSchema) }) },
    },
    handler: async ({ params, query }) => ({
      sequences: await new SequenceReader(rl, episodes, query.inherited).ofEpisode(params.id),
    }),
  });

  app.get('/coppice/v1/rollouts/:id/sequences', {
    schema: {
      summary: 'The sequences of finished groups, from a cursor on',
      params: rolloutParams,
      querystring: resultsQuerySchema.extend({ inherited: inheritedSchema }),
      response: { 200: sequencesPageSchema },
    },
    handler({ params, query }, reply) {
      const mayWait = patienceOf(query.wait, reply);
      return new SequenceReader(rl, episodes, query.inherited).ofRollout(rollouts, params.id, query.cursor, mayWait);
    },
  });
}
