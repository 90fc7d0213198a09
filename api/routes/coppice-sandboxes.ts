import { z } from 'zod';
import { ignore } from '../../domain/async.js';
import type { Health } from '../../domain/http/envd.js';
import { CoppiceError } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import type { Durability, SnapshotRef } from '../../domain/fleet/machine.js';
import type { SandboxRecord } from '../../domain/sandbox/sandbox.js';
import { hasEnded } from '../../domain/sandbox/states.js';
import { type Level, type SandboxView, sandboxViewSchema } from '../../domain/http/views.js';
import { readRoot } from '../../storage/remote/manifest.js';
import { type Api, idParams } from '../declarations.js';
import { anyRecord, checkedSandboxId, sandboxParams, waitOf, waitSchema } from '../sandbox-requests.js';
import type { Services } from '../services.js';
import { isoTime, nodeView } from '../views.js';

const levelWaitMs = 55_000;
const healthWaitMs = 3000;

export function coppiceSandboxRoutes(app: Api, services: Services): void {
  const { workflows, catalog, hosts } = services;

  /** `durable` means that a recovery would use it. `unknown` means that its host does not answer. */
  async function levelOf({ spec }: SandboxRecord, { snapshotId, hostId }: SnapshotRef): Promise<Level> {
    const [onHost, recorded] = await Promise.all([
      hosts.query<Durability>(hostId, `/level/${snapshotId}`).catch(() => 'unknown' as const),
      catalog.checkpoints.get(spec.sandboxId).catch(ignore),
    ]);
    if (recorded?.snapshotId === snapshotId) return 'durable';
    if (onHost === 'held' || onHost === 'local') return onHost;
    // Until it has a checkpoint of its own, a sandbox is recovered from the snapshot that it started from.
    const isOrigin = snapshotId === spec.origin.snapshotId && !recorded;
    if (onHost === 'durable') return isOrigin ? 'durable' : 'local';
    if (isOrigin && (await readRoot(catalog.store, snapshotId).catch(ignore))) return 'durable';
    return onHost ?? 'lost';
  }

  async function healthOf({ spec, status: { state, placement } }: SandboxRecord): Promise<Health | 'unknown' | null> {
    if (state !== 'running' || !placement) return null;
    const health = await hosts.query<Health>(placement.hostId, `/health/${spec.sandboxId}`, healthWaitMs).catch(ignore);
    return health ?? 'unknown';
  }

  async function fullView(record: SandboxRecord): Promise<SandboxView> {
    const { spec, status } = record;
    const checkpoint = hasEnded(status.state) ? undefined : status.checkpoint;
    return {
      ...nodeView(record),
      health: await healthOf(record),
      epoch: status.placement?.epoch ?? null,
      machine: spec.machine,
      checkpointSeconds: spec.checkpointSeconds,
      checkpoint: checkpoint
        ? {
            snapshotId: checkpoint.snapshotId,
            takenAt: isoTime(checkpoint.takenAt),
            level: await levelOf(record, checkpoint),
          }
        : null,
      recoveries: status.recoveries.map((recovery) => ({
        ...recovery,
        at: isoTime(recovery.at),
        rolledBackTo: isoTime(recovery.rolledBackTo),
      })),
    };
  }

  app.get('/coppice/v1/sandboxes/:id', {
    schema: {
      summary: "A sandbox's host, lineage, health and checkpoint",
      params: idParams,
      querystring: waitSchema,
      response: { 200: sandboxViewSchema },
    },
    async handler({ params, query: { wait } }) {
      const record = await anyRecord(services, checkedSandboxId(params.id));
      const { checkpoint, state } = record.status;
      if (wait && checkpoint && !hasEnded(state) && (await levelOf(record, checkpoint)) !== 'durable') {
        const path = `/await/${checkpoint.snapshotId}?level=${wait}&sandbox=${record.spec.sandboxId}`;
        await hosts.query(checkpoint.hostId, path, levelWaitMs);
      }
      return fullView(record);
    },
  });

  app.post('/coppice/v1/sandboxes/:id/checkpoint', {
    schema: {
      summary: 'Take a checkpoint',
      params: idParams,
      querystring: waitSchema,
      response: { 200: sandboxViewSchema },
    },
    async handler(request) {
      const call = { operationId: randomId(), wait: waitOf(services, request) };
      const { record } = await workflows.update(checkedSandboxId(request.params.id), 'checkpoint', call);
      return fullView(record);
    },
  });

  app.post('/coppice/v1/sandboxes/:id/rollback', {
    schema: {
      summary: 'Return a sandbox to one of its snapshots',
      params: sandboxParams,
      body: z.object({ snapshotID: z.string().min(1).max(400) }),
      response: { 200: sandboxViewSchema },
    },
    async handler({ params: { id: sandboxId }, body: { snapshotID }, team }) {
      const { build } = await catalog.templates.resolve(snapshotID, team);
      if (build.sandboxId !== sandboxId) {
        throw new CoppiceError('BadRequest', `${snapshotID} is not a snapshot of sandbox ${sandboxId}`);
      }
      const { record } = await workflows.update(sandboxId, 'rollback', { snapshot: build.snapshot });
      return fullView(record);
    },
  });
}
