import { type ChildProcess, spawn } from 'node:child_process';
import { closeSync, existsSync, openSync, readFileSync } from 'node:fs';
import type { Socket } from 'node:net';
import { constants } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { ignore } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { guestFaults } from '../../domain/sandbox/faults.js';
import { pidOfVm } from '../../storage/vm-process.js';
import { connectInJail, jailOf } from './jail.js';

const lastWordsBytes = 1500;
/** Its sockets close a moment before it has exited. */
const exitNoticeMs = 100;
const maxEndingWaitMs = 2000;
/** What QEMU says at every start. */
const harmlessLines = /^.*vmdescription.*\n/gm;

/**
 * Runs a command of the jail's. Nothing ties the VMM to this process: the child is its witness (native/jail/witness.c),
 * which keeps its last words in its folder and exits after it.
 */
export function startVmm(folder: string, command: readonly string[], variables: NodeJS.ProcessEnv = {}): ChildProcess {
  const [program = '', ...args] = command;
  const tails: number[] = [];
  try {
    for (const name of ['log', 'errors']) tails.push(openSync(join(folder, name), 'w', 0o600));
    const child = spawn(program, args, { cwd: folder, detached: true, env: variables, stdio: ['ignore', ...tails] });
    child.on('error', ignore).unref();
    return child;
  } finally {
    for (const file of tails) closeSync(file);
  }
}

function readNote(folder: string, name: string): string | undefined {
  try {
    return readFileSync(join(folder, name), 'utf8');
  } catch {
    return undefined;
  }
}

function describeEnding(ending: string, errors: string): string {
  const [kind, number] = ending.split(' ');
  if (kind === 'signal') {
    const name = Object.entries(constants.signals).find(([, value]) => value === Number(number))?.[0];
    return `The VMM was ended by ${name ?? ending}.`;
  }
  if (kind !== 'status') return '';
  // QEMU exits with 0 when it is asked to. Only on this stream can the guest not say so in its place.
  if (errors.includes('terminating on signal')) return 'The VMM was ended by a signal.';
  return number === '0' ? `${guestFaults.stopped}.` : `The VMM exited with ${number}.`;
}

/** The end of what a VMM has said and, if it has exited, how. Any process may ask. */
export async function lastWordsOf(folder: string): Promise<string> {
  await sleep(exitNoticeMs);
  const isWitnessBehind = (): boolean => readNote(folder, 'ending') === '' && pidOfVm(folder) === undefined;
  const deadline = performance.now() + maxEndingWaitMs;
  while (isWitnessBehind() && performance.now() < deadline) await sleep(10);
  const [ending = '', log = '', errors = ''] = ['ending', 'log', 'errors'].map((name) => readNote(folder, name));
  const words = log + errors.replace(harmlessLines, '') + describeEnding(ending, errors);
  return words.slice(-lastWordsBytes).trim();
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
