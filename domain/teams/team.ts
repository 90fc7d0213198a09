/** Teams and their keys: what is stored, and what administrators send and get. */
import { z } from 'zod';
import type { Enrolment } from '../sandbox/sandbox.js';
import { webhookSchema } from './webhook.js';

export const teamLimits = { teams: 1000, keysPerCluster: 10_000, listEntries: 64, countedSandboxes: 100_000 } as const;

export const teamNameSchema = z
  .string()
  .regex(/^[a-z0-9][a-z0-9-]{0,39}$/, 'must be up to 40 lowercase letters, digits and -, and not start with -');

const registrySchema = z
  .string()
  .toLowerCase()
  .max(253)
  .regex(/^[a-z0-9.-]+(:\d+)?$/, 'must be a host name, with a port if need be');
const endpointSchema = z
  .url({ protocol: /^https?$/, error: 'must be an http or https URL' })
  .max(2000)
  .regex(/^\w+:\/\/[^/@?#]+(\/[^?#]*)?$/, 'may hold no password or query');

const most = (max: number) => z.int().min(0).max(max).nullable();

/** Null means no limit. */
const settingsSchema = z.object({
  maxSandboxes: most(teamLimits.countedSandboxes),
  maxCpus: most(1 << 30),
  maxMemoryMb: most(2 ** 40),
  registries: z.array(registrySchema).max(teamLimits.listEntries).nullable(),
  modelEndpoints: z.array(endpointSchema).max(teamLimits.listEntries).nullable(),
  privatePorts: z.boolean().describe("Its sandboxes' ports always need the traffic token"),
  revoked: z.boolean().describe('None of its keys works'),
});
export type TeamSettings = z.infer<typeof settingsSchema>;
export const teamChangeSchema = z.strictObject(settingsSchema.partial().shape);

export const teamViewSchema = settingsSchema.extend({ name: teamNameSchema });
export type TeamView = z.infer<typeof teamViewSchema>;

export const teamRecordSchema = teamViewSchema.extend({ webhooks: z.array(webhookSchema) });
export type TeamRecord = z.infer<typeof teamRecordSchema>;

export const newTeam = (name: string): TeamRecord => ({
  name,
  maxSandboxes: null,
  maxCpus: null,
  maxMemoryMb: null,
  registries: null,
  modelEndpoints: null,
  privatePorts: false,
  revoked: false,
  webhooks: [],
});

/** Nothing for a team with no quota and no webhook, whose sandboxes then cost nothing extra. */
export function enrolmentOf({ maxSandboxes, maxCpus, maxMemoryMb, webhooks }: TeamRecord): Enrolment | undefined {
  const isCounted = (maxSandboxes ?? maxCpus ?? maxMemoryMb) !== null;
  return isCounted || webhooks.length > 0 ? { isCounted, reportsEvents: webhooks.length > 0 } : undefined;
}

export const usageSchema = z.object({
  running: z.int(),
  paused: z.int(),
  cpus: z.int().describe('Of the running sandboxes, like memoryMb'),
  memoryMb: z.int(),
  volumes: z.int(),
  volumeBytes: z.int(),
});
export type Usage = z.infer<typeof usageSchema>;

export const keyViewSchema = z.object({
  keyId: z.string(),
  team: teamNameSchema,
  name: z.string(),
  isAdmin: z.boolean(),
  /** The key's last four digits. */
  suffix: z.string(),
  createdAt: z.iso.datetime(),
});
export type KeyView = z.infer<typeof keyViewSchema>;
