/** What each kind of step does to a guest, with Docker's meaning. What is in doubt is left to BuildKit. */
import { posix } from 'node:path';
import { ignore } from '../../domain/async.js';
import type { Stage, StepType } from '../../domain/templates/build.js';
import { CoppiceError } from '../../domain/errors.js';
import { expand } from '../../domain/templates/expand.js';
import { defaultPath } from '../guest/conventions.js';
import type { GuestUser } from '../guest/files.js';
import { withBusybox, writeNetworkFiles } from './container.js';
import { commandFailed, type Shell, shortened } from './shell.js';
import {
  asTar,
  ensureFolder,
  type GuestStep,
  type Settings,
  type StepOutcome,
  titleOf,
  variablesIn,
  withVariables,
} from './steps.js';
import { readCopyScript } from './tools.js';

const setGroupId = 0o2000;

const needsBuildKit = (what: string): CoppiceError => new CoppiceError('NeedsBuildKit', `${what} needs BuildKit`);

/** RUN has a program and its arguments. COPY has a destination, an owner, a mode and its sources. */
export function dockerTitleOf(type: StepType, args: readonly string[]): string {
  if (type === 'RUN') return shortened(`RUN ${commandLineOf(args)}`);
  return type === 'COPY' ? shortened(['COPY', ...args.slice(3), args[0]].join(' ')) : titleOf(type, args);
}

const commandLineOf = (words: readonly string[]): string =>
  words.length === 3 && words[0] === '/bin/sh' && words[1] === '-c' ? (words[2] ?? '') : JSON.stringify(words);

export function checkInherited({ inherited }: Stage): void {
  if (inherited?.triggers === 'copying') {
    // Only the files that the Dockerfile names were sent, so the build cannot go over by itself.
    throw new CoppiceError('BadRequest', "The image's ONBUILD reads the build context; build with --builder buildkit");
  }
  if (inherited?.triggers === 'plain') throw needsBuildKit("The image's ONBUILD");
  if (inherited?.hasShell) throw needsBuildKit("The image's SHELL");
}

const variablesOf = ({ buildArguments, environment }: Settings): Record<string, string> => ({
  PATH: defaultPath,
  ...buildArguments,
  ...environment,
});

/** The settings after a step that needs no guest. Undefined for the other kinds. */
export function applySetting(settings: Settings, type: StepType, args: readonly string[]): Settings | undefined {
  const expanded = (text = ''): string => expand(text, variablesOf(settings));
  if (type === 'USER') return { ...settings, user: expanded(args[0]) || 'root' };
  if (type !== 'ENV' && type !== 'ARG') return undefined;
  const added = variablesIn(args, expanded);
  // Which of the two then holds depends on BuildKit's release.
  if (
    type === 'ARG' &&
    Object.keys(added).some((name) => name === 'PATH' || Object.hasOwn(settings.environment, name))
  ) {
    throw needsBuildKit('An ARG with the name of a variable');
  }
  return withVariables(settings, type, added);
}

async function accountOf({ guest }: Shell, name: string): Promise<GuestUser> {
  const account = await guest.files.findUser(name).catch(ignore);
  if (!account) throw needsBuildKit('An owner that has no account');
  return account;
}

/** For files, a number alone names the group too. */
const ownerOf = (shell: Shell, name: string): Promise<GuestUser> =>
  accountOf(shell, /^\d+$/.test(name) ? `${name}:${name}` : name);

const ensureWorkdir = (shell: Shell, path: string, findOwner: () => Promise<GuestUser>): Promise<boolean> =>
  ensureFolder(shell, path, findOwner, needsBuildKit('A WORKDIR that cannot be made'));

export async function applyDockerStep(
  shell: Shell,
  settings: Settings,
  { type, args, archive }: GuestStep,
): Promise<StepOutcome> {
  const environment = variablesOf(settings);
  if (type === 'RUN') {
    const findOwner = (): Promise<GuestUser> => accountOf(shell, settings.user);
    await Promise.all([ensureWorkdir(shell, settings.workdir, findOwner), writeNetworkFiles(shell)]);
    const failure = await shell.attempt(args, { ...settings, environment }, { isIsolated: true });
    if (failure !== undefined) throw commandFailed(commandLineOf(args), failure);
    return { settings, hasChangedGuest: true };
  }

  const [path = '', ownerName = ''] = args.slice(0, 2).map((text) => expand(text, environment));
  if (path === '' || /(^|\/)\.\.(\/|$)|.\/\.$/.test(path)) throw needsBuildKit('A path that is empty or has dots');
  const absolute = posix.resolve(settings.workdir || (await ownerOf(shell, settings.user)).home, path);
  if (type === 'WORKDIR') {
    const hasChangedGuest = await ensureWorkdir(shell, absolute, () => ownerOf(shell, settings.user));
    // Such a folder keeps its parent's group only if no USER was ever named, and settings say `root` either way.
    if (hasChangedGuest && settings.user === 'root' && (await shell.guest.files.stat(absolute)).mode & setGroupId) {
      throw needsBuildKit('A WORKDIR in a set-group-id folder');
    }
    return { settings: { ...settings, workdir: absolute }, hasChangedGuest };
  }

  if (!archive) throw new CoppiceError('BadRequest', 'A COPY step has no upload');
  const destination = path === '.' || path.endsWith('/') ? `${absolute}/` : absolute;
  const owner = ownerName === '' ? undefined : await ownerOf(shell, ownerName);
  const script = readCopyScript('docker-copy.sh').toString();
  const call = withBusybox(script, destination, owner ? `${owner.uid}:${owner.gid}` : '', ...args.slice(2));
  if ((await shell.attempt(...call, { input: asTar(archive) })) !== undefined) {
    throw needsBuildKit('A COPY onto a link, or one that fails,');
  }
  return { settings, hasChangedGuest: true };
}
