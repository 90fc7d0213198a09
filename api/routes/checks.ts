/** What `coppice selftest` needs beyond the routes of sandboxes. */
import { z } from 'zod';
import { CoppiceError } from '../../domain/errors.js';
import { checkOf, type Checks, checksSchema } from '../../domain/fleet/checks.js';
import { idSchema } from '../../domain/fleet/machine.js';
import { nodeViewSchema } from '../../domain/http/views.js';
import { randomId } from '../../domain/keys.js';
import { controlQueue } from '../../domain/temporal/names.js';
import { checkStore } from '../../storage/stores/store-check.js';
import { type Api, idParams } from '../declarations.js';
import { reportOf, requireWilling } from '../named-host.js';
import { liveRecord } from '../sandbox-requests.js';
import type { Services } from '../services.js';
import { nodeView } from '../views.js';

const temporalWaitMs = 10_000;
const hostWaitMs = 45_000;

export function checkRoutes(app: Api, services: Services): void {
  const { catalog, config, hosts, temporal, workflows } = services;

  /** The query reads visibility, and is refused unless Coppice's search attributes are there. */
  async function checkTemporal(): Promise<void> {
    const waitMs = temporalWaitMs * config.timeScale;
    if ((await temporal.countPollers(controlQueue, waitMs)) === 0) {
      throw new Error(`No control worker polls the namespace '${config.temporalNamespace}'`);
    }
    await temporal.count("ExecutionStatus = 'Running' AND CoppiceHost = '-'", waitMs);
  }

  app.post('/coppice/v1/check', {
    schema: { summary: 'Try the store and Temporal from this API replica', response: { 200: checksSchema } },
    async handler() {
      const checks = await Promise.all([checkOf(() => checkStore(catalog.store)), checkOf(checkTemporal)]);
      return { store: checks[0], temporal: checks[1] };
    },
  });

  app.post('/coppice/v1/hosts/:id/check', {
    schema: { summary: 'Have a host try the store and Temporal', params: idParams, response: { 200: checksSchema } },
    async handler({ params }) {
      const { hostId } = await reportOf(catalog.fleet, params.id);
      return checksSchema.parse(await hosts.query<Checks>(hostId, '/check', hostWaitMs));
    },
  });

  app.post('/coppice/v1/hosts/:id/sandboxes', {
    schema: {
      summary: 'Move a running sandbox to this host, with its processes',
      params: idParams,
      body: z.object({ sandboxId: idSchema }),
      response: { 200: nodeViewSchema },
    },
    async handler({ params, body: { sandboxId } }) {
      const { spec, status } = await liveRecord(services, sandboxId);
      if (status.state !== 'running' || !status.placement) {
        throw new CoppiceError('WrongState', `Sandbox ${sandboxId} is ${status.state}`);
      }
      if (status.placement.hostId === params.id) return nodeView({ spec, status });
      const { hostId, generation } = await requireWilling(catalog.fleet, params.id, spec.machine);
      const request = { operationId: randomId(), hostId: status.placement.hostId, to: { hostId, generation } };
      const view = nodeView((await workflows.update(sandboxId, 'move', request)).record);
      if (view.hostId === hostId) return view;
      throw new CoppiceError('WrongState', `Sandbox ${sandboxId} is now ${view.state} on ${view.hostId ?? 'no host'}`);
    },
  });
}
