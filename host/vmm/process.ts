import { closeSync, type FSWatcher, openSync, readFileSync, watch } from 'node:fs';
import type { Socket } from 'node:net';
import { constants } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { deferred, ignore } from '../../domain/async.js';
import { CoppiceError, errnoOf, messageOf } from '../../domain/errors.js';
import { guestFaults } from '../../domain/sandbox/faults.js';
import { pidOfVm } from '../../storage/vm-process.js';
import { spawn, type Spawned } from '../spawn.js';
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
export async function startVmm(folder: string, command: readonly string[], variables = {}): Promise<Spawned> {
  const files: number[] = [];
  const open = (path: string, flags: string): number => {
    const file = openSync(path, flags, 0o600);
    files.push(file);
    return file;
  };
  try {
    const streams = [
      open('/dev/null', 'r'),
      open(join(folder, 'log'), 'w'),
      open(join(folder, 'errors'), 'w'),
    ] as const;
    return await spawn(command, { variables, folder, streams });
  } catch (error) {
    throw new CoppiceError('VmFailed', `The VMM cannot be started: ${messageOf(error)}`);
  } finally {
    for (const file of files) closeSync(file);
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

/** Calls back when a name in the folder comes or goes. Gives nothing where the machine has run out of watches. */
function tryToWatch(folder: string, onChange: () => void): FSWatcher | undefined {
  try {
    return watch(folder, onChange).on('error', ignore);
  } catch {
    return undefined;
  }
}

/** Connects as soon as a VMM that is starting listens. */
export async function awaitSocket(witness: Spawned, folder: string, name: string, waitMs: number): Promise<Socket> {
  let change = deferred();
  let ending: 'exited' | 'hung' | undefined;
  const end = (how: typeof ending): void => {
    ending ??= how;
    change.resolve();
  };
  const timer = setTimeout(end, waitMs, 'hung');
  void witness.exit.then(() => end('exited'));
  const watcher = tryToWatch(jailOf(folder), () => change.resolve());
  try {
    while (!ending) {
      change = deferred();
      try {
        return await connectInJail(folder, name);
      } catch (error) {
        // Nothing tells when a socket that is there begins to listen.
        await (watcher && errnoOf(error) === 'ENOENT' ? change.promise : sleep(1));
      }
    }
    throw new CoppiceError('VmFailed', `The VMM ${ending} at its start`);
  } finally {
    clearTimeout(timer);
    watcher?.close();
  }
}
