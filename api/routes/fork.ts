import { z } from 'zod';
import { problemOf } from '../../domain/errors.js';
import { limits } from '../../domain/limits.js';
import { recordOfChild } from '../../domain/sandbox/sandbox.js';
import { type Api, asInE2b, idParams } from '../declarations.js';
import { idempotencyOf } from '../idempotency.js';
import { checkedSandboxId, timeoutSchema } from '../sandbox-requests.js';
import type { Services } from '../services.js';
import { connectionView, errorView } from '../views.js';

/** E2B documents 15 s, which a fork of many could use up before its caller has them all. */
const defaultTimeout = 300;

const forkSchema = z.object({
  count: z.int().min(1).max(limits.forkCount).default(1),
  timeout: timeoutSchema.default(defaultTimeout),
});

export function forkRoutes(app: Api, services: Services): void {
  const { workflows, keys, hints } = services;

  app.post('/sandboxes/:id/fork', {
    schema: {
      summary: 'Fork a sandbox',
      params: idParams,
      body: forkSchema,
      takesKey: true,
      response: { 201: asInE2b },
    },
    async handler(request, reply) {
      const { params, body } = request;
      const timeoutMs = 1000 * body.timeout;
      const idempotency = idempotencyOf(keys, request, body);
      const sandboxId = checkedSandboxId(params.id);
      const fork = { ...(await hints.beforeFork(sandboxId, body.count)), count: body.count, timeoutMs, idempotency };
      const { record, result } = await workflows.update(sandboxId, 'fork', fork);
      const children = result.children.map(async (child) => {
        if (child.outcome === 'failed') return { error: errorView(child.problem) };
        const childRecord = recordOfChild(record, result, child, timeoutMs);
        try {
          if (child.outcome === 'spilled') await workflows.awaitStart(child.sandboxId);
          // A repeated call may be about children that have long since changed.
          if (idempotency) await workflows.describe(child.sandboxId);
          else if (child.outcome !== 'spilled') workflows.emit('record', childRecord);
          return { sandbox: connectionView(services, childRecord) };
        } catch (error) {
          return { error: errorView(problemOf(error)) };
        }
      });
      return reply.code(201).send(await Promise.all(children));
    },
  });
}
