import { z } from 'zod';
import { sandboxNotFound } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import { alreadyRunning } from '../../domain/sandbox/sandbox.js';
import { type Api, asInE2b, idParams, noContent } from '../declarations.js';
import {
  checkedSandboxId,
  liveRecord,
  requireOwnSize,
  retentionSchema,
  sandboxParams,
  timeoutSchema,
  waitOf,
  waitSchema,
} from '../sandbox-requests.js';
import type { Services } from '../services.js';
import { keepingNulls, requireValid } from '../validation.js';
import { connectionView, detailView } from '../views.js';

const connectSchema = (timeout: z.ZodType<number>) =>
  z.object({ timeout, memory: z.boolean().default(true), cpuCount: z.int().optional(), memoryMB: z.int().optional() });
type ConnectBody = z.infer<ReturnType<typeof connectSchema>>;

export function lifecycleRoutes(app: Api, services: Services): void {
  const { workflows, hints } = services;

  async function connect(sandboxId: string, body: ConnectBody, onlyIf?: 'paused') {
    if (body.cpuCount !== undefined || body.memoryMB !== undefined) {
      const { spec, status } = await liveRecord(services, sandboxId);
      if (status.state === 'paused') requireOwnSize(spec.machine, body);
    }
    const hinted = body.memory ? hints.beforeResume(sandboxId) : undefined;
    const call = { timeoutMs: 1000 * body.timeout, reboot: !body.memory, onlyIf, hinted };
    const { record, result } = await workflows.update(sandboxId, 'connect', call);
    return { wasResumed: result.resumed, view: connectionView(services, record) };
  }

  app.get('/sandboxes/:id', {
    schema: { summary: 'A sandbox', params: sandboxParams, response: { 200: asInE2b } },
    handler: async ({ params }) => detailView(services, await liveRecord(services, params.id)),
  });

  app.delete('/sandboxes/:id', {
    schema: { summary: 'Kill a sandbox', params: sandboxParams, response: { 204: noContent } },
    async handler({ params }, reply) {
      await workflows.update(params.id, 'kill', undefined);
      return reply.code(204).send();
    },
  });

  for (const { path, timeout } of [
    { path: '/sandboxes/:id/connect', timeout: timeoutSchema },
    { path: '/v2/sandboxes/:id/connect', timeout: timeoutSchema.default(300) },
  ]) {
    app.post(path, {
      schema: {
        summary: 'Resume a sandbox if it is paused (201), and extend its life',
        params: sandboxParams,
        body: connectSchema(timeout),
        response: { 200: asInE2b, 201: asInE2b },
      },
      async handler({ params, body }, reply) {
        const { wasResumed, view } = await connect(params.id, body);
        return reply.code(wasResumed ? 201 : 200).send(view);
      },
    });
  }

  app.post('/sandboxes/:id/resume', {
    schema: {
      summary: 'Resume a paused sandbox',
      params: sandboxParams,
      body: connectSchema(timeoutSchema.default(15)),
      response: { 201: asInE2b },
    },
    async handler({ params, body }, reply) {
      const { wasResumed, view } = await connect(params.id, body, 'paused');
      // A control worker of an earlier release ignores `onlyIf`.
      if (!wasResumed) throw alreadyRunning(params.id);
      return reply.code(201).send(view);
    },
  });

  app.post('/sandboxes/:id/timeout', {
    schema: {
      summary: 'Set when a sandbox ends',
      params: idParams,
      body: z.object({ timeout: timeoutSchema }),
      response: { 204: noContent },
    },
    async handler({ params, body }, reply) {
      await workflows.update(checkedSandboxId(params.id), 'setTimeout', { timeoutMs: 1000 * body.timeout });
      return reply.code(204).send();
    },
  });

  app.post('/sandboxes/:id/refreshes', {
    schema: {
      summary: "Extend a sandbox's life",
      params: idParams,
      body: z.object({ duration: timeoutSchema.default(15) }),
      response: { 204: noContent },
    },
    async handler({ params, body }, reply) {
      const sandboxId = checkedSandboxId(params.id);
      const { status } = await liveRecord(services, sandboxId);
      if (status.state === 'paused') throw sandboxNotFound(sandboxId, 'it is paused');
      await workflows.update(sandboxId, 'connect', { timeoutMs: 1000 * body.duration, onlyIf: 'running' });
      return reply.code(204).send();
    },
  });

  app.post('/sandboxes/:id/pause', {
    schema: {
      summary: 'Pause a sandbox',
      params: idParams,
      body: z.object({ memory: z.boolean().default(true), requireHealthyGuest: z.boolean().optional() }),
      querystring: waitSchema,
      response: { 204: noContent },
    },
    attachValidation: true,
    async handler(request, reply) {
      requireValid(request, 'body');
      const sandboxId = checkedSandboxId(request.params.id);
      requireValid(request, 'querystring');
      await workflows.update(sandboxId, 'pause', {
        operationId: randomId(),
        wait: waitOf(services, request),
        diskOnly: !request.body.memory,
        requireHealthyGuest: request.body.requireHealthyGuest,
      });
      return reply.code(204).send();
    },
  });

  app.put('/sandboxes/:id/paused-retention', {
    schema: {
      summary: 'Set how long a paused sandbox is kept',
      params: idParams,
      body: z.object({ pausedRetentionSeconds: retentionSchema.nullable() }),
      response: { 204: noContent },
    },
    validatorCompiler: keepingNulls,
    async handler({ params, body }, reply) {
      await workflows.update(checkedSandboxId(params.id), 'setRetention', { seconds: body.pausedRetentionSeconds });
      return reply.code(204).send();
    },
  });
}
