/** Teams, their keys, and the cluster's own secret. */
import { z } from 'zod';
import { CoppiceError } from '../../domain/errors.js';
import { jobViewSchema } from '../../domain/http/views.js';
import { defaultTeamName, type Team, teamOfName } from '../../domain/teams/names.js';
import {
  keyViewSchema,
  newTeam,
  teamChangeSchema,
  teamNameSchema,
  teamViewSchema,
  usageSchema,
} from '../../domain/teams/team.js';
import { type Api, idParams, noContent } from '../declarations.js';
import { changeTeam } from '../enrolment.js';
import type { Services } from '../services.js';
import { keepingNulls } from '../validation.js';

const withUsageSchema = teamViewSchema.extend({ usage: usageSchema });
const keyRequestSchema = z.strictObject({
  team: teamNameSchema.default(defaultTeamName),
  name: z.string().max(200).default('').describe('A note of what it is for'),
  isAdmin: z.boolean().default(false),
});

export function teamRoutes(app: Api, services: Services): void {
  const { catalog, workflows, jobs, keys } = services;
  const { teams, apiKeys, volumes } = catalog;
  const resealId = `reseal-${keys.fingerprint}`;

  async function viewWithUsage(team: Team): Promise<z.infer<typeof withUsageSchema>> {
    const view = teamViewSchema.parse(await teams.getFresh(team));
    const [awake, paused, ofVolumes] = await Promise.all([
      workflows.sandboxesOf(team, 'awake'),
      workflows.countPaused(team),
      volumes.usageOf(team),
    ]);
    const cpus = awake.reduce((sum, { spec }) => sum + spec.machine.cpuCount, 0);
    const memoryMb = awake.reduce((sum, { spec }) => sum + spec.machine.memoryMb, 0);
    return { ...view, usage: { running: awake.length, paused, cpus, memoryMb, ...ofVolumes } };
  }

  app.get('/coppice/v1/team', {
    schema: { summary: "The caller's team, with its limits and its usage", response: { 200: withUsageSchema } },
    handler: ({ team }) => viewWithUsage(team),
  });

  app.get('/coppice/v1/teams', {
    schema: { summary: 'The teams', response: { 200: z.array(teamViewSchema) } },
    handler: async () => (await teams.list()).map((record) => teamViewSchema.parse(record)),
  });

  app.post('/coppice/v1/teams', {
    schema: {
      summary: 'Make a team',
      body: teamChangeSchema.extend({ name: teamNameSchema }),
      response: { 201: teamViewSchema },
    },
    async handler({ body }, reply) {
      const record = { ...newTeam(body.name), ...body };
      await teams.add(record);
      return reply.code(201).send(teamViewSchema.parse(record));
    },
  });

  app.get('/coppice/v1/teams/:id', {
    schema: { summary: 'A team, with its usage', params: idParams, response: { 200: withUsageSchema } },
    handler: ({ params }) => viewWithUsage(teamOfName(params.id)),
  });

  app.patch('/coppice/v1/teams/:id', {
    schema: {
      summary: "Change a team's limits, or revoke it. Null lifts a limit",
      params: idParams,
      body: teamChangeSchema.default({}),
      response: { 200: teamViewSchema },
    },
    validatorCompiler: keepingNulls,
    async handler({ params, body }) {
      if (body.revoked && params.id === defaultTeamName) {
        throw new CoppiceError('BadRequest', 'The default team cannot be revoked');
      }
      return teamViewSchema.parse(
        await changeTeam(services, teamOfName(params.id), (current) => ({ ...current, ...body })),
      );
    },
  });

  app.get('/coppice/v1/keys', {
    schema: { summary: 'The keys that administrators have made', response: { 200: z.array(keyViewSchema) } },
    handler: () => apiKeys.list(),
  });

  app.post('/coppice/v1/keys', {
    schema: {
      summary: 'Make a key, which only this answer shows',
      body: keyRequestSchema,
      response: { 201: keyViewSchema.extend({ key: z.string() }) },
    },
    async handler({ body }, reply) {
      await teams.get(teamOfName(body.team));
      return reply.code(201).send(await apiKeys.add(body));
    },
  });

  app.delete('/coppice/v1/keys/:id', {
    schema: { summary: 'Revoke a key', params: idParams, response: { 204: noContent } },
    async handler({ params }, reply) {
      await apiKeys.revoke(params.id);
      return reply.code(204).send();
    },
  });

  app.post('/coppice/v1/reseal', {
    schema: {
      summary: 'Start to seal what is stored with the present COPPICE_SECRET',
      response: { 202: jobViewSchema },
    },
    handler: async (_request, reply) =>
      reply.code(202).send(await jobs.startOrJoin('resealStore', resealId, keys.fingerprint)),
  });

  app.get('/coppice/v1/reseal', {
    schema: { summary: 'How the last resealing with that secret stands', response: { 200: jobViewSchema } },
    handler: () => jobs.view(resealId),
  });
}
