import { z } from 'zod';
import { ignore, mapLimited } from '../../domain/async.js';
import type { LogEntry, Metric } from '../../domain/http/envd.js';
import { limits } from '../../domain/limits.js';
import { idSchema } from '../../domain/fleet/machine.js';
import type { SandboxRecord } from '../../domain/sandbox/sandbox.js';
import { type Api, asInE2b, idParams } from '../declarations.js';
import { checkedSandboxId, liveRecord, sandboxParams } from '../sandbox-requests.js';
import type { Services } from '../services.js';
import { isoTime } from '../views.js';

const whole = z.coerce.number().int().min(0);
const logsSchema = z.object({
  start: whole.optional(),
  cursor: whole.optional(),
  limit: whole.max(10_000).default(1000),
  direction: z.enum(['forward', 'backward']).default('forward'),
  search: z.string().default(''),
  level: z.enum(['debug', 'info', 'warn', 'error']).default('debug'),
});

const metricsSchema = z.object({ start: whole.optional(), end: whole.optional() });
const latestMetricsSchema = z.object({
  sandbox_ids: z
    .string()
    .transform((list) => list.split(','))
    .pipe(z.array(idSchema).max(limits.pageSize)),
});

const metricView = (metric: Metric) => ({ ...metric, timestamp: isoTime(1000 * metric.timestampUnix) });

function eventsOf({ spec, status }: SandboxRecord): LogEntry[] {
  const origin =
    spec.parentId === undefined ? `template ${spec.templateName ?? spec.templateId}` : `sandbox ${spec.parentId}`;
  return [
    { at: spec.createdAt, message: `Sandbox created from ${origin}` },
    ...(status.pause ? [{ at: status.pause.at, message: 'Sandbox paused' }] : []),
    ...status.recoveries.map(({ at, reason, rolledBackTo }) => ({
      at,
      message: `${reason}; rolled back to ${isoTime(rolledBackTo)}`,
    })),
  ];
}

/** Metrics and process logs live on the host, for as long as the sandbox runs there. */
export function observationRoutes(app: Api, services: Services): void {
  async function ask<Item>({ spec, status }: SandboxRecord, what: 'metrics' | 'logs'): Promise<Item[]> {
    if (status.state !== 'running' || !status.placement) return [];
    return (await services.hosts.query<Item[]>(status.placement.hostId, `/${what}/${spec.sandboxId}`)) ?? [];
  }

  async function readLogs(sandboxId: string, query: z.infer<typeof logsSchema>) {
    const { limit, direction, search, level } = query;
    const from = query.cursor ?? query.start;
    const record = await liveRecord(services, sandboxId);
    const sign = direction === 'forward' ? 1 : -1;
    const entries = [...eventsOf(record), ...(await ask<LogEntry>(record, 'logs'))];
    // Every entry has the level `info`.
    if (level === 'warn' || level === 'error') return [];
    return entries
      .filter(({ at, message }) => (from === undefined || sign * (at - from) >= 0) && message.includes(search))
      .sort((a, b) => sign * (a.at - b.at))
      .slice(0, limit)
      .map(({ at, message }) => ({ timestamp: isoTime(at), level: 'info', message, fields: {} }));
  }

  app.get('/sandboxes/metrics', {
    schema: {
      summary: 'The latest metrics of several sandboxes',
      querystring: latestMetricsSchema,
      response: { 200: asInE2b },
    },
    async handler({ query, team }) {
      const latest = await mapLimited(query.sandbox_ids, 8, async (id) => {
        const record = await liveRecord(services, id).catch(ignore);
        if (!record || record.spec.team !== team) return [];
        const metric = (await ask<Metric>(record, 'metrics').catch(ignore))?.at(-1);
        return metric ? [[id, metricView(metric)] as const] : [];
      });
      return { sandboxes: Object.fromEntries(latest.flat()) };
    },
  });

  app.get('/sandboxes/:id/metrics', {
    schema: {
      summary: "A sandbox's recent metrics",
      params: idParams,
      querystring: metricsSchema,
      response: { 200: asInE2b },
    },
    async handler({ params, query: { start = 0, end = Infinity } }) {
      const metrics = await ask<Metric>(await liveRecord(services, checkedSandboxId(params.id)), 'metrics');
      return metrics.filter(({ timestampUnix }) => timestampUnix >= start && timestampUnix <= end).map(metricView);
    },
  });

  const logsRoute = {
    summary: "A sandbox's events",
    params: sandboxParams,
    querystring: logsSchema,
    response: { 200: asInE2b },
  };

  app.get('/sandboxes/:id/logs', {
    schema: logsRoute,
    async handler({ params, query }) {
      const logEntries = await readLogs(params.id, query);
      const logs = logEntries.map(({ timestamp, level, message }) => ({
        timestamp,
        line: JSON.stringify({ level, message, logger: 'coppice' }),
      }));
      return { logs, logEntries };
    },
  });

  app.get('/v2/sandboxes/:id/logs', {
    schema: logsRoute,
    handler: async ({ params, query }) => ({ logs: await readLogs(params.id, query) }),
  });
}
