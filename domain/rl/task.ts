/** A task as the server knows it. Clients make these from Harbor's folders and from JSON Lines. */
import { z } from 'zod';
import { jsonBytes } from '../json.js';
import { limits } from '../limits.js';
import { egressSchema } from '../sandbox/network.js';
import { headerRulesSchema } from '../secrets/header-rules.js';
import { serviceNameSchema } from '../templates/stack.js';
import { sealedSchema } from '../templates/template.js';
import { taskMountsSchema } from '../volumes/volume.js';
import { rlLimits } from './limits.js';
import { metadataBytes, storableMetadata } from './task-metadata.js';

export const defaultVerifierSeconds = 600;
export const defaultBuildSeconds = 600;

export const textSchema = (maxBytes: number) =>
  z
    .string()
    .refine((text) => !text.includes('\0'), 'may not hold a NUL byte')
    .refine((text) => Buffer.byteLength(text) <= maxBytes, `may have at most ${maxBytes} bytes`);

export const commandSchema = textSchema(rlLimits.commandBytes);
export const secondsSchema = z.number().positive().max(rlLimits.seconds);
export const taskIdSchema = z.string().regex(/^[0-9a-f]{20}$/, 'must be the id that POST /coppice/v1/tasks gave');
const fileHashSchema = z.string().regex(/^[0-9a-f]{64}$/, 'must be the id that POST /coppice/v1/task-files gave');

const nameSchema = textSchema(400).min(1);
const userSchema = z.string().regex(/^[^:\s\0]{1,64}$/, 'must be a name or a uid');
export const pathSchema = textSchema(1024).regex(/^\/(?!(.*\/)?\.\.(\/|$))/s, 'must be an absolute path with no ..');

const variablesSchema = z
  .record(
    z.string().regex(/^[^=\0]+$/, 'a name may not be empty, or hold = or NUL'),
    textSchema(limits.environmentBytes),
  )
  .refine((map) => jsonBytes(map) <= limits.environmentBytes, {
    error: `may have at most ${limits.environmentBytes} bytes`,
  });

const metadataSchema = z
  .unknown()
  .refine((value) => jsonBytes(value ?? null) <= metadataBytes, `may have at most ${metadataBytes} bytes`);

const healthcheckSchema = z.strictObject({
  command: commandSchema,
  intervalSeconds: z.number().min(0).max(3600).default(5),
  timeoutSeconds: secondsSchema.default(30),
  startPeriodSeconds: z.number().min(0).max(86400).default(0),
  startIntervalSeconds: z.number().min(0).max(3600).default(5),
  retries: z.int().min(0).max(1000).default(3),
});

/** Of a stack. By default, its main one. */
const service = serviceNameSchema.optional();
const artifactSchema = z.strictObject({
  path: pathSchema,
  exclude: z.array(textSchema(256)).max(64).default([]),
  service,
});
const instruction = textSchema(rlLimits.instructionBytes);

