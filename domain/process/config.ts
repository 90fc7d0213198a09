import { homedir } from 'node:os';
import { join, resolve } from 'node:path';
import { z } from 'zod';
import { CoppiceError } from '../errors.js';
import { driverNames, durabilitySchema, hostIdSchema } from '../fleet/machine.js';
import { allowanceSchema } from '../sandbox/network.js';
import { learnSecrets } from './secrets.js';

const numberLike = (pattern: RegExp, what: string, min: number, max: number) => {
  const fault = `must be ${what} from ${min} to ${max}`;
  return z
    .string()
    .trim()
    .regex(pattern, fault)
    .transform(Number)
    .pipe(z.number().min(min, fault).max(max, fault))
    .describe('number');
};
const whole = (min: number, max: number) => numberLike(/^\d+$/, 'a whole number', min, max);
const decimal = (min: number, max: number) => numberLike(/^\d*\.?\d+$/, 'a number', min, max);
const yesOrNo = z.stringbool('must be true or false').describe('boolean');
const webUrl = z.url({ protocol: /^https?$/, error: 'must be a URL that starts with http:// or https://' });
/** These are shown in logs, in answers and in `ps`, and no login in them would be used. */
const withoutLogin = <Schema extends z.ZodType<string>>(schema: Schema, login = /@/): Schema =>
  schema.refine((text) => !login.test(text), 'must not hold a user name or a password');
const listOf = (entry: z.ZodType, what: string) =>
  z
    .string()
    .refine(
      (list) => list.split(',').every((text) => entry.safeParse(text).success),
      `must be ${what}, parted by commas`,
    )
    .describe('list');
const path = z
  .string()
  .transform((text) => resolve(text))
  .describe('path');

const secret = z.string().min(32, 'must have 32 characters or more').optional();
const allowances = listOf(allowanceSchema, 'IPv4 addresses or ranges, each with a port if need be').optional();

/** Each key is also a variable: `dataDir` is COPPICE_DATA_DIR. docs/configuration.md explains them. */
const configSchema = z.object({
  port: whole(1, 65000).default(8400),
  listen: z.string().default('127.0.0.1'),
  domain: z
    .string()
    .regex(/^[a-z0-9.-]+(:\d+)?$/, 'must be a host name, with a port if need be')
    .optional(),
  tlsPort: whole(1, 65535).default(443),
  tlsCertFile: path.optional(),
  tlsKeyFile: path.optional(),
  monitorPort: whole(1, 65000).optional(),
  tracesUrl: withoutLogin(webUrl).optional(),
  tracesShare: decimal(0, 1).default(1),
  dataDir: path,
  cacheDir: path,
  apiKey: z
    .string()
    .regex(/^e2b_[0-9a-f]{16,}(,e2b_[0-9a-f]{16,})*$/, 'must be e2b_ and 16 or more hex digits; commas part several')
    .describe('list')
    .optional(),
  secret,
  oldSecret: secret,
  nextSecret: secret,
  webhookAllow: allowances,

  temporalAddress: withoutLogin(z.string()).optional(),
  temporalNamespace: z.string().default('default'),
  temporalTls: yesOrNo.optional(),
  temporalCaFile: path.optional(),
  temporalCertFile: path.optional(),
  temporalKeyFile: path.optional(),
  temporalCli: path.optional(),
  temporalApiKey: z.string().optional(),
  temporalUiUrl: webUrl.optional(),

  store: withoutLogin(z.string(), /:\/\/[^/]*(:.*)?@/)
    .describe('path')
    .optional(),
  s3Endpoint: withoutLogin(webUrl).optional(),
  s3CreateBucket: yesOrNo.optional(),
  s3Region: z.string().optional(),

  hosts: whole(1, 16).default(1),
  hostId: hostIdSchema.optional(),
  hostPort: whole(1, 65535).optional(),
  hostUrl: withoutLogin(webUrl).optional(),
  vmm: z.enum(['auto', ...driverNames]).default('auto'),
  firecracker: path.optional(),
  kernel: path.optional(),
  hostMemoryMb: whole(1, 1 << 26).optional(),
  overcommit: decimal(1, 1000).default(4),
  spareVms: whole(0, 64).default(2),
  inPlaceMb: whole(0, 1024).default(128),
  standbyVmms: whole(0, 256).default(32),
  cacheMb: whole(16, 1 << 30).default(20480),
  volumeCacheMb: whole(0, 1 << 30).default(20480),
  vmDiskMbPerSecond: decimal(0, 1 << 20).optional(),
  vmDiskOpsPerSecond: whole(0, 1 << 30).optional(),
  vmNetworkMbPerSecond: decimal(0, 1 << 20).optional(),
  baseMemoryMb: whole(128, 1 << 20).default(512),
  baseCpus: whole(1, 32).optional(),

  networkOutbound: yesOrNo.default(true),
  networkAllow: allowances,
  networkDns: listOf(z.union([z.ipv4(), z.ipv6()]), 'IP addresses').optional(),
  networkSlots: whole(0, 1024).default(16),

  imageMap: z.string().optional(),
  buildMemoryMb: whole(256, 1 << 20).default(4096),
  buildCpus: whole(1, 32).optional(),

  guestCaFile: path.optional(),
  guestProxy: webUrl.optional(),
  guestNoProxy: listOf(z.string().regex(/^[\w.:*/[\]-]+$/), 'host names or addresses').optional(),
  guestAptProxy: webUrl.optional(),
  guestPipIndex: webUrl.optional(),
  guestNpmRegistry: webUrl.optional(),
  guestGoProxy: webUrl.optional(),
  guestRegistries: listOf(z.string().regex(/^[\w.-]+(:\d+)?$/), 'host names, each with a port if need be').default(
    'docker.io,ghcr.io,quay.io,gcr.io,registry.k8s.io,public.ecr.aws,mcr.microsoft.com,nvcr.io',
  ),
  guestImageCacheMb: whole(0, 1 << 30).default(10240),

  wait: durabilitySchema.default('held'),
  checkpointSeconds: whole(0, 86400).default(0),
  queueSeconds: decimal(0, 50).default(10),
  leaseSeconds: decimal(2, 600).default(8),
  diskWaitSeconds: decimal(0, 86400).default(120),
  drainSeconds: whole(0, 86400).default(0),
  gcGraceSeconds: decimal(0, 86400).default(600),
  keepRolloutsDays: decimal(0, 36500).optional(),
  keepLineageDays: decimal(0, 36500).optional(),
  keepTaskTemplatesDays: decimal(0, 36500).optional(),
  chatOnHosts: yesOrNo.optional(),
  timeScale: decimal(1, 100).default(1),
  logLevel: z.enum(['debug', 'info', 'warn', 'error']).default('info'),
  crashPoints: path.optional(),
});

