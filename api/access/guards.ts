/** Who may call each route, by its path. A route that no line here covers stops the API from starting. */
import type { FastifyInstance, FastifyRequest } from 'fastify';
import { CoppiceError } from '../../domain/errors.js';
import type { Owners } from './owners.js';

type Guard = (owners: Owners, request: FastifyRequest, params: { id: string; other?: string }) => Promise<void>;

const forAdmins: Guard = (_owners, { isAdmin }) =>
  isAdmin ? Promise.resolve() : Promise.reject(new CoppiceError('Forbidden', "This needs an administrator's key"));

/** The handler looks only among what is `request.team`'s. */
const byHandler = undefined;

/** The first that matches holds. */
const guards: readonly (readonly [RegExp, Guard | undefined])[] = [
  [/^\/coppice\/v1\/(hosts|check|gc|teams|keys|reseal)(\/|$)/, forAdmins],
  [/^(\/v2)?\/sandboxes\/:id/, (owners, { team }, { id }) => owners.requireSandbox(id, team)],
  [/^\/(coppice\/v1|events)\/sandboxes\/:id/, (owners, { team }, { id }) => owners.requireSandbox(id, team, true)],
  [/^\/coppice\/v1\/episodes\/:id/, (owners, { team }, { id }) => owners.requireEpisode(id, team)],
  // A removal outlives its rollout.
  [/^\/coppice\/v1\/rollouts\/:id\/removal$/, byHandler],
  [
    /^\/coppice\/v1\/rollouts\/:id/,
    async (owners, { team }, { id, other }) => {
      await owners.requireRollout(id, team);
      if (other !== undefined) await owners.requireRollout(other, team);
    },
  ],
  [/^(\/v[23]|\/coppice\/v1)?\/templates(\/|$)/, byHandler],
  [/^\/(volumes|secrets|events\/webhooks)(\/:id)?$/, byHandler],
  [/^(\/v2|\/events)?\/(sandboxes|sandboxes\/metrics|snapshots)$/, byHandler],
  [/^\/coppice\/v1\/(sandboxes|episodes|rollouts|tasks|task-files|task-sets|team|info|openapi\.json)$/, byHandler],
];

export function guardRoutes(app: FastifyInstance, owners: Owners): void {
  app.addHook('onRoute', (route) => {
    if (route.config?.isPublic) return;
    const line = guards.find(([pattern]) => pattern.test(route.url));
    if (!line) throw new Error(`api/access/guards.ts does not say who may call ${route.url}`);
    const [, guard] = line;
    if (!guard) return;
    const hook = (request: FastifyRequest) => guard(owners, request, request.params as Parameters<Guard>[2]);
    route.onRequest = [hook, route.onRequest ?? []].flat();
  });
}
