/** What the API, the build workflow and the hosts say to each other about building a template. */
import { z } from 'zod';
import { idSchema, machineSchema, type Platform, snapshotRefSchema } from '../fleet/machine.js';
import type { Team } from '../teams/names.js';
import { commandDefaultsSchema, type Sealed, sealedSchema } from './template.js';

export { buildLimits, dayMs } from './limits.js';

export const stepTypes = ['RUN', 'COPY', 'ENV', 'ARG', 'WORKDIR', 'USER'] as const;
export type StepType = (typeof stepTypes)[number];

export const uploadSchema = z.object({
  uploadId: z.string().regex(/^\d+-[0-9a-f]+$/),
  parts: z.int(),
  bytes: z.int(),
  sha256: z.string(),
  usedAt: z.number(),
});
export type Upload = z.infer<typeof uploadSchema>;

export interface Step {
  readonly type: StepType;
  /** By position. Commands and variables often hold tokens. */
  readonly args: Sealed;
  readonly upload?: Upload;
  /** Stands for the upload in the cache, where a Dockerfile's COPY takes no notice of times. */
  readonly contentHash?: string;
  readonly force: boolean;
}

/** A guest between two steps. */
export const stageSchema = z.object({
  snapshot: snapshotRefSchema,
  machine: machineSchema,
  defaults: commandDefaultsSchema,
  /** What ARG steps have set: variables that sandboxes do not get. */
  buildArguments: sealedSchema.optional(),
  /** `start` and `ready` commands. */
  launch: sealedSchema.optional(),
  /** Of a finished one: the snapshot from before those ran. */
  beforeLaunch: snapshotRefSchema.optional(),
  /** What its image asks of a Dockerfile that starts from it: SHELL, and ONBUILD, which may read the build context. */
  inherited: z.object({ hasShell: z.boolean(), triggers: z.enum(['none', 'plain', 'copying']) }).optional(),
});
export type Stage = z.infer<typeof stageSchema>;

export type ImageSource =
  /** `credentials` holds a `username` and a `password`. */
  | { readonly kind: 'image'; readonly name: string; readonly credentials?: Sealed }
  | { readonly kind: 'archive'; readonly upload: Upload };

export interface TemplateSource {
  readonly kind: 'template';
  readonly name: string;
  readonly stage: Stage;
  /** A snapshot of a sandbox has processes, and writes that have not reached its disk. */
  readonly isSandbox: boolean;
}

/** A Dockerfile for BuildKit. */
export interface DockerfileSource {
  readonly kind: 'dockerfile';
  /** Holds `text`. */
  readonly dockerfile: Sealed;
  readonly buildArguments: Sealed;
  /** Unpacked over each other, they make the build context. */
  readonly context: readonly { readonly upload: Upload; readonly contentHash: string }[];
  /** Each by the name that the Dockerfile has for it. */
  readonly images: readonly { readonly name: string; readonly source: ImageSource | TemplateSource }[];
}

/** A Compose project. */
export interface StackSource extends Pick<DockerfileSource, 'context' | 'images'> {
  readonly kind: 'stack';
  /** Holds `json`, which is a `StackProject`. */
  readonly project: Sealed;
}

/** Templates that need no image of the user's. */
export const builtInTemplates = ['docker'] as const;

/** A `sandbox` has what E2B's clients count on. A `container` has only what Docker would give it. */
export const guestKinds = ['sandbox', 'container'] as const;
export type GuestKind = (typeof guestKinds)[number];

/** Makes a build's steps mean what they do in a Dockerfile. */
export interface DockerMeaning {
  /** Of the finished template. */
  readonly guest: GuestKind;
  /** False for an image that is taken as it is. */
  readonly hasDockerfile: boolean;
  /** The Dockerfile's `entrypoint`, `cmd` and `volumes`, each as JSON, where BuildKit is not there to read them. */
  readonly runSettings: Sealed;
  /** Makes the image's entry point and command the start command. */
  readonly startsCommands: boolean;
}

export const buildStatuses = ['waiting', 'building', 'ready', 'error'] as const;

export const buildRecordSchema = z.object({
  templateId: idSchema,
  team: z.string().optional(),
  name: z.string(),
  tags: z.array(z.string()),
  buildId: z.uuid(),
  status: z.enum(buildStatuses),
  reason: z.object({ message: z.string(), step: z.string().optional() }).optional(),
  cpuCount: z.int(),
  memoryMb: z.int(),
  minFreeDiskMb: z.int(),
  /** Of the request that started it, to tell a repeat from another. */
  recipeDigest: z.string().optional(),
  createdAt: z.number(),
  updatedAt: z.number(),
});
export type BuildRecord = z.infer<typeof buildRecordSchema>;
export type BuildRef = Pick<BuildRecord, 'templateId' | 'buildId'>;

export const logEntrySchema = z.object({
  at: z.number(),
  level: z.enum(['debug', 'info', 'warn', 'error']),
  message: z.string(),
  step: z.string().optional(),
});
export type LogEntry = z.infer<typeof logEntrySchema>;

export interface BaseRecipe extends Pick<BuildRecord, 'cpuCount' | 'memoryMb' | 'minFreeDiskMb'> {
  readonly source: ImageSource | TemplateSource | DockerfileSource | StackSource | { readonly kind: 'docker' };
  readonly docker?: DockerMeaning;
  /** For an image that names no user or no working directory. */
  readonly fallback: { readonly user: string; readonly workdir: string };
}

export interface BuildInput extends BuildRef {
  readonly team?: Team;
  readonly base: BaseRecipe;
  readonly steps: readonly Step[];
  /** The same build, should a host find that the steps might not give what Docker does. */
  readonly viaBuildKit?: DockerfileSource;
  readonly launch?: Sealed;
  readonly force: boolean;
  readonly timeScale: number;
}

/** Asks for a finished build to be booted on another platform. */
export interface BootRequest extends BuildRef {
  readonly stage: Stage;
  readonly platform: Platform;
}

export interface Finish {
  readonly launch?: Sealed;
  readonly minFreeDiskMb: number;
  /** A Dockerfile's steps run on a machine of the host's choice, so the template gets its size only now. */
  readonly docker?: DockerMeaning & Pick<BuildRecord, 'cpuCount' | 'memoryMb'>;
}

export interface StageCall {
  /** Each has a cache of its own. */
  readonly team?: Team;
  readonly buildId: string;
  /** As E2B names steps: `base`, a number from 1, or `finalize`. */
  readonly step: string;
  /** Take nothing from the cache that another build put there. */
  readonly force: boolean;
}

export const positional = (values: readonly string[]): Record<string, string> => Object.fromEntries(values.entries());
