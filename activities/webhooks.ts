import { createHash, randomUUID } from 'node:crypto';
import { lookup } from 'node:dns/promises';
import { once } from 'node:events';
import * as http from 'node:http';
import * as https from 'node:https';
import { ignore } from '../domain/async.js';
import { CoppiceError, messageOf } from '../domain/errors.js';
import type { Keys } from '../domain/keys.js';
import type { Config } from '../domain/process/config.js';
import { type ReportedEvent, webhookBodyOf } from '../domain/sandbox/event-views.js';
import { eventTypeOf } from '../domain/sandbox/events.js';
import { allowancesOf } from '../domain/sandbox/network.js';
import { forbiddenRanges, isInRanges } from '../host/network/addresses.js';
import type { Teams } from '../storage/teams/teams.js';
import { asActivities } from './failures.js';

const answerWaitMs = 10_000;

/** As E2B signs, which is not with an HMAC. */
const signatureOf = (secret: string, body: string): string =>
  createHash('sha256').update(secret).update(body).digest('base64').replace(/=+$/, '');

export function createWebhookActivities(teams: Teams, keys: Keys, { webhookAllow }: Pick<Config, 'webhookAllow'>) {
  const allowances = allowancesOf(webhookAllow);

  /** Any team can name a URL, and a control worker sits among the cluster's own services. */
  async function addressOf(url: URL): Promise<string> {
    const { address } = await lookup(url.hostname, { family: 4 });
    const port = Number(url.port || (url.protocol === 'https:' ? 443 : 80));
    const allowed = allowances.filter((allowance) => (allowance.port ?? port) === port).map(({ range }) => range);
    if (!address.includes(':') && (!isInRanges(address, forbiddenRanges) || isInRanges(address, allowed))) {
      return address;
    }
    throw new CoppiceError('Forbidden', `${url.host} is not a public IPv4 address, nor in COPPICE_WEBHOOK_ALLOW`);
  }

  async function post(url: URL, headers: Record<string, string>, body: string): Promise<void> {
    const request = (url.protocol === 'https:' ? https : http).request(url, {
      method: 'POST',
      // The address that was judged, whatever the name resolves to by now.
      hostname: await addressOf(url),
      headers: { host: url.host, 'content-type': 'application/json', ...headers },
      signal: AbortSignal.timeout(answerWaitMs),
    });
    const [response] = (await once(request.on('error', ignore).end(body), 'response')) as [http.IncomingMessage];
    const { statusCode = 0 } = response;
    response.destroy();
    if (statusCode < 200 || statusCode > 299) throw new Error(`it answered ${statusCode}`);
  }

  async function wanting({ spec, event }: ReportedEvent) {
    const { webhooks, revoked } = await teams.getFresh(spec.team);
    return webhooks.filter(({ enabled, events }) => !revoked && enabled && events.includes(eventTypeOf(event.kind)));
  }

  return asActivities(
    {
      /** Changes nothing. */
      findWebhooks: async (reported: ReportedEvent) => (await wanting(reported)).map(({ id }) => id),

      /** Effect: the webhook has taken the event, or no longer wants it. */
      async postEvent(webhookId: string, reported: ReportedEvent): Promise<void> {
        const webhook = (await wanting(reported)).find(({ id }) => id === webhookId);
        if (!webhook) return;
        const { url = '', signatureSecret = '' } = keys.unseal(webhook.destination);
        const body = webhookBodyOf(reported);
        const headers = {
          'e2b-webhook-id': webhookId,
          'e2b-delivery-id': randomUUID(),
          'e2b-signature-version': 'v1',
          'e2b-signature': signatureOf(signatureSecret, body),
        };
        await post(new URL(url), headers, body).catch((error: unknown) => {
          const type = error instanceof CoppiceError ? error.type : 'Unavailable';
          throw new CoppiceError(type, `Webhook ${webhookId} did not take the event: ${messageOf(error)}`);
        });
      },
    },
    'by table',
  );
}

export type WebhookActivities = ReturnType<typeof createWebhookActivities>;