export type Config = z.infer<typeof configSchema>;
export type Variables = Readonly<Record<string, string | undefined>>;

export const variableFor = (key: string): string => `COPPICE_${key.replace(/[A-Z]/g, '_$&').toUpperCase()}`;

export const configKeys = Object.keys(configSchema.shape) as (keyof Config)[];

/** What a file may give for a setting, besides the text of its variable. */
export function kindOf(key: keyof Config): 'number' | 'boolean' | 'list' | 'path' | 'text' {
  const schema: z.ZodType = configSchema.shape[key];
  const inner = schema instanceof z.ZodOptional || schema instanceof z.ZodDefault ? schema.unwrap() : schema;
  return (z.globalRegistry.get(inner)?.description ?? 'text') as ReturnType<typeof kindOf>;
}

/** `nameOf` says where a bad value came from. From here on, logs hide the secrets among the settings. */
export function readConfig(variables: Variables, nameOf = variableFor): Config {
  const given = (name: string): string | undefined => (variables[name] === '' ? undefined : variables[name]);
  const raw = Object.fromEntries(configKeys.map((key) => [key, given(variableFor(key))]));
  raw.dataDir ??= join(given('XDG_DATA_HOME') ?? join(homedir(), '.local/share'), 'coppice');
  raw.cacheDir ??= join(given('XDG_CACHE_HOME') ?? join(homedir(), '.cache'), 'coppice');
  const parsed = configSchema.safeParse(raw);
  if (parsed.success) {
    learnSecrets(variables);
    return parsed.data;
  }
  const faults = parsed.error.issues.map((issue) => `${nameOf(String(issue.path[0]))}: ${issue.message}`);
  throw new CoppiceError('BadRequest', `Bad setting. ${faults.join('; ')}`);
}

/** The inverse of `readConfig`, for child processes. */
export function toVariables(config: Config): Record<string, string> {
  return Object.fromEntries(
    Object.entries<string | number | boolean | undefined>(config).flatMap(([key, value]) =>
      value === undefined ? [] : [[variableFor(key), String(value)]],
    ),
  );
}

export function required<Key extends keyof Config>(config: Config, key: Key): NonNullable<Config[Key]> {
  const value = config[key];
  if (value === undefined) throw new CoppiceError('BadRequest', `${variableFor(key)} must be set`);
  return value;
}

/** Any URL counts, so that one of another scheme is refused and not taken for a folder. */
export const isBucket = ({ store }: Config): boolean => store?.includes('://') ?? false;

export const leaseMsOf = (config: Config): number => config.leaseSeconds * 1000 * config.timeScale;
