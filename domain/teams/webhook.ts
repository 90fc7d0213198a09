import { z } from 'zod';
import { eventKinds, eventTypeOf } from '../sandbox/events.js';
import { sealedSchema } from '../templates/template.js';

export const maxWebhooksPerTeam = 16;

export const webhookRequestSchema = z.object({
  name: z.string().min(1).max(200),
  url: z
    .url({ protocol: /^https?$/, error: 'must be an http or https URL' })
    .max(2000)
    .regex(/^\w+:\/\/[^/@]+(\/|$)/, 'may hold no password'),
  enabled: z.boolean(),
  events: z
    .array(z.enum(eventKinds.map(eventTypeOf)))
    .min(1)
    .max(eventKinds.length),
  signatureSecret: z.string().min(1).max(1024),
});

export const webhookSchema = webhookRequestSchema.pick({ name: true, enabled: true, events: true }).extend({
  id: z.uuid(),
  createdAt: z.iso.datetime(),
  /** Holds `signatureSecret` and `url`, whose path is often a secret too. */
  destination: sealedSchema,
});
export type Webhook = z.infer<typeof webhookSchema>;
