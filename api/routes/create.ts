import type { FastifyInstance, FastifyReply, FastifyRequest } from 'fastify';
import { z } from 'zod';
import { CoppiceError, hasType, unsupported } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import { limits } from '../../domain/limits.js';
import { originOfBuild, sandboxInputOf } from '../../domain/sandbox/start.js';
import type { Build } from '../../domain/templates/template.js';
import { idempotencyOf, parse, retentionSchema, stringMap, timeoutSchema } from '../requests.js';
import type { Services } from '../services.js';
import { startSandbox } from '../start-sandbox.js';
import { connectionView } from '../views.js';
import { readNetwork } from './network.js';

const checkpointKey = 'coppice.checkpointSeconds';

const variableName = z.string().regex(/^[^=\0]+$/, 'a name may not be empty, or hold = or NUL');
const variableValue = z.string().regex(/^[^\0]*$/, 'a value may not hold NUL');

export const createSchema = z.object({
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
  volumeMounts: z.array(z.unknown()).optional(),
  mcp: z.unknown().optional(),
  iam: z.unknown().optional(),
});
type CreateBody = z.infer<typeof createSchema>;

function check(body: CreateBody): void {
  if (body.volumeMounts?.length) throw unsupported('volumes');
  if (body.mcp) throw unsupported('the MCP gateway');
  if (body.iam) throw unsupported('workload identity (iam)');
  if (!body.autoPauseMemory && (!body.autoPause || body.autoResume?.enabled)) {
    throw new CoppiceError(
      'BadRequest',
      'autoPauseMemory: false needs autoPause, and cannot be combined with autoResume',
    );
  }
}

export function requireOwnSize(
  { machine }: Pick<Build, 'machine'>,
  asked: { cpuCount?: number; memoryMB?: number },
): void {
  if (
    (asked.cpuCount ?? machine.cpuCount) !== machine.cpuCount ||
    (asked.memoryMB ?? machine.memoryMb) !== machine.memoryMb
  ) {
    const size = `${machine.cpuCount} vCPU and ${machine.memoryMb} MiB`;
    throw new CoppiceError('BadRequest', `A sandbox has the size of its template, here ${size}`);
  }
}

function checkpointSecondsOf(metadata: Readonly<Record<string, string>>, fallback: number): number {
  const given = metadata[checkpointKey];
  if (given === undefined) return fallback;
  if (/^\d{1,6}$/.test(given)) return Number(given);
  throw new CoppiceError('BadRequest', `metadata.${checkpointKey} must be a whole number of seconds; 0 means never`);
}

export function createRoutes(app: FastifyInstance, services: Services): void {
  const { config, catalog, keys } = services;

  const create = (defaultTimeout: number) => async (request: FastifyRequest, reply: FastifyReply) => {
    await services.creates.giveWay();
    const body = parse(createSchema, request.body);
    check(body);
    const { ingress, egress } = readNetwork(body.network, body.allow_internet_access);
    const timeoutMs = 1000 * (body.timeout ?? defaultTimeout);
    const idempotency = idempotencyOf(services, request, body);
    const checkpointSeconds = checkpointSecondsOf(body.metadata, config.checkpointSeconds);
    const { template, build } = await catalog.templates.resolve(body.templateID).catch((error: unknown) => {
      throw hasType(error, 'TemplateNotFound') && body.templateID.startsWith('code-interpreter')
        ? unsupported('the code interpreter')
        : error;
    });
    requireOwnSize(build, body);
    const environment = { ...keys.unseal(build.defaults.environment), ...body.envVars };
    parse(z.object({ envVars: stringMap(limits.environmentBytes) }), { envVars: environment });

    const input = sandboxInputOf(originOfBuild(template, build), {
      spec: {
        sandboxId: idempotency?.key ?? randomId(),
        metadata: body.metadata,
        onTimeout: body.autoPause ? 'pause' : 'kill',
        pausesDiskOnly: !body.autoPauseMemory,
        autoResume: body.autoResume?.enabled,
        ingress,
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
    });
    const record = await startSandbox(services, reply, input);
    if (record.spec.fingerprint !== input.spec.fingerprint) {
      throw new CoppiceError('IdempotencyMismatch', 'This Idempotency-Key was used with a different request');
    }
    return reply.code(201).send(connectionView(services, record));
  };

  app.post('/sandboxes', create(15));
  app.post('/v2/sandboxes', create(300));
}
