/** Harbor's task.toml. Unknown keys are ignored, as Harbor ignores them; what would change a result is refused. */
import { z } from 'zod';
import type { Variables } from '../../domain/process/config.js';
import { type Egress, everywhere } from '../../domain/sandbox/network.js';

const refused = (what: string, isHarmless: (value: unknown) => boolean = () => false) =>
  z
    .unknown()
    .refine((value) => value === undefined || isHarmless(value), `Coppice does not support ${what}`)
    .optional();
const isEmpty = (value: unknown): boolean => Array.isArray(value) && value.length === 0;

/** Harbor takes a number or a truth value in quotes too, and `inf`. */
const truth = z.union(
  [
    z.boolean(),
    z.literal([0, 1]).transform(Boolean),
    z.stringbool({ truthy: ['true', 't', 'yes', 'y', 'on', '1'], falsy: ['false', 'f', 'no', 'n', 'off', '0'] }),
  ],
  'must be true or false',
);
const number = z.union(
  [
    z.number(),
    z.literal(Infinity),
    z
      .string()
      .regex(/^\s*\+?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?\s*$/i)
      .transform(Number),
  ],
  'must be a number',
);
const textOrNone = z
  .string()
  .transform((text) => text || undefined)
  .optional();
const user = z.union([z.string(), z.int().transform(String)], 'must be a name or a uid').optional();
const variables = z.record(z.string(), z.string('must be a string, in quotes')).default({});
const mainService = refused('the services of Compose', (value) => value === 'main');

const megabytesPer: Readonly<Record<string, number>> = { G: 1024, M: 1, K: 1 / 1024 };
const legacySize = z
  .string()
  .trim()
  .toUpperCase()
  .regex(/^(\d+\.?\d*|\.\d+)\s*[GMK]$/, 'must be a size such as "2G" or "512M"')
  .transform((text) => Math.floor(Number.parseFloat(text) * (megabytesPer[text.slice(-1)] ?? 1)))
  .optional();

const networkKeys = {
  network_mode: z.enum(['public', 'no-network', 'allowlist']).optional(),
  allowed_hosts: z
    .array(
      z
        .string()
        .trim()
        .toLowerCase()
        .transform((host) => host.replace(/\.+$/, '')),
    )
    .optional(),
};
type NetworkKeys = z.output<z.ZodObject<typeof networkKeys>> & { readonly allow_internet?: boolean };

const hostsNeedTheirMode = [
  ({ network_mode: mode, allowed_hosts: hosts = [] }: NetworkKeys) => mode === 'allowlist' || hosts.length === 0,
  { path: ['allowed_hosts'], error: 'needs network_mode = "allowlist"' },
] satisfies [unknown, unknown];

const environmentSchema = z
  .object({
    ...networkKeys,
    allow_internet: truth.optional(),
    docker_image: textOrNone,
    build_timeout_sec: number.default(600),
    cpus: number.optional(),
    memory_mb: number.optional(),
    storage_mb: number.optional(),
    memory: legacySize,
    storage: legacySize,
    workdir: textOrNone,
    env: variables,
    healthcheck: z
      .object({
        command: z.string(),
        interval_sec: number.optional(),
        timeout_sec: number.optional(),
        start_period_sec: number.optional(),
        start_interval_sec: number.optional(),
        retries: number.optional(),
      })
      .optional(),
    os: refused('any system but Linux', (value) => String(value).toLowerCase() === 'linux'),
    gpus: refused('GPUs', (value) => number.safeParse(value).data === 0),
    tpu: refused('TPUs'),
    mcp_servers: refused('MCP servers', isEmpty),
    skills_dir: refused('skills'),
  })
  .refine(...hostsNeedTheirMode)
  .refine((it) => (it.memory ?? it.memory_mb) === (it.memory_mb ?? it.memory), {
    path: ['memory'],
    error: 'differs from memory_mb',
  })
  .refine((it) => (it.storage ?? it.storage_mb) === (it.storage_mb ?? it.storage), {
    path: ['storage'],
    error: 'differs from storage_mb',
  });
export type EnvironmentTable = z.output<typeof environmentSchema>;

const artifactSchema = z.union([
  z.string().transform((source) => ({ source, exclude: [] })),
  z.object({ source: z.string(), exclude: z.array(z.string()).default([]), service: z.unknown().optional() }),
]);

export const taskTomlSchema = z.object({
  task: z.object({ name: z.string().optional() }).optional(),
  metadata: z.unknown().optional(),
  steps: refused('tasks of several steps', isEmpty),
  artifacts: z
    .array(artifactSchema.pipe(z.object({ source: z.string(), exclude: z.array(z.string()), service: mainService })))
    .default([]),
  environment: environmentSchema.prefault({}),
  agent: z
    .object({ ...networkKeys, timeout_sec: number.optional(), user })
    .refine(...hostsNeedTheirMode)
    .prefault({}),
  solution: z.object({ env: variables }).prefault({}),
  verifier: z
    .object({
      ...networkKeys,
      timeout_sec: number.default(600),
      user,
      env: variables,
      environment_mode: z.enum(['shared', 'separate']).optional(),
      environment: environmentSchema.optional(),
      collect: z
        .array(z.object({ command: z.string(), timeout_sec: number.default(60), user, service: mainService }))
        .default([]),
    })
    .refine(...hostsNeedTheirMode)
    .refine((it) => it.environment_mode !== 'shared' || !it.environment, {
      path: ['environment_mode'],
      error: 'cannot be "shared" beside [verifier.environment]',
    })
    .prefault({}),
});

/** The rules of the first table that sets any. */
export function egressOf(...tables: readonly NetworkKeys[]): { allowOut: string[]; denyOut: string[] } | undefined {
  const table = tables.find((it) => (it.network_mode ?? it.allow_internet) !== undefined);
  const mode = table?.network_mode ?? (table?.allow_internet === false ? 'no-network' : 'public');
  return mode === 'public'
    ? undefined
    : ({ allowOut: table?.allowed_hosts ?? [], denyOut: [everywhere] } satisfies Egress);
}

export interface VariableSource {
  readonly given: Variables;
  readonly onUnset?: (name: string) => void;
}

/**
 * A value that is all `${NAME}` or `${NAME:-default}` comes from the caller's variables, never from a server's.
 * With `onUnset`, a variable that is not set is no error, and is empty.
 */
export function resolveVariables(
  field: string,
  table: Readonly<Record<string, string>>,
  { given, onUnset }: VariableSource,
): Record<string, string> | undefined {
  const entries = Object.entries(table).map(([key, text]) => {
    const [, name, fallback] = /^\$\{([^}:]+)(?::-(.*))?\}$/.exec(text) ?? [];
    if (name === undefined) return [key, text] as const;
    const value = Object.hasOwn(given, name) ? given[name] : fallback;
    if (value === undefined && !onUnset) {
      throw new Error(`${field}.${key}: set the variable ${name} where you run this`);
    }
    if (value === undefined) onUnset?.(name);
    return [key, value ?? ''] as const;
  });
  return entries.length > 0 ? Object.fromEntries(entries) : undefined;
}
