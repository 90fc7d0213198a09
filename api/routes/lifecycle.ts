import type { FastifyInstance, FastifyReply, FastifyRequest } from 'fastify';
import { z } from 'zod';
import { problemOf, sandboxNotFound } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import { limits } from '../../domain/limits.js';
import { alreadyRunning, recordOfChild } from '../../domain/sandbox/sandbox.js';
import { idempotencyOf, liveRecord, parse, retentionSchema, sandboxIdOf, timeoutSchema, waitOf } from '../requests.js';
import type { Services } from '../services.js';
import { connectionView, detailView, errorView } from '../views.js';
import { requireOwnSize } from './create.js';

/** E2B documents 15 s, which a fork of many could use up before its caller has them all. */
const defaultForkTimeout = 300;

export const withMemory = z
  .literal(true, 'Coppice does not support snapshots of the disk alone; a pause can be one')
  .optional();

export const connectSchema = (timeout: z.ZodType<number>) =>
  z.object({ timeout, memory: z.boolean().default(true), cpuCount: z.int().optional(), memoryMB: z.int().optional() });
export const setTimeoutSchema = z.object({ timeout: timeoutSchema });
export const pauseSchema = z.object({ memory: z.boolean().default(true), requireHealthyGuest: z.boolean().optional() });
export const refreshSchema = z.object({ duration: timeoutSchema.default(15) });
export const pausedRetentionSchema = z.object({ pausedRetentionSeconds: retentionSchema.nullable() });
export const forkSchema = z.object({
  count: z.int().min(1).max(limits.forkCount).default(1),
  timeout: timeoutSchema.default(defaultForkTimeout),
});

export function lifecycleRoutes(app: FastifyInstance, services: Services): void {
  const { workflows } = services;

  app.get('/sandboxes/:id', async (request) => detailView(services, await liveRecord(services, sandboxIdOf(request))));

  app.delete('/sandboxes/:id', async (request, reply) => {
    await workflows.update(sandboxIdOf(request), 'kill', undefined);
    return reply.code(204).send();
  });

  const connect = (timeout: z.ZodType<number>, mustBePaused = false) => {
    const schema = connectSchema(timeout);
    return async (request: FastifyRequest, reply: FastifyReply) => {
      const sandboxId = sandboxIdOf(request);
      const body = parse(schema, request.body);
      if (body.cpuCount !== undefined || body.memoryMB !== undefined) {
        const { spec, status } = await liveRecord(services, sandboxId);
        if (status.state === 'paused') requireOwnSize(spec, body);
      }
      const { record, result } = await workflows.update(sandboxId, 'connect', {
        timeoutMs: 1000 * body.timeout,
        reboot: !body.memory,
        onlyIf: mustBePaused ? 'paused' : undefined,
      });
      // A control worker of an earlier release ignores `onlyIf`.
      if (mustBePaused && !result.resumed) throw alreadyRunning(sandboxId);
      return reply.code(result.resumed ? 201 : 200).send(connectionView(services, record));
    };
  };
  app.post('/sandboxes/:id/connect', connect(timeoutSchema));
  app.post('/v2/sandboxes/:id/connect', connect(timeoutSchema.default(300)));
  app.post('/sandboxes/:id/resume', connect(timeoutSchema.default(15), true));

  app.post('/sandboxes/:id/timeout', async (request, reply) => {
    const { timeout } = parse(setTimeoutSchema, request.body);
    await workflows.update(sandboxIdOf(request), 'setTimeout', { timeoutMs: 1000 * timeout });
    return reply.code(204).send();
  });

  app.post('/sandboxes/:id/pause', async (request, reply) => {
    const { memory, requireHealthyGuest } = parse(pauseSchema, request.body);
    await workflows.update(sandboxIdOf(request), 'pause', {
      operationId: randomId(),
      wait: waitOf(services, request),
      diskOnly: !memory,
      requireHealthyGuest,
    });
    return reply.code(204).send();
  });

  app.post('/sandboxes/:id/refreshes', async (request, reply) => {
    const { duration } = parse(refreshSchema, request.body);
    const sandboxId = sandboxIdOf(request);
    if ((await liveRecord(services, sandboxId)).status.state === 'paused') {
      throw sandboxNotFound(sandboxId, 'it is paused');
    }
    await workflows.update(sandboxId, 'connect', { timeoutMs: 1000 * duration, onlyIf: 'running' });
    return reply.code(204).send();
  });

  app.put('/sandboxes/:id/paused-retention', async (request, reply) => {
    // Wrapped, because here null is a value.
    const schema = z.object({ body: pausedRetentionSchema });
    const seconds = parse(schema, { body: request.body }).body.pausedRetentionSeconds;
    await workflows.update(sandboxIdOf(request), 'setRetention', { seconds });
    return reply.code(204).send();
  });

  app.post('/sandboxes/:id/fork', async (request, reply) => {
    const body = parse(forkSchema, request.body);
    const timeoutMs = 1000 * body.timeout;
    const idempotency = idempotencyOf(services, request, body);
    const fork = { operationId: randomId(), count: body.count, timeoutMs, idempotency };
    const { record, result } = await workflows.update(sandboxIdOf(request), 'fork', fork);
    const children = result.children.map(async (child) => {
      if (child.outcome === 'failed') return { error: errorView(child.problem) };
      const born = recordOfChild(record, result, child, timeoutMs);
      try {
        if (child.outcome === 'spilled') await workflows.awaitStart(child.sandboxId);
        // A repeated call may be about children that have long since changed.
        if (idempotency) await workflows.describe(child.sandboxId);
        else if (child.outcome !== 'spilled') workflows.emit('record', born);
        return { sandbox: connectionView(services, born) };
      } catch (error) {
        return { error: errorView(problemOf(error)) };
      }
    });
    return reply.code(201).send(await Promise.all(children));
  });
}
