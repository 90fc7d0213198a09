import type { FastifyRequest } from 'fastify';
import { z } from 'zod';
import { checked } from '../../domain/checked.js';
import { CoppiceError, hasType, keyWasUsedOtherwise, messageOf, unsupported } from '../../domain/errors.js';
import type { Host } from '../../domain/fleet/fleet.js';
import { jsonBytes } from '../../domain/json.js';
import { randomId } from '../../domain/keys.js';
import { limits } from '../../domain/limits.js';
import type { SandboxInput } from '../../domain/sandbox/sandbox.js';
import { selfTestKey } from '../../domain/sandbox/self-test.js';
import { originOfBuild, sandboxInputOf } from '../../domain/sandbox/start.js';
import type { Team } from '../../domain/teams/names.js';
import { enrolmentOf } from '../../domain/teams/team.js';
import { mountsSchema } from '../../domain/volumes/volume.js';
import { type Api, asInE2b } from '../declarations.js';
import { idempotencyOf } from '../idempotency.js';
import { requireWilling } from '../named-host.js';
import { requireOwnSize, retentionSchema, timeoutSchema } from '../sandbox-requests.js';
import type { Services } from '../services.js';
import { startSandbox } from '../start-sandbox.js';
import { connectionView } from '../views.js';
import { networkSchema, readNetwork } from './network.js';

const checkpointKey = 'coppice.checkpointSeconds';

const variableName = z.string().regex(/^[^=\0]+$/, 'a name may not be empty, or hold = or NUL');
const variableValue = z.string().regex(/^[^\0]*$/, 'a value may not hold NUL');

function stringMap(maxBytes: number, keySchema = z.string(), valueSchema = z.string()) {
  return z
    .record(keySchema, valueSchema)
    .refine((map) => jsonBytes(map) <= maxBytes, `may have at most ${maxBytes} bytes`);
}

/** The limit holds for the template's variables and the caller's together. */
const environmentSchema = z.object({ envVars: stringMap(limits.environmentBytes) });

const createSchema = z.object({
  templateID: z.string().min(1).max(400),
  timeout: timeoutSchema.optional(),
  metadata: stringMap(limits.metadataBytes).default({}),
  envVars: stringMap(limits.environmentBytes, variableName, variableValue).default({}),
  autoPause: z.boolean().default(false),
  autoPauseMemory: z.boolean().default(true),
  autoResume: z.object({ enabled: z.boolean() }).optional(),
  allow_internet_access: z.boolean().optional(),
  cpuCount: z.int().optional(),
  memoryMB: z.int().optional(),
  pausedRetentionSeconds: retentionSchema.optional(),
  network: z.record(z.string(), z.unknown()).optional(),
  volumeMounts: mountsSchema.optional(),
  mcp: z.unknown().optional(),
  iam: z.unknown().optional(),
});
type CreateBody = z.infer<typeof createSchema>;

function requireSupported(body: CreateBody): void {
  if (body.mcp) throw unsupported('the MCP gateway');
  if (body.iam) throw unsupported('workload identity (iam)');
  if (!body.autoPauseMemory && (!body.autoPause || body.autoResume?.enabled)) {
    throw new CoppiceError(
      'BadRequest',
      'autoPauseMemory: false needs autoPause, and cannot be combined with autoResume',
    );
  }
}

function checkpointSecondsOf(metadata: Readonly<Record<string, string>>, fallback: number): number {
  const given = metadata[checkpointKey];
  if (given === undefined) return fallback;
  if (/^\d{1,6}$/.test(given)) return Number(given);
  throw new CoppiceError('BadRequest', `metadata.${checkpointKey} must be a whole number of seconds; 0 means never`);
}

async function resolveTemplate({ boots }: Services, reference: string, team: Team, host?: Host) {
  try {
    return await boots.resolve(reference, team, host);
  } catch (error) {
    const isInterpreter = hasType(error, 'TemplateNotFound') && reference.startsWith('code-interpreter');
    if (!isInterpreter) throw error;
    throw new CoppiceError(
      'TemplateNotFound',
      `${messageOf(error)}; \`coppice template add code-interpreter\` builds it`,
    );
  }
}

async function namedHostOf({ catalog }: Services, request: FastifyRequest<{ Body: CreateBody }>) {
  const hostId = request.body.metadata[selfTestKey];
  if (hostId === undefined) return undefined;
  if (!request.isAdmin) throw new CoppiceError('Forbidden', `metadata.${selfTestKey} needs an administrator's key`);
  return requireWilling(catalog.fleet, hostId);
}

async function inputOf(
  services: Services,
  request: FastifyRequest<{ Body: CreateBody }>,
  defaultTimeout: number,
): Promise<SandboxInput> {
  const { config, keys, catalog } = services;
  const { body, team } = request;
  requireSupported(body);
  const { ingress, egress } = readNetwork(keys, team, checked(networkSchema, body.network), body.allow_internet_access);
  const timeoutMs = 1000 * (body.timeout ?? defaultTimeout);
  const idempotency = idempotencyOf(keys, request, body);
  const checkpointSeconds = checkpointSecondsOf(body.metadata, config.checkpointSeconds);
  const host = await namedHostOf(services, request);
  const [{ template, build }, teamRecord] = await Promise.all([
    resolveTemplate(services, body.templateID, team, host),
    catalog.teams.get(team),
  ]);
  requireOwnSize(build.machine, body);
  const ofTemplate = keys.unseal(build.defaults.environment);
  const environment = { ...ofTemplate, ...body.envVars };
  checked(environmentSchema, { envVars: environment });
  const mounts = await catalog.volumes.mountsFor(team, body.volumeMounts, build);

  return sandboxInputOf(originOfBuild(template, build, ofTemplate, mounts), {
    spec: {
      sandboxId: idempotency?.key ?? randomId(),
      team,
      metadata: body.metadata,
      onTimeout: body.autoPause ? 'pause' : 'kill',
      pausesDiskOnly: !body.autoPauseMemory,
      autoResume: body.autoResume?.enabled,
      ingress: teamRecord.privatePorts ? { ...ingress, allowPublicTraffic: false } : ingress,
      timeoutMs,
      allowInternetAccess: body.allow_internet_access,
      checkpointSeconds,
      fingerprint: idempotency?.fingerprint,
    },
    environment: keys.seal(environment),
    pacing: { timeScale: config.timeScale, queueMs: config.queueSeconds * 1000 },
    timeoutMs,
    retentionSeconds: body.pausedRetentionSeconds,
    egress,
    enrolment: enrolmentOf(teamRecord),
    onlyOn: host && { hostId: host.hostId, generation: host.generation },
  });
}

export function createRoutes(app: Api, services: Services): void {
  for (const { path, defaultTimeout } of [
    { path: '/sandboxes', defaultTimeout: 15 },
    { path: '/v2/sandboxes', defaultTimeout: 300 },
  ]) {
    app.post(path, {
      schema: { summary: 'Create a sandbox', body: createSchema, takesKey: true, response: { 201: asInE2b } },
      preValidation: () => services.creates.giveWay(),
      async handler(request, reply) {
        const input = await inputOf(services, request, defaultTimeout);
        const record = await startSandbox(services, reply, input);
        if (record.spec.fingerprint !== input.spec.fingerprint) throw keyWasUsedOtherwise();
        return reply.code(201).send(connectionView(services, record));
      },
    });
  }
}
