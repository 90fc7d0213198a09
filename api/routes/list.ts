import { z } from 'zod';
import { CoppiceError } from '../../domain/errors.js';
import { defaultTeamName, type Team, teamOfName } from '../../domain/teams/names.js';
import { splitReference, templateIdOfName } from '../../storage/catalog/templates.js';
import { type Api, asInE2b } from '../declarations.js';
import type { SandboxFilter, SandboxPageRequest } from '../lists/sandbox-lists.js';
import { commaList, pagingSchema, sendAllPages, sendPage } from '../paging.js';
import type { Services } from '../services.js';
import { listedView } from '../views.js';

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

function filterOf({ metadata, state, template, startedAfter }: z.infer<typeof listSchema>, team: Team): SandboxFilter {
  const { name, owner = defaultTeamName } = splitReference(template?.toLowerCase() ?? '');
  const owners = [...new Set([team, undefined, teamOfName(owner)])];
  return {
    team,
    states: state,
    templateIds: template === undefined ? undefined : [name, ...owners.map((each) => templateIdOfName(name, each))],
    pairs: pairsOf(metadata),
    startedAfter: startedAfter?.getTime(),
  };
}

export function listRoutes(app: Api, { sandboxLists }: Services): void {
  async function readPage(filter: SandboxFilter, request: Omit<SandboxPageRequest, 'by'>) {
    const { items, next } = await sandboxLists.page(filter, { ...request, by: 'start' });
    return { items: items.map(listedView), next };
  }

  app.get('/sandboxes', {
    schema: {
      summary: 'The running sandboxes',
      description: 'All of them at once: `limit`, `nextToken`, `state` and `order` are checked, and have no effect.',
      querystring: listSchema,
      response: { 200: asInE2b },
    },
    handler: ({ query, team }, reply) =>
      sendAllPages(reply, (request) => readPage(filterOf({ ...query, state: ['running'] }, team), request)),
  });

  app.get('/v2/sandboxes', {
    schema: { summary: 'The sandboxes, in pages', querystring: listSchema, response: { 200: asInE2b } },
    handler: ({ query, team }, reply) =>
      sendPage(reply, query, (request) => readPage(filterOf(query, team), { ...request, order: query.order })),
  });
}
