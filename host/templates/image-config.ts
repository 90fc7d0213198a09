/** What an image says about how it is run, and built upon. */
import { posix } from 'node:path';
import { z } from 'zod';
import type { Stage } from '../../domain/templates/build.js';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import { limits } from '../../domain/limits.js';

const text = z.string().regex(/^[^\0]*$/);
const list = z.array(text).nullish();
const nanoseconds = z.number().min(0).nullish();
const healthcheckSchema = z.object({
  Test: list,
  Interval: nanoseconds,
  Timeout: nanoseconds,
  StartPeriod: nanoseconds,
  Retries: z.int().min(0).nullish(),
});
const configSchema = z.object({
  os: z.string().optional(),
  architecture: z.string().optional(),
  config: z
    .object({
      User: text.nullish(),
      WorkingDir: text.nullish(),
      Env: list,
      Entrypoint: list,
      Cmd: list,
      Shell: list,
      OnBuild: list,
      Volumes: z.record(text, z.unknown()).nullish(),
      Healthcheck: healthcheckSchema.nullish(),
    })
    .nullish(),
});

/** What takes effect only when a container starts. */
export interface RunSettings {
  readonly entrypoint: readonly string[];
  readonly cmd: readonly string[];
  readonly volumes: readonly string[];
  readonly healthcheck: z.infer<typeof healthcheckSchema>;
}

export const noRunSettings: RunSettings = { entrypoint: [], cmd: [], volumes: [], healthcheck: {} };

/** `[""]` is a way to clear that of the base image. */
export const entrypointOf = ({ entrypoint = [] }: Partial<RunSettings>): readonly string[] =>
  entrypoint.length === 1 && entrypoint[0] === '' ? [] : entrypoint;

export interface ImageConfig extends RunSettings {
  /** These two are empty where the image names none. */
  readonly user: string;
  readonly workdir: string;
  readonly environment: Readonly<Record<string, string>>;
  readonly inherited?: Stage['inherited'];
}

function parse(json: Buffer): z.infer<typeof configSchema> {
  try {
    return configSchema.parse(JSON.parse(json.toString()));
  } catch (error) {
    const cause = error instanceof z.ZodError ? z.prettifyError(error) : messageOf(error);
    throw new CoppiceError('BadRequest', `The image's configuration is not valid: ${cause}`);
  }
}

function kindOfTriggers(lines: readonly string[]): 'none' | 'plain' | 'copying' {
  if (lines.length === 0) return 'none';
  return lines.some((line) => /^\s*(COPY|ADD|RUN\s+--)/i.test(line)) ? 'copying' : 'plain';
}

export function readImageConfig(json: Buffer): ImageConfig {
  const { os, architecture, config } = parse(json);
  const platform = `${os || 'linux'}/${architecture || 'amd64'}`.slice(0, 100);
  if (platform !== 'linux/amd64') {
    throw new CoppiceError('Unsupported', `The image is for ${platform}, not linux/amd64`);
  }
  const pairs = (config?.Env ?? []).flatMap((entry): [string, string][] => {
    const equals = entry.indexOf('=');
    return equals > 0 ? [[entry.slice(0, equals), entry.slice(equals + 1)]] : [];
  });
  const runSettings: RunSettings = {
    entrypoint: config?.Entrypoint ?? [],
    cmd: config?.Cmd ?? [],
    volumes: Object.keys(config?.Volumes ?? {}),
    healthcheck: config?.Healthcheck ?? {},
  };
  if (Buffer.byteLength(JSON.stringify(runSettings)) > limits.environmentBytes) {
    const what = 'ENTRYPOINT, CMD, VOLUME and HEALTHCHECK';
    throw new CoppiceError('BadRequest', `${what} may have at most ${limits.environmentBytes} bytes in all`);
  }
  return {
    user: config?.User ?? '',
    workdir: config?.WorkingDir ? posix.resolve('/', config.WorkingDir) : '',
    environment: Object.fromEntries(pairs),
    ...runSettings,
    inherited: {
      hasShell: (config?.Shell ?? ['/bin/sh', '-c']).join(' ') !== '/bin/sh -c',
      triggers: kindOfTriggers(config?.OnBuild ?? []),
    },
  };
}

export const writeImageConfig = (config: ImageConfig): object => ({
  User: config.user,
  WorkingDir: config.workdir,
  Env: Object.entries(config.environment).map(([name, value]) => `${name}=${value}`),
  Entrypoint: config.entrypoint,
  Cmd: config.cmd,
  Volumes: Object.fromEntries(config.volumes.map((path) => [path, {}])),
  Healthcheck: config.healthcheck,
});
