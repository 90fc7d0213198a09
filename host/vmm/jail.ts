/** A VMM's jail, from the outside. Whatever is in it may have been put there by a VMM that a guest has taken over. */
import { once } from 'node:events';
import {
  closeSync,
  constants,
  existsSync,
  fstatSync,
  mkdirSync,
  openSync,
  readFileSync,
  readSync,
  writeFileSync,
} from 'node:fs';
import { connect, type Socket } from 'node:net';
import { join } from 'node:path';
import { ignore } from '../../domain/async.js';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import { addon, nativeBuildDirectory } from '../../native/addon.js';
import type { Attachment } from '../../storage/daemon/protocol.js';
import { pidOfVm } from '../../storage/vm-process.js';
import { gatewayMac, guestAddress, guestMac } from '../network/addresses.js';
import type { BootFiles, Confinement } from './driver.js';

const maxStateBytes = 4 << 20;
const openPathOnly = 0o10000000;

/** Where Firecracker's jailer would put it, given the id `jail`. */
export const jailOf = (folder: string): string => join(folder, 'jail/root');

/** As native/jail/jail.c describes them. */
export type Step = readonly string[];

export const systemFiles = (): Step[] =>
  ['/usr', '/lib', '/lib64', '/etc/ld.so.cache'].filter(existsSync).map((path) => ['show', path, path]);

export const bootSteps = ({ kernel, initramfs }: BootFiles): Step[] => [
  ['show', kernel, 'kernel'],
  ['show', initramfs, 'initramfs'],
];

/** Makes the file too. */
export function dumpSteps(dumpFile: string, name: string): Step[] {
  writeFileSync(dumpFile, '', { mode: 0o600 });
  return [
    ['own', dumpFile],
    ['share', dumpFile, name],
  ];
}

export function jailCommand(folder: string, { cgroups, network }: Confinement, steps: readonly Step[]): string[] {
  mkdirSync(jailOf(folder), { recursive: true });
  return [
    join(nativeBuildDirectory, 'jail'),
    ...['network', network, guestAddress, guestMac, gatewayMac],
    ...cgroups.flatMap((door) => ['cgroup', door]),
    ...['root', jailOf(folder)],
    ...steps.flat(),
  ];
}

/**
 * Puts a snapshot's files in the jail of a VMM that has started, as `memory` and `disk`. Call it before any guest has
 * run there: until then the VMM, and so what is in its jail, can be trusted.
 */
export async function mountInJail(folder: string, { memoryFile, diskFile }: Attachment): Promise<void> {
  const files = [
    { source: memoryFile, target: '/memory', isWritable: false },
    { source: diskFile, target: '/disk', isWritable: true },
  ];
  let mounts: number | undefined;
  try {
    const pid = pidOfVm(folder);
    if (pid !== undefined) mounts = openSync(`/proc/${pid}/ns/mnt`, 'r');
    // Asked again, in case the pid had passed to another process.
    if (mounts === undefined || pidOfVm(folder) !== pid) throw new Error('it has exited');
    for (const { target } of files) writeFileSync(join(jailOf(folder), target), '', { flag: 'wx', mode: 0 });
    await addon().mountIn(mounts, files);
  } catch (error) {
    throw new CoppiceError('VmFailed', `The VMM cannot be given its files: ${messageOf(error)}`);
  } finally {
    if (mounts !== undefined) closeSync(mounts);
  }
}

export const tapOf = (folder: string): string => readFileSync(join(folder, 'tap'), 'utf8');

export function readDeviceState(folder: string): Buffer {
  const file = openSync(
    join(jailOf(folder), 'state'),
    constants.O_RDONLY | constants.O_NOFOLLOW | constants.O_NONBLOCK,
  );
  try {
    const facts = fstatSync(file);
    if (!facts.isFile() || facts.size > maxStateBytes) {
      throw new CoppiceError('VmFailed', 'The VMM wrote no usable state');
    }
    const state = Buffer.alloc(facts.size);
    return state.subarray(0, readSync(file, state));
  } finally {
    closeSync(file);
  }
}

export async function connectTo(path: string, signal?: AbortSignal): Promise<Socket> {
  const socket = connect(path).on('error', ignore);
  try {
    await once(socket, 'connect', { signal });
    return socket;
  } catch (error) {
    socket.destroy();
    throw error;
  }
}

/** Through a descriptor, so that a link in the socket's place cannot lead root to another. */
export async function connectInJail(folder: string, name: string, signal?: AbortSignal): Promise<Socket> {
  const file = openSync(join(jailOf(folder), name), openPathOnly | constants.O_NOFOLLOW);
  try {
    if (!fstatSync(file).isSocket()) throw new CoppiceError('VmFailed', `The VMM's ${name} is not a socket`);
    return await connectTo(`/proc/self/fd/${file}`, signal);
  } finally {
    closeSync(file);
  }
}
