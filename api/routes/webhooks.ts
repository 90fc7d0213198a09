import { randomUUID } from 'node:crypto';
import { z } from 'zod';
import { CoppiceError } from '../../domain/errors.js';
import { type Team, teamName } from '../../domain/teams/names.js';
import { maxWebhooksPerTeam, type Webhook, webhookRequestSchema } from '../../domain/teams/webhook.js';
import { type Api, asInE2b, idParams } from '../declarations.js';
import { changeTeam } from '../enrolment.js';
import type { Services } from '../services.js';

function requireAmong(webhooks: readonly Webhook[], id: string): Webhook {
  const webhook = webhooks.find((each) => each.id === id);
  if (!webhook) throw new CoppiceError('NotFound', `Webhook ${id} was not found`);
  return webhook;
}

export function webhookRoutes(app: Api, services: Services): void {
  const { catalog, keys } = services;

  const viewOf = ({ destination, ...rest }: Webhook, team: Team) => ({
    ...rest,
    url: keys.unseal(destination).url,
    teamId: teamName(team),
  });
  const webhooksOf = async (team: Team): Promise<Webhook[]> => (await catalog.teams.getFresh(team)).webhooks;
  const change = async (team: Team, next: (webhooks: Webhook[]) => Webhook[]): Promise<Webhook[]> =>
    (await changeTeam(services, team, (current) => ({ ...current, webhooks: next(current.webhooks) }))).webhooks;

  app.post('/events/webhooks', {
    schema: {
      summary: 'Have lifecycle events posted to a URL',
      body: webhookRequestSchema.extend({ enabled: z.boolean().default(true) }),
      response: { 201: asInE2b },
    },
    async handler({ body: { url, signatureSecret, ...rest }, team }, reply) {
      const destination = keys.seal({ url, signatureSecret });
      const webhook = { id: randomUUID(), ...rest, createdAt: new Date().toISOString(), destination };
      await change(team, (webhooks) => {
        if (webhooks.length < maxWebhooksPerTeam) return [...webhooks, webhook];
        throw new CoppiceError('WrongState', `A team may have at most ${maxWebhooksPerTeam} webhooks`);
      });
      return reply.code(201).send(viewOf(webhook, team));
    },
  });

  app.get('/events/webhooks', {
    schema: { summary: 'The webhooks', response: { 200: asInE2b } },
    handler: async ({ team }) => (await webhooksOf(team)).map((webhook) => viewOf(webhook, team)),
  });

  app.get('/events/webhooks/:id', {
    schema: { summary: 'A webhook', params: idParams, response: { 200: asInE2b } },
    handler: async ({ params, team }) => viewOf(requireAmong(await webhooksOf(team), params.id), team),
  });

  app.patch('/events/webhooks/:id', {
    schema: {
      summary: 'Change a webhook',
      params: idParams,
      body: webhookRequestSchema.partial(),
      response: { 200: asInE2b },
    },
    async handler({ params: { id }, body: { url, signatureSecret, ...rest }, team }) {
      const changed = await change(team, (webhooks) => {
        const earlier = requireAmong(webhooks, id);
        const destination = keys.seal({
          ...keys.unseal(earlier.destination),
          ...(url && { url }),
          ...(signatureSecret && { signatureSecret }),
        });
        return webhooks.map((webhook) => (webhook === earlier ? { ...earlier, ...rest, destination } : webhook));
      });
      return viewOf(requireAmong(changed, id), team);
    },
  });

  app.delete('/events/webhooks/:id', {
    schema: { summary: 'Delete a webhook', params: idParams, response: { 200: asInE2b } },
    async handler({ params, team }, reply) {
      await catalog.teams.change(team, (current) => {
        const deleted = requireAmong(current.webhooks, params.id);
        return { ...current, webhooks: current.webhooks.filter((webhook) => webhook !== deleted) };
      });
      return reply.code(200).send();
    },
  });
}
