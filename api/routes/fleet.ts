import { WorkflowFailedError, WorkflowNotFoundError } from '@temporalio/client';
import type { FastifyInstance, FastifyRequest } from 'fastify';
import { CoppiceError, problemOf } from '../../domain/errors.js';
import { type Host, stateOfHost } from '../../domain/fleet/fleet.js';
import { hostIdSchema } from '../../domain/fleet/machine.js';
import { controlQueue } from '../../domain/temporal/names.js';
import type { HostView, UnreadableHostView } from '../../domain/http/views.js';
import { paramOf } from '../requests.js';
import type { Services } from '../services.js';
import { callTemporal } from '../temporal/calls.js';
import { isoTime } from '../views.js';

const temporalWaitMs = 10_000;

const hostView = (host: Host): HostView => ({
  hostId: host.hostId,
  state: stateOfHost(host, Date.now()),
  generation: host.generation,
  reportedAt: isoTime(host.reportedAt),
  url: host.url,
  platform: host.platform,
  sandboxes: host.sandboxes,
  builds: host.builds,
  cpus: host.cpus,
  memory: host.memory,
  cache: { usedMb: host.cache.usedMb, limitMb: host.cache.limitMb },
  snapshotsNotDurable: host.snapshotsNotDurable,
});

const notInFleet = (hostId: string) => new CoppiceError('NotFound', `Host ${hostId} is not in the fleet`);

export function fleetRoutes(app: FastifyInstance, { catalog: { fleet }, temporal, config }: Services): void {
  async function hostIdOf(request: FastifyRequest): Promise<string> {
    const hostId = paramOf(request, 'id');
    const { hosts, unreadable } = await fleet.survey();
    if (hosts.some((host) => host.hostId === hostId) || unreadable.has(hostId)) return hostId;
    throw notInFleet(hostId);
  }

  /** Long work is a workflow with a fixed id: POST starts or joins it, and GET says how the last one stands. */
  function job(path: string, type: string, identify: (request: FastifyRequest) => Promise<[string, unknown]>): void {
    const call = <Value>(work: () => Promise<Value>) => callTemporal(temporal, temporalWaitMs, 'read', work);
    app.post(path, async (request, reply) => {
      const [workflowId, input] = await identify(request);
      const options = {
        workflowId,
        taskQueue: controlQueue,
        args: [input],
        workflowIdConflictPolicy: 'USE_EXISTING',
      } as const;
      await call(() => temporal.workflow.start(type, { ...options, args: [input] }));
      return reply.code(202).send({ state: 'running', workflowId });
    });
    app.get(path, async (request) => {
      const [workflowId] = await identify(request);
      const { status, runId } = await call(() => temporal.workflow.getHandle(workflowId).describe()).catch(
        (error: unknown) => {
          throw error instanceof WorkflowNotFoundError ? new CoppiceError('NotFound', 'None has been started') : error;
        },
      );
      if (status.name === 'RUNNING') return { state: 'running', workflowId };
      return call(() =>
        temporal.workflow
          .getHandle(workflowId, runId)
          .result()
          .then(
            (result: unknown) => ({ state: 'done', workflowId, result }),
            (error: unknown) => {
              if (!(error instanceof WorkflowFailedError)) throw error;
              return { state: 'failed', workflowId, message: problemOf(error).message };
            },
          ),
      );
    });
  }

  app.get('/coppice/v1/hosts', async () => (await fleet.read()).map(hostView));

  app.get('/coppice/v1/hosts/unreadable', async (): Promise<UnreadableHostView[]> =>
    [...(await fleet.survey()).unreadable].map(([hostId, { message }]) => ({ hostId, message })),
  );

  job('/coppice/v1/hosts/:id/removal', 'removeHost', async (request) => {
    // Once it is over, the host is no longer in the fleet.
    const hostId = request.method === 'POST' ? await hostIdOf(request) : paramOf(request, 'id');
    if (!hostIdSchema.safeParse(hostId).success) throw notInFleet(hostId);
    return [`remove-${hostId}`, hostId];
  });

  job('/coppice/v1/hosts/:id/drain', 'drainHost', async (request) => {
    const hostId = await hostIdOf(request);
    return [`drain-${hostId}`, hostId];
  });

  app.delete('/coppice/v1/hosts/:id/drain', async (request, reply) => {
    await fleet.decide(await hostIdOf(request), { draining: false });
    return reply.code(204).send();
  });

  job('/coppice/v1/gc', 'collectGarbage', () => Promise.resolve(['gc', config.gcGraceSeconds * 1000]));
}
