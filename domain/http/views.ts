/** What Coppice's own routes answer. The API, its OpenAPI document, the CLI and the console all go by these. */
import { z } from 'zod';
import { hostReportSchema } from '../fleet/fleet.js';
import { idSchema, machineSchema } from '../fleet/machine.js';

const time = z.iso.datetime();
const levelSchema = z.enum(['held', 'local', 'durable', 'lost', 'unknown']);
export type Level = z.infer<typeof levelSchema>;

export const nodeViewSchema = z.object({
  sandboxId: idSchema,
  parentId: idSchema.nullable(),
  rootId: idSchema,
  state: z.enum(['starting', 'running', 'paused', 'moving', 'recovering', 'killed', 'failed']),
  reason: z.string().nullable(),
  hostId: z.string().nullable(),
  templateId: idSchema,
  templateName: z.string().nullable(),
  bornFrom: idSchema,
  createdAt: time,
  endedAt: time.nullable(),
  /** When its time runs out. Null if it has ended, or is paused and kept for good. */
  endsAt: time.nullable(),
  /** Of one that is paused: the time that it had left, or what it was created with if that had run out. */
  resumeSeconds: z.int().nullable(),
  recoveryCount: z.int(),
  metadata: z.record(z.string(), z.string()),
  workflowId: z.string(),
});
export type NodeView = z.infer<typeof nodeViewSchema>;

export const sandboxViewSchema = nodeViewSchema.extend({
  health: z.string().nullable(),
  epoch: z.int().nullable(),
  machine: machineSchema,
  checkpointSeconds: z.number(),
  checkpoint: z.object({ snapshotId: idSchema, takenAt: time, level: levelSchema }).nullable(),
  recoveries: z.array(
    z.object({ at: time, reason: z.string(), fromHostId: z.string(), snapshotId: idSchema, rolledBackTo: time }),
  ),
});
export type SandboxView = z.infer<typeof sandboxViewSchema>;

const treeNodeSchema = nodeViewSchema.extend({
  childIds: z.array(idSchema),
  /** These come with `?details=true`. The level and the time are its newest checkpoint's, and the reward its episode's. */
  checkpointAt: time.nullable().optional(),
  level: levelSchema.nullable().optional(),
  reward: z.number().nullable().optional(),
});
export type TreeNode = z.infer<typeof treeNodeSchema>;

export const treeViewSchema = z.object({ rootId: idSchema, nodes: z.array(treeNodeSchema) });
export type TreeView = z.infer<typeof treeViewSchema>;

export const hostViewSchema = hostReportSchema.omit({ beat: true, leaseMs: true }).extend({
  state: z.enum(['ready', 'draining', 'silent', 'lost']),
  reportedAt: time,
  cache: hostReportSchema.shape.cache.omit({ snapshotIds: true }),
});
export type HostView = z.infer<typeof hostViewSchema>;

export const unreadableHostViewSchema = z.object({ hostId: z.string(), message: z.string() });
export type UnreadableHostView = z.infer<typeof unreadableHostViewSchema>;

export const jobViewSchema = z.object({
  state: z.enum(['running', 'done', 'failed']),
  workflowId: z.string(),
  /** Of one that runs, and counts its work. */
  progress: z.object({ done: z.int(), total: z.int() }).optional(),
  result: z.unknown().optional(),
  message: z.string().optional(),
});
export type JobView = z.infer<typeof jobViewSchema>;

export const infoViewSchema = z.object({ temporalUiUrl: z.string().nullable(), temporalNamespace: z.string() });
export type InfoView = z.infer<typeof infoViewSchema>;

export const errorViewSchema = z.object({
  code: z.int(),
  message: z.string(),
  error_code: z.string().optional(),
  /** With `wrong_position`. */
  generation: z.int().optional(),
  nextIndex: z.int().optional(),
});