/** `variables` is plain in a request, and sealed from then on. */
function taskWith<Variables extends z.ZodType>(variables: Variables) {
  const env = variables.optional();
  /** Absent means all of the public internet. */
  const network = egressSchema.optional();
  const environment = z.strictObject({
    template: nameSchema,
    /** For a rollout that finds the template's build deferred, and for the start of a stack. By default, 600. */
    buildTimeoutSeconds: secondsSchema.optional(),
    workdir: pathSchema.optional(),
    env,
    network,
    /** Put in the working directory. */
    files: fileHashSchema.optional(),
    setup: commandSchema.optional(),
    setupTimeoutSeconds: secondsSchema.default(3600),
    healthcheck: healthcheckSchema.optional(),
    volumes: taskMountsSchema.optional(),
  });
  const collect = z.strictObject({
    command: commandSchema,
    timeoutSeconds: secondsSchema,
    user: userSchema.optional(),
    service,
  });
  const work = {
    agent: z
      .strictObject({ user: userSchema.optional(), timeoutSeconds: secondsSchema.optional(), network })
      .prefault({}),
    /** `files` go to /solution. */
    solution: z.strictObject({ command: commandSchema, files: fileHashSchema.optional(), env }).optional(),
    verifier: z.strictObject({
      command: commandSchema,
      /** They go to /tests. */
      files: fileHashSchema.optional(),
      /** With no reward file, the exit code decides: 1 for success, else 0. */
      scoresExitCode: z.boolean().default(false),
      user: userSchema.optional(),
      timeoutSeconds: secondsSchema.default(defaultVerifierSeconds),
      env,
      network,
      collect: z.array(collect).max(32).default([]),
      /** Makes the verifier a separate one, which gets only `artifacts` and /logs/artifacts. */
      environment: environment.optional(),
      artifacts: z.array(artifactSchema).max(64).default([]),
    }),
  };
  const subtask = z.strictObject({
    name: nameSchema,
    instruction,
    ...environment.pick({ files: true, setup: true, setupTimeoutSeconds: true, healthcheck: true }).shape,
    ...work,
    /** No subtask follows unless each of these rewards is at least so high. */
    minRewards: z.record(textSchema(200), z.number()).optional(),
  });
  const mcpServer = z.discriminatedUnion('transport', [
    z.strictObject({
      name: nameSchema,
      transport: z.enum(['sse', 'streamable-http']),
      url: z.url({ protocol: /^https?$/, error: 'must be an http or https URL' }).max(2000),
      headers: env,
    }),
    z.strictObject({
      name: nameSchema,
      transport: z.literal('stdio'),
      command: textSchema(1024).min(1),
      args: z.array(textSchema(4096)).max(64).default([]),
    }),
  ]);
  return z.strictObject({
    name: nameSchema,
    instruction,
    /** The user's own. Trajectories and sequences carry it. */
    metadata: metadataSchema.optional(),
    environment,
    ...work,
    mcpServers: z.array(mcpServer).max(rlLimits.mcp.servers).optional(),
    /** In the guest. Each folder in it that has a SKILL.md is a skill. */
    skillsDir: pathSchema.optional(),
    /** They take the place of `instruction`, `agent`, `solution` and `verifier`. A stored task has its first one's there. */
    subtasks: z.array(subtask).min(1).max(rlLimits.subtasks).optional(),
    /** How the subtasks' rewards make the episode's. By default, `mean`. */
    rewardStrategy: z.enum(['mean', 'final']).optional(),
  });
}

export const taskRequestSchema = taskWith(variablesSchema)
  .extend({ headerRules: headerRulesSchema.optional().describe("As E2B's network.rules, for every phase") })
  .partial({ instruction: true, verifier: true })
  .superRefine((task, context) => {
    const addFault = (field: string, message: string) => context.addIssue({ code: 'custom', path: [field], message });
    for (const field of ['instruction', 'verifier', 'solution'] as const) {
      if (task.subtasks && task[field] !== undefined) addFault(field, 'belongs in each of the subtasks');
      if (!task.subtasks && task[field] === undefined && field !== 'solution') addFault(field, 'is required');
    }
    // An episode carries these from run to run.
    const carried = task.subtasks?.map(({ agent, verifier, minRewards }) => [
      agent.network,
      verifier.network,
      verifier.environment?.network,
      minRewards,
    ]);
    if (jsonBytes(carried ?? []) > rlLimits.subtaskRulesBytes) {
      addFault(
        'subtasks',
        `their network rules and minRewards may have at most ${rlLimits.subtaskRulesBytes} bytes in all`,
      );
    }
  });
export type TaskRequest = z.input<typeof taskRequestSchema>;
export type SubtaskRequest = NonNullable<TaskRequest['subtasks']>[number];

const sealedTaskSchema = taskWith(sealedSchema);
export const taskSchema = sealedTaskSchema.extend({
  team: z.string().optional(),
  headerRules: sealedSchema.optional(),
  /** `correctedFiles` go to /tests last, so they lie over `files` or over the tests that an image has there. */
  verifier: sealedTaskSchema.shape.verifier.extend({ correctedFiles: fileHashSchema.optional() }),
});
export type Task = z.infer<typeof taskSchema>;
export type Environment = Task['environment'];
export type Artifact = z.infer<typeof artifactSchema>;

/** One line of a JSON Lines file. It holds no variables, so it may travel in a history. */
export const lightTaskSchema = z.strictObject({
  /** The user's own. Whatever it is, the task is taken. */
  metadata: z.unknown().optional(),
  id: z.union([nameSchema, z.int().transform(String)], 'must be a text or a whole number'),
  template: nameSchema.default('base'),
  instruction,
  setup: commandSchema.optional(),
  verify: commandSchema.regex(/\S/, 'may not be empty'),
  solution: commandSchema.optional(),
  volumes: taskMountsSchema.optional(),
});
export type LightTask = z.input<typeof lightTaskSchema>;

export const requestOfLightTask = (task: z.output<typeof lightTaskSchema>) =>
  ({
    name: task.id,
    instruction: task.instruction,
    metadata: storableMetadata(task.metadata).metadata,
    environment: { template: task.template, setup: task.setup, volumes: task.volumes },
    solution: task.solution === undefined ? undefined : { command: task.solution },
    verifier: { command: task.verify, scoresExitCode: true },
  }) satisfies TaskRequest;
