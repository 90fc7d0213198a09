import { z } from 'zod';
import { checked } from '../../domain/checked.js';
import { CoppiceError, unsupported } from '../../domain/errors.js';
import type { Keys } from '../../domain/keys.js';
import { type Egress, egressSchema, everywhere } from '../../domain/sandbox/network.js';
import type { Ingress } from '../../domain/sandbox/sandbox.js';
import { headerRulesSchema, sealRules } from '../../domain/secrets/header-rules.js';
import type { Team } from '../../domain/teams/names.js';
import { type Api, noContent } from '../declarations.js';
import { liveRecord, sandboxParams } from '../sandbox-requests.js';
import type { Services } from '../services.js';

export const networkSchema = z.object({
  allowPublicTraffic: z.boolean().optional(),
  maskRequestHost: z
    .string()
    .regex(/^([\w.:[\]-]|\$\{PORT\}){0,255}$/, 'must be a host, with a port or ${PORT}')
    .optional(),
  httpsPorts: z.array(z.int().min(1).max(65535)).max(128).optional(),
  exposeLocalhostPorts: z.boolean().default(true),
  allow_internet_access: z.boolean().optional(),
  denyOut: z.array(z.unknown()).default([]),
  allowOut: z.array(z.unknown()).default([]),
  dnsServers: z.array(z.unknown()).optional(),
  rules: headerRulesSchema.optional(),
  egressProxy: z.unknown().optional(),
});

export function readNetwork(
  keys: Keys,
  team: Team,
  network: z.output<typeof networkSchema>,
  hasInternet = true,
): { ingress?: Ingress; egress?: Egress } {
  if (network.egressProxy) throw unsupported('egressProxy');
  if (!network.exposeLocalhostPorts) {
    throw unsupported("exposeLocalhostPorts: false; ports are reached on the guest's loopback");
  }
  const { allowPublicTraffic, maskRequestHost, httpsPorts, allowOut, dnsServers } = network;
  const isCutOff = !hasInternet || network.allow_internet_access === false;
  const denyOut = [...new Set([...network.denyOut, ...(isCutOff ? [everywhere] : [])])];
  const hasIngress = (allowPublicTraffic ?? maskRequestHost ?? httpsPorts) !== undefined;
  const headerRules = sealRules(keys, team, network.rules);
  const hasEgress = allowOut.length + denyOut.length > 0 || headerRules !== undefined;
  return {
    ingress: hasIngress ? { allowPublicTraffic, maskRequestHost, httpsPorts } : undefined,
    egress: hasEgress ? { ...checked(egressSchema, { allowOut, denyOut, dnsServers }), headerRules } : undefined,
  };
}

export function networkRoutes(app: Api, services: Services): void {
  app.put('/sandboxes/:id/network', {
    schema: {
      summary: "Replace a sandbox's outbound rules",
      params: sandboxParams,
      body: networkSchema,
      response: { 204: noContent },
    },
    async handler({ params: { id: sandboxId }, body, team }, reply) {
      const { ingress, egress } = readNetwork(services.keys, team, body);
      if (ingress) throw unsupported('changing how ports are reached once a sandbox exists');
      const { status } = await liveRecord(services, sandboxId);
      if (status.state === 'paused') throw new CoppiceError('WrongState', `Sandbox ${sandboxId} is paused`);
      await services.workflows.update(sandboxId, 'setNetwork', { egress });
      return reply.code(204).send();
    },
  });
}
