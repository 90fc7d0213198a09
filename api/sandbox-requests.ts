/** What the routes about a sandbox have in common: its id, its record, and some fields. */
import type { FastifyRequest } from 'fastify';
import { z } from 'zod';
import { checked } from '../domain/checked.js';
import { CoppiceError, sandboxNotFound } from '../domain/errors.js';
import { type Durability, durabilitySchema, idSchema, type Machine } from '../domain/fleet/machine.js';
import { limits } from '../domain/limits.js';
import type { SandboxRecord } from '../domain/sandbox/sandbox.js';
import { hasEnded } from '../domain/sandbox/states.js';
import type { Services } from './services.js';

export function checkedSandboxId(sandboxId: string): string {
  if (!idSchema.safeParse(sandboxId).success) throw sandboxNotFound(sandboxId);
  return sandboxId;
}

/** Gives 404 for a malformed id, ahead of any other fault. Routes that report those first call `checkedSandboxId`. */
export const sandboxParams = z.object({ id: z.string().transform(checkedSandboxId) });

export const timeoutSchema = z.int().min(0).max(limits.timeoutSeconds);

/** From an hour to a hundred years. */
export const retentionSchema = z
  .int()
  .min(3600)
  .max(100 * 366 * 86400);

export const waitSchema = z.object({ wait: durabilitySchema.optional() });

/** A header too, because E2B's SDKs can add headers but not queries. */
export function waitOf(
  { config }: Services,
  { query, headers }: Pick<FastifyRequest, 'headers'> & { query: z.infer<typeof waitSchema> },
): Durability {
  return query.wait ?? checked(waitSchema, { wait: headers['coppice-wait'] }).wait ?? config.wait;
}

export function requireOwnSize(machine: Machine, asked: { cpuCount?: number; memoryMB?: number }): void {
  const { cpuCount = machine.cpuCount, memoryMB = machine.memoryMb } = asked;
  if (cpuCount !== machine.cpuCount || memoryMB !== machine.memoryMb) {
    const size = `${machine.cpuCount} vCPU and ${machine.memoryMb} MiB`;
    throw new CoppiceError('BadRequest', `A sandbox has the size of its template, here ${size}`);
  }
}

export async function liveRecord({ workflows }: Services, sandboxId: string): Promise<SandboxRecord> {
  const { record } = await workflows.describe(sandboxId);
  if (!record || hasEnded(record.status.state) || record.status.state === 'starting') {
    throw sandboxNotFound(sandboxId, record?.status.reason);
  }
  return record;
}

/** Also of one that has ended. */
export async function anyRecord({ workflows, catalog }: Services, sandboxId: string): Promise<SandboxRecord> {
  const record = (await workflows.describe(sandboxId)).record ?? (await catalog.lineage.find(sandboxId));
  if (!record) throw sandboxNotFound(sandboxId);
  return record;
}
