import { z } from 'zod';
import { limits } from '../../domain/limits.js';
import { eventView } from '../../domain/sandbox/event-views.js';
import { type Api, asInE2b } from '../declarations.js';
import { eventsOf, inOrder } from '../lists/event-lists.js';
import { anyRecord, sandboxParams } from '../sandbox-requests.js';
import type { Services } from '../services.js';

const maxOffset = 1000;

const querySchema = z.object({
  offset: z.coerce.number().int().min(0).max(maxOffset).default(0),
  limit: z.coerce.number().int().min(1).max(limits.pageSize).default(10),
  orderAsc: z.stringbool().default(false),
});

export function eventRoutes(app: Api, services: Services): void {
  app.get('/events/sandboxes', {
    schema: {
      summary: "The lifecycle events of the team's sandboxes",
      querystring: querySchema,
      response: { 200: asInE2b },
    },
    async handler({ query: { offset, limit, orderAsc }, team }) {
      const events = await services.eventLists.first(team, orderAsc ? 'asc' : 'desc', offset + limit);
      return events.slice(offset).map(eventView);
    },
  });

  app.get('/events/sandboxes/:id', {
    schema: {
      summary: "A sandbox's latest lifecycle events",
      params: sandboxParams,
      querystring: querySchema,
      response: { 200: asInE2b },
    },
    async handler({ params, query: { offset, limit, orderAsc } }) {
      const events = inOrder(eventsOf(await anyRecord(services, params.id)), orderAsc ? 'asc' : 'desc');
      return events.slice(offset, offset + limit).map(eventView);
    },
  });
}
