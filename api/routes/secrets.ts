/** No route gives a secret's value back. */
import { z } from 'zod';
import { placeholderOf, randomPrefix } from '../../domain/secrets/header-rules.js';
import {
  type Secret,
  secretIdPrefix,
  secretMetadataSchema,
  secretNameSchema,
  secretValueSchema,
} from '../../domain/secrets/secret.js';
import { type Api, asInE2b, idParams, noContent } from '../declarations.js';
import { pageOf, pagingSchema } from '../paging.js';
import type { Services } from '../services.js';

const updateSchema = z.object({ value: secretValueSchema, metadata: secretMetadataSchema.optional() });
const createSchema = updateSchema.extend({ name: secretNameSchema, randomizedPlaceholder: z.boolean().default(false) });
const showingSchema = z.object({ includePlaceholder: z.stringbool().default(true) });

const secretView = (
  { id, name, version, metadata, createdAt, updatedAt, randomId }: Secret,
  hasPlaceholder: boolean,
) => ({
  secretID: secretIdPrefix + id,
  name,
  currentVersion: version,
  metadata,
  createdAt,
  updatedAt,
  randomizedPlaceholder: randomId !== undefined,
  placeholder: hasPlaceholder ? placeholderOf(randomId === undefined ? name : randomPrefix + randomId) : undefined,
});

export function secretRoutes(app: Api, { catalog: { secrets }, keys }: Services): void {
  app.post('/secrets', {
    schema: { summary: 'Store a secret', body: createSchema, querystring: showingSchema, response: { 201: asInE2b } },
    async handler({ body: { name, value, metadata = {}, randomizedPlaceholder }, query, team }, reply) {
      const secret = await secrets.add(team, { name, metadata, content: keys.seal({ value }) }, randomizedPlaceholder);
      return reply.code(201).send(secretView(secret, query.includePlaceholder));
    },
  });

  app.get('/secrets', {
    schema: {
      summary: 'The secrets, in pages',
      querystring: pagingSchema.extend(showingSchema.shape),
      response: { 200: asInE2b },
    },
    async handler({ query, team }, reply) {
      const page = pageOf(reply, await secrets.list(team), ({ createdAt, id }) => [Date.parse(createdAt), id], query);
      return page.map((secret) => secretView(secret, query.includePlaceholder));
    },
  });

  app.get('/secrets/:id', {
    schema: {
      summary: 'A secret, by its id or its name',
      params: idParams,
      querystring: showingSchema,
      response: { 200: asInE2b },
    },
    handler: async ({ params, query, team }) =>
      secretView(await secrets.get(team, params.id), query.includePlaceholder),
  });

  app.post('/secrets/:id', {
    schema: { summary: 'Give a secret a new value', params: idParams, body: updateSchema, response: { 200: asInE2b } },
    handler: async ({ params, body: { value, metadata }, team }) =>
      secretView(await secrets.update(team, params.id, keys.seal({ value }), metadata), false),
  });

  app.delete('/secrets/:id', {
    schema: { summary: 'Delete a secret', params: idParams, response: { 204: noContent } },
    async handler({ params, team }, reply) {
      await secrets.delete(team, params.id);
      return reply.code(204).send();
    },
  });
}
