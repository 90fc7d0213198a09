import { z } from 'zod';
import { idSchema, machineSchema, snapshotRefSchema } from '../fleet/machine.js';
import type { Team } from '../teams/names.js';

/** An encrypted value: the only form in which a secret enters a history or the store. */
export const sealedSchema = z.object({ sealed: z.string() });
export type Sealed = z.infer<typeof sealedSchema>;

/** What a command gets unless it says otherwise. */
export const commandDefaultsSchema = z.object({
  user: z.string(),
  /** Empty means the user's home. */
  workdir: z.string(),
  environment: sealedSchema,
  /** Set if the guest acts as a container of Docker's. It holds the image's `RunSettings`, each as JSON. */
  container: sealedSchema.optional(),
  /** The guest has a Compose project, and all of the above is that of its main service. */
  isStack: z.boolean().optional(),
  /** Its host serves it images. */
  pullsThroughHost: z.boolean().optional(),
  /** It is a snapshot of a guest that had volumes mounted. */
  hadMounts: z.boolean().optional(),
});
export type CommandDefaults = z.infer<typeof commandDefaultsSchema>;

/** A build's disk as it runs on one platform. */
const bootSchema = z.object({ snapshot: snapshotRefSchema, machine: machineSchema });
export type Boot = z.infer<typeof bootSchema>;

export const buildSchema = bootSchema.extend({
  buildId: z.uuid(),
  defaults: commandDefaultsSchema,
  /** Set when the build is a snapshot of a sandbox. */
  sandboxId: idSchema.optional(),
  /** Set when Coppice made the build itself, to tell when its inputs have changed. */
  fingerprint: z.string().optional(),
  /** Set when it was built from steps. Its snapshot is older if all of them were cached. */
  createdAt: z.number().optional(),
  /** The `start` and `ready` commands, which a template built on this one inherits. */
  launch: sealedSchema.optional(),
  /** The snapshot from before they ran, whose disk is booted for another platform. */
  beforeLaunch: snapshotRefSchema.optional(),
  /** Those that were made later, for other platforms. Oldest first. */
  boots: z.array(bootSchema).optional(),
  readyAt: z.number().optional(),
});
export type Build = z.infer<typeof buildSchema>;

/** A template, or a snapshot that a user asked for: both are names for builds. */
export const templateSchema = z.object({
  templateId: idSchema,
  name: z.string().optional(),
  createdAt: z.number(),
  team: z.string().optional(),
  /** Every team may use it. */
  isPublic: z.boolean().optional(),
  tags: z.array(z.object({ tag: z.string(), buildId: z.uuid(), createdAt: z.number().optional() })),
  /** Oldest first. */
  builds: z.array(buildSchema),
  /** The builds that were asked for and are not ready. Where it is absent, only their own records say which they are. */
  openBuildIds: z.array(z.uuid()).optional(),
  /** Of a task's template, to within half a day. */
  usedAt: z.number().optional(),
});
export type Template = z.infer<typeof templateSchema>;

export interface TemplateTarget {
  readonly templateId: string;
  readonly name?: string;
  readonly team?: Team;
  readonly tags: readonly string[];
}

export const defaultTag = 'default';
export const baseTemplateName = 'base';

export const isPublished = ({ isPublic = false, name, team }: Template): boolean =>
  isPublic || (name === baseTemplateName && team === undefined);

/** Snapshots of sandboxes have a list of their own. */
export const isSnapshot = ({ builds }: Template): boolean =>
  builds.length > 0 && builds.every(({ sandboxId }) => sandboxId);

/** client/tasks/recipe.ts makes these names. */
export const isTaskTemplate = ({ name = '' }: Template): boolean => /^task-[0-9a-f]{24}$/.test(name);
