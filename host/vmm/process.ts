import { type ChildProcess, spawn } from 'node:child_process';
import { closeSync, constants, existsSync, openSync, readFileSync, writeFileSync, writeSync } from 'node:fs';
import { Socket } from 'node:net';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { ignore } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { connectInJail, jailOf } from './jail.js';

const logName = 'log';
const lastWordsBytes = 1500;
/** A guest can make its VMM talk without end. Past this, nobody listens. */
const maxHeardBytes = 16 << 20;
/** What QEMU says at every start. */
const harmlessLines = /^.*vmdescription.*\n/gm;

function writeLog(folder: string, text: string): void {
  try {
    // Without O_CREAT, since the folder may be being removed.
    const log = openSync(join(folder, logName), constants.O_WRONLY | constants.O_TRUNC);
    writeSync(log, text);
    closeSync(log);
  } catch {
    return;
  }
}

/** Starts a VMM that outlives this process. The end of what it says is kept in its folder. */
export function startVmm(folder: string, command: readonly string[], variables: NodeJS.ProcessEnv = {}): ChildProcess {
  writeFileSync(join(folder, logName), '', { mode: 0o600 });
  const [program = '', ...args] = command;
  const child = spawn(program, args, {
    cwd: folder,
    detached: true,
    env: variables,
    stdio: ['ignore', 'pipe', 'pipe'],
  });
  let [tail, heardBytes] = ['', 0];
  let saving: NodeJS.Timeout | undefined;
  const save = (): void => {
    saving = undefined;
    writeLog(folder, tail);
  };
  for (const stream of [child.stdout, child.stderr].filter((pipe) => pipe instanceof Socket)) {
    stream.on('error', ignore).unref();
    stream.on('data', (data: Buffer) => {
      tail = (tail + data.toString('utf8', Math.max(0, data.length - 2 * lastWordsBytes))).slice(-2 * lastWordsBytes);
      saving ??= setTimeout(save, 10).unref();
      if ((heardBytes += data.length) > maxHeardBytes) stream.destroy();
    });
  }
  // QEMU exits with 0 when it is asked to. Only on this stream can the guest not say so in its place.
  const asked = { toEnd: false };
  child.stderr.on('data', (data: Buffer) => (asked.toEnd ||= data.includes('terminating on signal')));
  child.on('error', ignore).unref();
  child.once('close', (status, signal) => {
    if (signal || asked.toEnd) tail += `The VMM was ended by ${signal ?? 'a signal'}.`;
    else tail += status ? `The VMM exited with ${status}.` : 'The guest shut down, rebooted or panicked.';
    save();
  });
  return child;
}

export function lastWordsOf(folder: string): string {
  const path = join(folder, logName);
  return existsSync(path) ? readFileSync(path, 'utf8').replace(harmlessLines, '').slice(-lastWordsBytes).trim() : '';
}

export async function awaitSocket(child: ChildProcess, folder: string, name: string, waitMs: number): Promise<Socket> {
  for (const deadline = performance.now() + waitMs; ; await sleep(2)) {
    const socket = existsSync(join(jailOf(folder), name)) && (await connectInJail(folder, name).catch(ignore));
    if (socket) return socket;
    const hasExited = child.pid === undefined || child.exitCode !== null || child.signalCode !== null;
    if (hasExited || performance.now() > deadline) {
      throw new CoppiceError('VmFailed', `The VMM ${hasExited ? 'exited' : 'hung'} at its start`);
    }
  }
}
