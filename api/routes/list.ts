import { z } from 'zod';
import { CoppiceError } from '../../domain/errors.js';
import type { SandboxRecord } from '../../domain/sandbox/sandbox.js';
import { splitReference, templateIdOfName } from '../../storage/catalog/templates.js';
import { type Api, asInE2b } from '../declarations.js';
import { commaList, pageOf, pagingSchema } from '../paging.js';
import type { Services } from '../services.js';
import { e2bStateOf, listedView } from '../views.js';

const listSchema = pagingSchema.extend({
  metadata: z.string().default(''),
  state: commaList.pipe(z.array(z.enum(['running', 'paused']))).default(['running', 'paused']),
  template: z.string().optional(),
  startedAfter: z.coerce.date().optional(),
  order: z.enum(['asc', 'desc']).default('desc'),
});

/** Clients escape each key and value, then the pairs, then the parameter; the last is already undone. */
function pairsOf(filter: string): [string, string][] {
  try {
    return [...new URLSearchParams(filter)].map(([key, value]) => [decodeURIComponent(key), decodeURIComponent(value)]);
  } catch {
    throw new CoppiceError('BadRequest', 'metadata: must be URL-encoded pairs of key=value');
  }
}

function matcherOf(query: z.infer<typeof listSchema>): (record: SandboxRecord) => boolean {
  const pairs = pairsOf(query.metadata);
  const name = query.template === undefined ? undefined : splitReference(query.template.toLowerCase()).name;
  const templateIds = name === undefined ? undefined : [name, templateIdOfName(name)];
  return (record) =>
    query.state.includes(e2bStateOf(record)) &&
    record.status.startedAt >= (query.startedAfter?.getTime() ?? 0) &&
    (templateIds?.includes(record.spec.templateId) ?? true) &&
    pairs.every(([key, value]) => record.spec.metadata[key] === value);
}

export function listRoutes(app: Api, { index }: Services): void {
  app.get('/sandboxes', {
    schema: {
      summary: 'The running sandboxes',
      description: 'All of them at once: `limit`, `nextToken`, `state` and `order` are checked, and have no effect.',
      querystring: listSchema,
      response: { 200: asInE2b },
    },
    async handler({ query }) {
      const matches = matcherOf({ ...query, state: ['running'] });
      return (await index.live()).filter(matches).map(listedView);
    },
  });

  app.get('/v2/sandboxes', {
    schema: { summary: 'The sandboxes, in pages', querystring: listSchema, response: { 200: asInE2b } },
    async handler({ query }, reply) {
      const matching = (await index.live()).filter(matcherOf(query));
      return pageOf(reply, matching, ({ spec, status }) => [status.startedAt, spec.sandboxId], query).map(listedView);
    },
  });
}
