import { z } from 'zod';
import type { Host } from '../../domain/fleet/fleet.js';
import { stateOfHost } from '../../domain/fleet/states.js';
import { type HostView, hostViewSchema, jobViewSchema, unreadableHostViewSchema } from '../../domain/http/views.js';
import { asUnreadable } from '../../storage/stores/records.js';
import { type Api, idParams, noContent } from '../declarations.js';
import { notInFleet, requireWellFormed } from '../named-host.js';
import type { Services } from '../services.js';
import { isoTime } from '../views.js';

const removalId = (hostId: string): string => `remove-${hostId}`;
const drainId = (hostId: string): string => `drain-${hostId}`;
const collectionId = 'gc';
const dryRunId = 'gc-dry-run';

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

export function fleetRoutes(app: Api, { catalog: { fleet }, jobs, config }: Services): void {
  async function requireInFleet(hostId: string): Promise<void> {
    requireWellFormed(hostId);
    if (!(await fleet.reports.get(hostId).catch(asUnreadable))) throw notInFleet(hostId);
  }

  app.get('/coppice/v1/hosts', {
    schema: { summary: 'The fleet', response: { 200: z.array(hostViewSchema) } },
    handler: async () => (await fleet.read()).map(hostView),
  });

  app.get('/coppice/v1/hosts/unreadable', {
    schema: { summary: 'Hosts with a damaged or newer record', response: { 200: z.array(unreadableHostViewSchema) } },
    async handler() {
      const { unreadable } = await fleet.view();
      return [...unreadable].map(([hostId, { message }]) => ({ hostId, message }));
    },
  });

  app.post('/coppice/v1/hosts/:id/removal', {
    schema: { summary: 'Start to remove a dead host', params: idParams, response: { 202: jobViewSchema } },
    async handler({ params: { id: hostId } }, reply) {
      await requireInFleet(hostId);
      const job = await jobs.startOrJoin('removeHost', removalId(hostId), hostId);
      return reply.code(202).send(job);
    },
  });

  app.get('/coppice/v1/hosts/:id/removal', {
    schema: { summary: 'How the last removal stands', params: idParams, response: { 200: jobViewSchema } },
    async handler({ params: { id: hostId } }) {
      // Once it is over, the host is no longer in the fleet.
      requireWellFormed(hostId);
      return jobs.view(removalId(hostId));
    },
  });

  app.post('/coppice/v1/hosts/:id/drain', {
    schema: { summary: 'Start a drain', params: idParams, response: { 202: jobViewSchema } },
    async handler({ params: { id: hostId } }, reply) {
      await requireInFleet(hostId);
      const job = await jobs.startOrJoin('drainHost', drainId(hostId), hostId);
      return reply.code(202).send(job);
    },
  });

  app.get('/coppice/v1/hosts/:id/drain', {
    schema: { summary: 'How the last drain stands', params: idParams, response: { 200: jobViewSchema } },
    async handler({ params: { id: hostId } }) {
      await requireInFleet(hostId);
      return jobs.view(drainId(hostId));
    },
  });

  app.delete('/coppice/v1/hosts/:id/drain', {
    schema: { summary: 'Let a host take sandboxes again', params: idParams, response: { 204: noContent } },
    async handler({ params: { id: hostId } }, reply) {
      await requireInFleet(hostId);
      await fleet.decide(hostId, { draining: false });
      return reply.code(204).send();
    },
  });

  app.post('/coppice/v1/gc', {
    schema: { summary: 'Start a collection', response: { 202: jobViewSchema } },
    async handler(_request, reply) {
      const job = await jobs.startOrJoin('collectGarbage', collectionId, config.gcGraceSeconds * 1000);
      return reply.code(202).send(job);
    },
  });

  app.get('/coppice/v1/gc', {
    schema: { summary: 'How the last collection stands', response: { 200: jobViewSchema } },
    handler: () => jobs.view(collectionId),
  });

  app.post('/coppice/v1/gc/dry-run', {
    schema: { summary: 'Start to count what a collection would delete', response: { 202: jobViewSchema } },
    async handler(_request, reply) {
      return reply.code(202).send(await jobs.startOrJoin('countGarbage', dryRunId));
    },
  });

  app.get('/coppice/v1/gc/dry-run', {
    schema: { summary: 'How the last count stands', response: { 200: jobViewSchema } },
    handler: () => jobs.view(dryRunId),
  });
}
