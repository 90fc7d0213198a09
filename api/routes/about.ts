/** What the server says about itself. */
import { z } from 'zod';
import { infoViewSchema } from '../../domain/http/views.js';
import { type Api, noContent } from '../declarations.js';
import type { Services } from '../services.js';

export function aboutRoutes(app: Api, { config }: Services): void {
  app.get('/health', {
    config: { isPublic: true },
    schema: { summary: 'Whether the API serves', response: { 204: noContent } },
    handler: (_request, reply) => reply.code(204).send(),
  });

  app.get('/coppice/v1/info', {
    schema: { summary: "Where Temporal's UI is", response: { 200: infoViewSchema } },
    handler: () => ({ temporalUiUrl: config.temporalUiUrl ?? null, temporalNamespace: config.temporalNamespace }),
  });

  app.get('/coppice/v1/openapi.json', {
    schema: { summary: 'This document', response: { 200: z.looseObject({}) } },
    handler: () => ({ ...app.swagger() }),
  });
}
