/** The one place where a `sandbox` workflow's input and start options are put together. */
import type { Machine, SnapshotRef } from '../fleet/machine.js';
import type { Build, CommandDefaults, Template } from '../templates/template.js';
import { sandboxWorkflowId, workflowTaskMs } from '../temporal/names.js';
import type { Mount } from '../volumes/mount.js';
import { interpreterPortOf } from './interpreter.js';
import { firstStatus, type SandboxInput, type SandboxRecord, type SandboxSpec } from './sandbox.js';
import { presentationOf } from './visibility.js';

/** What the sandboxes of one build of a template have in common. */
export interface Image {
  readonly templateId: string;
  readonly templateName?: string;
  readonly machine: Machine;
  readonly defaults: CommandDefaults;
  /** Not the template's, but those of the request or the task. */
  readonly mounts?: readonly Mount[];
  readonly interpreterPort?: number;
}

/** What a sandbox starts from: a template's build, or a checkpoint of another sandbox. */
export interface SandboxOrigin {
  readonly image: Image;
  readonly snapshot: SnapshotRef;
  /** The template is a snapshot of a sandbox, so it gets no spares. */
  readonly isFromSnapshot?: boolean;
  /** Whose checkpoint it is. The new sandbox is then a fork of that one, and is placed like one. */
  readonly parent?: Pick<SandboxSpec, 'sandboxId' | 'rootId'>;
}

/** `variables` are the build's own, unsealed. */
export function originOfBuild(
  { templateId, name }: Template,
  build: Build,
  variables: Readonly<Record<string, string>>,
  mounts?: readonly Mount[],
): SandboxOrigin {
  const { machine, defaults } = build;
  return {
    image: { templateId, templateName: name, machine, defaults, mounts, interpreterPort: interpreterPortOf(variables) },
    snapshot: build.snapshot,
    isFromSnapshot: build.sandboxId !== undefined,
  };
}

/** What whoever starts a sandbox chooses. The rest follows from its origin. */
interface Choices extends Pick<
  SandboxInput,
  'pacing' | 'timeoutMs' | 'retentionSeconds' | 'egress' | 'enrolment' | 'waitsForQuota' | 'onlyOn'
> {
  readonly spec: Omit<SandboxSpec, keyof Image | 'rootId' | 'parentId' | 'origin' | 'createdAt'>;
  /** In place of the image's. */
  readonly environment?: CommandDefaults['environment'];
}

export function sandboxInputOf(origin: SandboxOrigin, { spec, environment, ...choices }: Choices): SandboxInput {
  const { image, snapshot, isFromSnapshot, parent } = origin;
  const { interpreterPort } = image;
  return {
    ...choices,
    spec: {
      ...spec,
      rootId: parent?.rootId ?? spec.sandboxId,
      parentId: parent?.sandboxId,
      origin: snapshot,
      templateId: image.templateId,
      templateName: image.templateName,
      machine: image.machine,
      mounts: image.mounts,
      ingress: interpreterPort === undefined ? spec.ingress : { ...spec.ingress, interpreterPort },
      createdAt: Date.now(),
    },
    defaults: { ...image.defaults, environment: environment ?? image.defaults.environment },
    isFromSnapshot,
  };
}

/** A fork's child chooses nothing but its timeout. It is born with the record that `recordOfChild` gives. */
export function childInputOf(parent: SandboxInput, child: SandboxRecord, timeoutMs: number): SandboxInput {
  return { ...child, defaults: parent.defaults, pacing: parent.pacing, timeoutMs };
}

/** For a client's start and a workflow's alike. */
export function startOptionsOf(input: SandboxInput) {
  const record = { spec: input.spec, status: input.status ?? firstStatus(input) };
  return {
    ...presentationOf(record, Date.now()),
    workflowId: sandboxWorkflowId(input.spec.sandboxId),
    args: [input] as [SandboxInput],
    workflowTaskTimeout: workflowTaskMs(input.pacing.timeScale),
  };
}
