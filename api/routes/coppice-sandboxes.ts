import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { ignore } from '../../domain/async.js';
import type { Health } from '../../domain/http/envd.js';
import { CoppiceError } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import { type Durability, durabilitySchema, type SnapshotRef } from '../../domain/fleet/machine.js';
import { hasEnded, type SandboxRecord } from '../../domain/sandbox/sandbox.js';
import type { Level, SandboxView } from '../../domain/http/views.js';
import { readRoot } from '../../storage/remote/manifest.js';
import { parse, sandboxIdOf, waitOf } from '../requests.js';
import type { Services } from '../services.js';
import { isoTime, nodeView } from '../views.js';
import { anyRecord } from './trees.js';

const levelWaitMs = 55_000;
const healthWaitMs = 3000;

export const waitQuerySchema = z.object({ wait: durabilitySchema.optional() });
export const rollbackSchema = z.object({ snapshotID: z.string().min(1).max(400) });

export function coppiceSandboxRoutes(app: FastifyInstance, services: Services): void {
  const { workflows, catalog, hosts } = services;

  /** `durable` means that a recovery would use it. `unknown` means that its host does not answer. */
  async function levelOf({ spec }: SandboxRecord, { snapshotId, hostId }: SnapshotRef): Promise<Level> {
    const [onHost, recorded] = await Promise.all([
      hosts.query<Durability>(hostId, `/level/${snapshotId}`).catch(() => 'unknown' as const),
      catalog.checkpoints.get(spec.sandboxId).catch(ignore),
    ]);
    if (recorded?.snapshotId === snapshotId) return 'durable';
    const isBirth = snapshotId === spec.origin.snapshotId && !recorded;
    if (onHost === 'durable') return isBirth ? 'durable' : 'local';
    if (onHost === 'held' || onHost === 'local') return onHost;
    return isBirth && (await readRoot(catalog.store, snapshotId).catch(ignore)) ? 'durable' : (onHost ?? 'lost');
  }

  async function healthOf({ spec, status: { state, placement } }: SandboxRecord): Promise<Health | 'unknown' | null> {
    if (state !== 'running' || !placement) return null;
    return (
      (await hosts.query<Health>(placement.hostId, `/health/${spec.sandboxId}`, healthWaitMs).catch(ignore)) ??
      'unknown'
    );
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
      recoveries: status.recoveries.map((r) => ({ ...r, at: isoTime(r.at), rolledBackTo: isoTime(r.rolledBackTo) })),
    };
  }

  app.get('/coppice/v1/sandboxes/:id', async (request) => {
    const { wait } = parse(waitQuerySchema, request.query);
    const record = await anyRecord(services, sandboxIdOf(request));
    const { checkpoint, state } = record.status;
    if (wait && checkpoint && !hasEnded(state) && (await levelOf(record, checkpoint)) !== 'durable') {
      const path = `/await/${checkpoint.snapshotId}?level=${wait}&sandbox=${record.spec.sandboxId}`;
      await hosts.query(checkpoint.hostId, path, levelWaitMs);
    }
    return fullView(record);
  });

  app.post('/coppice/v1/sandboxes/:id/checkpoint', async (request) => {
    const call = { operationId: randomId(), wait: waitOf(services, request) };
    return fullView((await workflows.update(sandboxIdOf(request), 'checkpoint', call)).record);
  });

  app.post('/coppice/v1/sandboxes/:id/rollback', async (request) => {
    const sandboxId = sandboxIdOf(request);
    const { snapshotID } = parse(rollbackSchema, request.body);
    const { build } = await catalog.templates.resolve(snapshotID);
    if (build.sandboxId !== sandboxId) {
      throw new CoppiceError('BadRequest', `${snapshotID} is not a snapshot of sandbox ${sandboxId}`);
    }
    return fullView((await workflows.update(sandboxId, 'rollback', { snapshot: build.snapshot })).record);
  });
}
