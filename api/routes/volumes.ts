import { z } from 'zod';
import type { Team } from '../../domain/teams/names.js';
import { volumeNameSchema } from '../../domain/volumes/volume.js';
import type { Volume } from '../../storage/volumes/volumes.js';
import { volumeToken } from '../access/volume-tokens.js';
import { type Api, asInE2b, idParams, noContent } from '../declarations.js';
import type { Services } from '../services.js';

const listedView = ({ id, name }: Volume) => ({ volumeID: id, name });

export function volumeRoutes(app: Api, { catalog: { volumes }, keys, config }: Services): void {
  const viewOf = (volume: Volume, team: Team) => ({
    ...listedView(volume),
    token: volumeToken(keys, team, volume.id),
    domain: config.domain,
  });

  app.post('/volumes', {
    schema: { summary: 'Make a volume', body: z.object({ name: volumeNameSchema }), response: { 201: asInE2b } },
    handler: async ({ body, team }, reply) => reply.code(201).send(viewOf(await volumes.add(team, body.name), team)),
  });

  app.get('/volumes', {
    schema: { summary: 'The volumes', response: { 200: asInE2b } },
    handler: async ({ team }) =>
      (await volumes.list(team)).sort((a, b) => a.name.localeCompare(b.name)).map(listedView),
  });

  app.get('/volumes/:id', {
    schema: { summary: 'A volume, with a token for its content', params: idParams, response: { 200: asInE2b } },
    handler: async ({ params, team }) => viewOf(await volumes.get(team, params.id), team),
  });

  app.delete('/volumes/:id', {
    schema: { summary: 'Delete a volume', params: idParams, response: { 204: noContent } },
    async handler({ params, team }, reply) {
      await volumes.delete(team, params.id);
      return reply.code(204).send();
    },
  });
}
