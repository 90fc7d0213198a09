import { randomBytes } from 'node:crypto';
import { existsSync, linkSync, mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { z } from 'zod';
import type { Config } from '../domain/process/config.js';
import { errnoOf, messageOf } from '../domain/errors.js';

const secretsSchema = z.object({ format: z.literal(1), apiKey: z.string(), secret: z.string() });

/** Made once for a data folder, by whichever command first needs them. */
export function withLocalSecrets(config: Config): Config {
  const path = join(config.dataDir, 'secrets.json');
  if (config.apiKey !== undefined && config.secret !== undefined) return config;
  if (!existsSync(path)) {
    mkdirSync(config.dataDir, { recursive: true, mode: 0o700 });
    const made = {
      format: 1,
      apiKey: `e2b_${randomBytes(20).toString('hex')}`,
      secret: randomBytes(32).toString('hex'),
    };
    const temporary = `${path}.${process.pid}`;
    writeFileSync(temporary, JSON.stringify(made), { mode: 0o600, flush: true });
    try {
      linkSync(temporary, path);
    } catch (error) {
      if (errnoOf(error) !== 'EEXIST') throw error;
    } finally {
      rmSync(temporary);
    }
  }
  try {
    const { apiKey, secret } = secretsSchema.parse(JSON.parse(readFileSync(path, 'utf8')));
    return { ...config, apiKey: config.apiKey ?? apiKey, secret: config.secret ?? secret };
  } catch (error) {
    throw new Error(`Cannot read ${path}: ${errnoOf(error) ? messageOf(error) : 'it is damaged'}`, { cause: error });
  }
}

const portFile = (config: Config): string => join(config.dataDir, 'port');

export function rememberPort(config: Config): void {
  writeFileSync(portFile(config), String(config.port), { mode: 0o644 });
}

/** The port of the last `up` on this data folder, so that other commands need not be told again. */
export const rememberedPort = (config: Config): number | undefined =>
  existsSync(portFile(config)) ? Number(readFileSync(portFile(config), 'utf8')) || undefined : undefined;

export const reachableAddress = ({ listen }: Config): string => (listen === '0.0.0.0' ? '127.0.0.1' : listen);
export const apiUrlOf = (config: Config): string => `http://${reachableAddress(config)}:${config.port}`;

export function sdkExports(config: Config): string {
  const variables = {
    E2B_API_URL: apiUrlOf(config),
    E2B_SANDBOX_URL: apiUrlOf(config),
    E2B_VOLUME_API_URL: apiUrlOf(config),
    // So that nothing the SDK builds from its domain can point at E2B's cloud.
    E2B_DOMAIN: config.domain ?? `localhost:${config.port}`,
    E2B_API_KEY: config.apiKey?.split(',')[0] ?? '',
  };
  const quote = (value: string): string => (/^[\w:/.-]*$/.test(value) ? value : `'${value.replaceAll("'", "'\\''")}'`);
  return Object.entries(variables)
    .map(([name, value]) => `export ${name}=${quote(value)}`)
    .join('\n');
}
