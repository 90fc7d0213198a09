import { rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import type { Variables } from '../../domain/process/config.js';
import { randomId } from '../../domain/keys.js';
import { quoted } from '../../domain/shell-words.js';

const isNetworkSetting = /^((https?|all|no)_proxy|SSL_CERT_(FILE|DIR)|NODE_EXTRA_CA_CERTS)$/i;

/** What a program needs to reach the internet from here. A proxy's URL may hold a password. */
export const networkVariables = (): Variables =>
  Object.fromEntries(Object.entries(process.env).filter(([name]) => isNetworkSetting.test(name)));

/**
 * Gives `use` a command line that runs `command` as root, with these variables. sudo logs the value of each variable
 * that it is told to keep, so they go in a private file, which is deleted before the command starts.
 */
export async function throughSudo<Value>(
  command: readonly string[],
  variables: Variables,
  use: (commandLine: readonly [string, ...string[]]) => Promise<Value>,
): Promise<Value> {
  const file = join(tmpdir(), `coppice-variables-${randomId()}`);
  const lines = Object.entries(variables).flatMap(([name, value]) =>
    value !== undefined && /^[A-Za-z_]\w*$/.test(name) ? `export ${name}=${quoted(value)}\n` : [],
  );
  writeFileSync(file, lines.join(''), { mode: 0o600, flag: 'wx' });
  try {
    return await use(['sudo', 'sh', '-c', '. "$0" && rm -f "$0" && exec "$@"', file, ...command]);
  } finally {
    rmSync(file, { force: true });
  }
}
