/** What an image says about how it is run, and built upon. */
import { posix } from 'node:path';
import { z } from 'zod';
import type { Stage } from '../../domain/build.js';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import { limits } from '../../domain/limits.js';

const text = z.string().regex(/^[^\0]*$/);
const list = z.array(text).nullish();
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
    })
    .nullish(),
});

export interface ImageCommands {
  readonly entrypoint: readonly string[];
  readonly cmd: readonly string[];
}

export interface ImageConfig extends ImageCommands {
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

export function readImageConfig(json: Buffer): ImageConfig {
  const { os, architecture, config } = parse(json);
  const platform = `${os || 'linux'}/${architecture || 'amd64'}`.slice(0, 100);
  if (platform !== 'linux/amd64')
    throw new CoppiceError('Unsupported', `The image is for ${platform}, not linux/amd64`);
  const pairs = (config?.Env ?? []).flatMap((entry): [string, string][] => {
    const equals = entry.indexOf('=');
    return equals > 0 ? [[entry.slice(0, equals), entry.slice(equals + 1)]] : [];
  });
  const [entrypoint, cmd, triggers] = [config?.Entrypoint ?? [], config?.Cmd ?? [], config?.OnBuild ?? []];
  if (Buffer.byteLength(JSON.stringify([entrypoint, cmd])) > limits.environmentBytes) {
    throw new CoppiceError('BadRequest', `ENTRYPOINT and CMD may have at most ${limits.environmentBytes} bytes`);
  }
  const readsContext = triggers.some((line) => /^\s*(COPY|ADD|RUN\s+--)/i.test(line));
  return {
    user: config?.User ?? '',
    workdir: config?.WorkingDir ? posix.resolve('/', config.WorkingDir) : '',
    environment: Object.fromEntries(pairs),
    entrypoint,
    cmd,
    inherited: {
      hasShell: (config?.Shell ?? ['/bin/sh', '-c']).join(' ') !== '/bin/sh -c',
      triggers: readsContext ? 'copying' : triggers.length > 0 ? 'plain' : 'none',
    },
  };
}

export const writeImageConfig = ({ user, workdir, environment, entrypoint, cmd }: ImageConfig): object => ({
  User: user,
  WorkingDir: workdir,
  Env: Object.entries(environment).map(([name, value]) => `${name}=${value}`),
  Entrypoint: entrypoint,
  Cmd: cmd,
});
