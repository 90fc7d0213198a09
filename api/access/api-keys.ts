/** Finds out whose call it is. */
import type { FastifyInstance } from 'fastify';
import { CoppiceError } from '../../domain/errors.js';
import { sameSecret } from '../../domain/keys.js';
import { required } from '../../domain/process/config.js';
import { type Team, teamOfName } from '../../domain/teams/names.js';
import type { Services } from '../services.js';

declare module 'fastify' {
  interface FastifyContextConfig {
    /** The route needs no API key. */
    isPublic?: boolean;
    /** It checks that instead. */
    takesVolumeToken?: boolean;
  }
  interface FastifyRequest {
    team: Team;
    isAdmin: boolean;
  }
}

export function requireApiKey(app: FastifyInstance, { config, catalog }: Services): void {
  const configuredKeys = required(config, 'apiKey').split(',');

  async function callerOf(key: string): Promise<{ team: Team; isAdmin: boolean } | undefined> {
    // Every key is compared, so that the time taken does not tell which one matched.
    if (configuredKeys.filter((each) => sameSecret(each, key)).length > 0) return { team: undefined, isAdmin: true };
    const made = await catalog.apiKeys.find(key);
    if (!made) return undefined;
    const team = teamOfName(made.team);
    await catalog.teams.requireUnrevoked(team);
    return { team, isAdmin: made.isAdmin };
  }

  app.decorateRequest('team');
  app.decorateRequest('isAdmin', false);
  app.addHook('onRequest', async (request) => {
    if (request.routeOptions.config.isPublic) return;
    const given = request.headers['x-api-key'];
    const caller = typeof given === 'string' ? await callerOf(given) : undefined;
    const fault = given === undefined ? 'The X-API-Key header is missing' : 'Invalid API key';
    if (!caller) throw new CoppiceError('Unauthorized', `${fault}; \`coppice env\` prints the key`);
    Object.assign(request, caller);
  });
}
