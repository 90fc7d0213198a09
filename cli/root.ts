import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync } from 'node:fs';
import { homedir } from 'node:os';
import { join } from 'node:path';
import { ignore } from '../domain/async.js';
import { type Config, toVariables, type Variables } from '../domain/process/config.js';
import { withoutSecrets } from '../domain/process/secrets.js';
import { findOnPath } from '../host/find-on-path.js';
import { findFirecracker } from '../host/vmm/choose.js';
import { findTemporal } from '../infra/setup/programs.js';
import { networkVariables, throughSudo } from '../infra/setup/sudo.js';

const isHandedOver = /^((COPPICE|AWS|OTEL)_.*|REGISTRY_AUTH_FILE|JOURNAL_STREAM)$/;

/** sudo gives root's own home, where the AWS SDK would not find these. */
function awsFiles(): Variables {
  const paths = Object.entries({ AWS_CONFIG_FILE: 'config', AWS_SHARED_CREDENTIALS_FILE: 'credentials' }).map(
    ([variable, name]) => [variable, join(homedir(), '.aws', name)] as const,
  );
  return Object.fromEntries(paths.filter(([, path]) => existsSync(path)));
}

/** Runs Node with these arguments as root, with the same settings, and exits as it does. */
export async function rerunAsRoot(config: Config, args: readonly string[]): Promise<never> {
  if (!findOnPath('sudo')) {
    throw new Error('Running VMs needs root, for FUSE mounts and namespaces; sudo is not installed.');
  }
  const found = { temporalCli: findTemporal(config), firecracker: findFirecracker(config) };
  const variables = {
    ...awsFiles(),
    ...networkVariables(),
    ...Object.fromEntries(Object.entries(process.env).filter(([name]) => isHandedOver.test(name))),
    ...toVariables({ ...config, ...found }),
  };
  console.error('==> Continuing as root, which VMs need');
  const status = await throughSudo([process.execPath, ...args], variables, async ([sudo, ...rest]) => {
    const child = spawn(sudo, rest, { env: withoutSecrets(process.env), stdio: 'inherit' });
    // The terminal sends Ctrl-C to both.
    process.on('SIGINT', ignore).on('SIGTERM', () => child.kill('SIGTERM'));
    return ((await once(child, 'exit')) as [number | null])[0];
  });
  process.exit(status ?? 1);
}
