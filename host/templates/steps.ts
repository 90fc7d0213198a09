/** What each kind of step does to a guest, with E2B's meaning. */
import { posix } from 'node:path';
import { pipeline, Readable } from 'node:stream';
import { createGunzip } from 'node:zlib';
import { ignore } from '../../domain/async.js';
import type { StepType } from '../../domain/templates/build.js';
import { CoppiceError, errnoOf, hasType, messageOf } from '../../domain/errors.js';
import { expand } from '../../domain/templates/expand.js';
import { limits } from '../../domain/limits.js';
import { isGuestError } from '../guest/agent.js';
import { defaultPath, root } from '../guest/conventions.js';
import { type GuestUser, isDirectory } from '../guest/files.js';
import { type Context, type Shell, shortened } from './shell.js';

export interface Settings extends Context {
  readonly buildArguments: Readonly<Record<string, string>>;
}

export interface GuestStep {
  readonly type: StepType;
  readonly args: readonly string[];
  /** The upload of a COPY. */
  readonly archive?: AsyncGenerator<Buffer, void>;
}

export interface StepOutcome {
  readonly settings: Settings;
  readonly hasChangedGuest: boolean;
}

const accountName = /^[A-Za-z_][\w-]{0,31}$/;
const maxPathBytes = 4095;

/** Values of variables are left out. */
export function titleOf(type: StepType, args: readonly string[]): string {
  const shown = { RUN: args.slice(0, 1), COPY: args.slice(0, 2), WORKDIR: args, USER: args.slice(0, 1) };
  const words = type === 'ENV' || type === 'ARG' ? args.filter((_, index) => index % 2 === 0) : shown[type];
  return shortened([type, ...words].join(' '));
}

/** The arguments of ENV and ARG are names and values in turn. */
export function variablesIn(args: readonly string[], expanded: (text: string) => string): Record<string, string> {
  const pairs = args.flatMap((name, at): [string, string][] => (at % 2 ? [] : [[name, expanded(args[at + 1] ?? '')]]));
  return Object.fromEntries(pairs);
}

export function withVariables(settings: Settings, type: 'ENV' | 'ARG', added: Record<string, string>): Settings {
  const field = type === 'ENV' ? 'environment' : 'buildArguments';
  return { ...settings, [field]: { ...settings[field], ...added } };
}

export function checkSettings({ user, workdir, environment, buildArguments }: Settings): void {
  if (Buffer.byteLength(JSON.stringify([environment, buildArguments])) > limits.environmentBytes) {
    throw new CoppiceError('BadRequest', `A template's variables may have at most ${limits.environmentBytes} bytes`);
  }
  if (Buffer.byteLength(workdir) > maxPathBytes || user.length > 255) {
    throw new CoppiceError('BadRequest', 'The working directory or the name of the user is too long');
  }
}

export async function findUser({ guest }: Shell, name: string): Promise<GuestUser> {
  return guest.files.findUser(name).catch((error: unknown) => {
    throw hasType(error, 'Unauthorized') ? new CoppiceError('BadRequest', messageOf(error)) : error;
  });
}

/** Returns whether it had to be made. `failure` replaces the usual error for a folder that the guest refuses. */
export async function ensureFolder(
  { guest: { files } }: Shell,
  path: string,
  findOwner = (): Promise<GuestUser> => Promise.resolve(root),
  failure?: CoppiceError,
): Promise<boolean> {
  if (path === '' || isDirectory((await files.stat(path).catch(ignore))?.targetMode ?? 0)) return false;
  await files.makeDirectory(path, await findOwner()).catch((error: unknown) => {
    if (!isGuestError(error)) throw error;
    throw failure ?? new CoppiceError('BadRequest', `failed to make the folder '${shortened(path)}': ${error.message}`);
  });
  return true;
}

/** Returns whether it had to be made. */
export async function ensureUser(shell: Shell, name: string): Promise<boolean> {
  if (await shell.guest.files.findUser(name).catch(ignore)) return false;
  if (!accountName.test(name)) throw new CoppiceError('BadRequest', `invalid username: '${shortened(name)}'`);
  await shell.script(`add the user '${name}'`, 'add-user.sh', [name]);
  return true;
}

/** Unpacked here because a guest may be emulated, and slow at it. What comes out is bounded by the guest's disk. */
export async function* asTar(archive: AsyncGenerator<Buffer, void>): AsyncGenerator<Buffer, void> {
  const { done, value: first } = await archive.next();
  if (done) return;
  const whole = (async function* () {
    yield first;
    yield* archive;
  })();
  if (first[0] !== 0x1f || first[1] !== 0x8b) return yield* whole;
  try {
    const bytes = Readable.from(whole, { objectMode: false });
    yield* pipeline(bytes, createGunzip({ chunkSize: 256 << 10 }), ignore) as AsyncIterable<Buffer>;
  } catch (error) {
    if (!errnoOf(error)?.startsWith('Z_')) throw error;
    throw new CoppiceError('BadRequest', `The uploaded archive is damaged: ${messageOf(error)}`);
  }
}

function copyArguments(source: string, destination: string, { uid, gid }: GuestUser, mode: string): string[] {
  const parts = posix.normalize(source).split('/').filter(Boolean);
  const firstGlob = parts.findIndex((part) => /[*?[{]|[!+@]\(/.test(part));
  return [
    parts.join('/'),
    (firstGlob < 0 ? parts : parts.slice(0, firstGlob)).join('/'),
    destination,
    `${uid}:${gid}`,
    mode,
  ];
}

export async function applyStep(
  shell: Shell,
  settings: Settings,
  { type, args, archive }: GuestStep,
): Promise<StepOutcome> {
  const environment = { ...settings.buildArguments, ...settings.environment };
  const [first = '', second = '', third = '', fourth = ''] = args;
  if (type === 'RUN') {
    await shell.run(first, { user: second || settings.user, workdir: settings.workdir, environment });
    return { settings, hasChangedGuest: true };
  }

  const { home } = await findUser(shell, settings.user);
  const expanded = (text: string): string => expand(text, { PATH: defaultPath, HOME: home, ...environment });
  const absolute = (path: string): string => {
    const [base, rest] = /^~(\/|$)/.test(path) ? [home, `.${path.slice(1)}`] : [settings.workdir || home, path];
    return posix.resolve('/', base, expanded(rest));
  };
  switch (type) {
    case 'ENV':
    case 'ARG':
      return { settings: withVariables(settings, type, variablesIn(args, expanded)), hasChangedGuest: false };
    case 'WORKDIR': {
      const workdir = absolute(first);
      const hasChangedGuest = await ensureFolder(shell, workdir, () => findUser(shell, settings.user));
      return { settings: { ...settings, workdir }, hasChangedGuest };
    }
    case 'USER': {
      const user = expanded(first);
      return { settings: { ...settings, user }, hasChangedGuest: await ensureUser(shell, user) };
    }
    case 'COPY': {
      if (!archive) throw new CoppiceError('BadRequest', 'A COPY step has no upload');
      const destination = absolute(second) + (/(^|\/)\.?$/.test(expanded(second)) ? '/' : '');
      const owner = await findUser(shell, expanded(third) || settings.user);
      const what = `copy '${shortened(first)}' to '${shortened(second)}'`;
      await shell.script(what, 'copy.sh', copyArguments(first, destination, owner, fourth), asTar(archive));
      return { settings, hasChangedGuest: true };
    }
  }
}
