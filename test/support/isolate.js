import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { rerunAsRoot } from '../../dist/cli/root.js';
import { readConfig } from '../../dist/domain/process/config.js';
import { isRoot } from '../../dist/infra/setup/steps.js';

/** Starts this script again under sudo, unless it is root already. */
export async function becomeRoot() {
  if (!isRoot()) await rerunAsRoot(readConfig(process.env), [...process.execArgv, ...process.argv.slice(1)]);
}

/** Runs a command with only a loopback interface and with mounts of its own, and returns its exit status. */
export async function runIsolated(command, variables = {}, stdio = 'inherit') {
  const script = 'ip link set lo up && exec "$@"';
  const env = { ...process.env, PATH: `${process.env.PATH}:/usr/sbin:/sbin`, TEST_IS_ISOLATED: '1', ...variables };
  const child = spawn('unshare', ['--net', '--mount', 'sh', '-c', script, 'sh', ...command], { env, stdio });
  const [status] = await once(child, 'exit');
  return status ?? 1;
}

/** For tests that make interfaces or mounts, which must never be the machine's own. */
export function requireIsolation() {
  const hasRoute = readFileSync('/proc/net/route', 'utf8')
    .split('\n')
    .some((line) => line.split('\t')[1] === '00000000');
  if (!process.env.TEST_IS_ISOLATED || hasRoute) {
    throw new Error('Run this through `npm test -- <file>`, which isolates it');
  }
}
