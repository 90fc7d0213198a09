import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { ignore, mapLimited } from '../../domain/async.js';
import type { LogEntry, Metric } from '../../domain/http/envd.js';
import { limits } from '../../domain/limits.js';
import { idSchema } from '../../domain/fleet/machine.js';
import type { SandboxRecord } from '../../domain/sandbox/sandbox.js';
import { liveRecord, parse, sandboxIdOf } from '../requests.js';
import type { Services } from '../services.js';
import { isoTime } from '../views.js';

const whole = z.coerce.number().int().min(0);
export const logsSchema = z.object({
  start: whole.optional(),
  cursor: whole.optional(),
  limit: whole.max(10_000).default(1000),
  direction: z.enum(['forward', 'backward']).default('forward'),
  search: z.string().default(''),
  level: z.enum(['debug', 'info', 'warn', 'error']).default('debug'),
});

export const metricsSchema = z.object({ start: whole.optional(), end: whole.optional() });
export const latestMetricsSchema = z.object({
  sandbox_ids: z
    .string()
    .transform((list) => list.split(','))
    .pipe(z.array(idSchema).max(limits.pageSize)),
});

const metricView = (metric: Metric) => ({ ...metric, timestamp: isoTime(1000 * metric.timestampUnix) });

function eventsOf({ spec, status }: SandboxRecord): LogEntry[] {
  const birth =
    spec.parentId === undefined ? `template ${spec.templateName ?? spec.templateId}` : `sandbox ${spec.parentId}`;
  return [
    { at: spec.createdAt, message: `Sandbox created from ${birth}` },
    ...(status.pause ? [{ at: status.pause.at, message: 'Sandbox paused' }] : []),
    ...status.recoveries.map(({ at, reason, rolledBackTo }) => ({
      at,
      message: `${reason}; rolled back to ${isoTime(rolledBackTo)}`,
    })),
  ];
}

/** Metrics and process logs live on the host, for as long as the sandbox runs there. */
export function observationRoutes(app: FastifyInstance, services: Services): void {
  async function ask<Item>({ spec, status }: SandboxRecord, what: 'metrics' | 'logs'): Promise<Item[]> {
    if (status.state !== 'running' || !status.placement) return [];
    return (await services.hosts.query<Item[]>(status.placement.hostId, `/${what}/${spec.sandboxId}`)) ?? [];
  }

  app.get('/sandboxes/:id/metrics', async (request) => {
    const { start = 0, end = Infinity } = parse(metricsSchema, request.query);
    const metrics = await ask<Metric>(await liveRecord(services, sandboxIdOf(request)), 'metrics');
    return metrics.filter(({ timestampUnix }) => timestampUnix >= start && timestampUnix <= end).map(metricView);
  });

  app.get('/sandboxes/metrics', async (request) => {
    const latest = await mapLimited(parse(latestMetricsSchema, request.query).sandbox_ids, 8, async (id) => {
      const record = await liveRecord(services, id).catch(ignore);
      const metric = record && (await ask<Metric>(record, 'metrics').catch(ignore))?.at(-1);
      return metric ? [[id, metricView(metric)] as const] : [];
    });
    return { sandboxes: Object.fromEntries(latest.flat()) };
  });

  async function readLogs(sandboxId: string, given: unknown) {
    const { start, cursor = start, limit, direction, search, level } = parse(logsSchema, given);
    const record = await liveRecord(services, sandboxId);
    const sign = direction === 'forward' ? 1 : -1;
    return [...eventsOf(record), ...(await ask<LogEntry>(record, 'logs'))]
      .filter(({ at, message }) => sign * (at - (cursor ?? at)) >= 0 && message.includes(search))
      .sort((a, b) => sign * (a.at - b.at))
      .slice(0, level === 'warn' || level === 'error' ? 0 : limit)
      .map(({ at, message }) => ({ timestamp: isoTime(at), level: 'info', message, fields: {} }));
  }

  app.get('/sandboxes/:id/logs', async (request) => {
    const logEntries = await readLogs(sandboxIdOf(request), request.query);
    const logs = logEntries.map(({ timestamp, level, message }) => ({
      timestamp,
      line: JSON.stringify({ level, message, logger: 'coppice' }),
    }));
    return { logs, logEntries };
  });
  app.get('/v2/sandboxes/:id/logs', async (request) => ({ logs: await readLogs(sandboxIdOf(request), request.query) }));
}
