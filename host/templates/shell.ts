import { constants } from 'node:os';
import { ignore } from '../../domain/async.js';
import { CoppiceError, hasType, messageOf } from '../../domain/errors.js';
import { isGuestError } from '../guest/agent.js';
import type { Command, Exit } from '../guest/command.js';
import { defaultPath, root } from '../guest/conventions.js';
import type { Guest } from '../guest/guest.js';
import { loginVariables } from '../guest/login-shell.js';
import { Lines, printable, type StepLog } from './log.js';
import { readStaticProgram, type Script, scripts, toolsFolder } from './tools.js';

const tailCharacters = 1000;

export interface Context {
  readonly user: string;
  readonly workdir: string;
  readonly environment: Readonly<Record<string, string>>;
}

export interface Running {
  readonly command: Command;
  /** Why it failed, with the end of its output; undefined if it succeeded. */
  readonly failure: Promise<string | undefined>;
}

function describeExit({ code, signal }: Exit): string {
  const name = Object.entries(constants.signals).find(([, number]) => number === signal)?.[0];
  return signal === undefined ? `exit status ${code}` : `signal: ${name ?? signal}`;
}

export const shortened = (text: string): string => (text.length > 500 ? `${text.slice(0, 500)}…` : text);

interface Options {
  readonly stdin?: boolean;
  readonly isQuiet?: boolean;
  readonly isIsolated?: boolean;
  readonly timeoutMs?: number;
  /** Takes standard output, which is then no part of the log. */
  readonly onData?: (data: Buffer) => Promise<void> | void;
}

export const asRoot = (PATH = defaultPath): Context => ({ user: '0', workdir: '/', environment: { PATH } });

/** Runs programs in a build's guest. A user's text is only ever one argument of one. */
export class Shell {
  constructor(
    readonly guest: Guest,
    private readonly log: StepLog,
    private readonly siteVariables: Context['environment'],
  ) {}

  async #start(
    [cmd = '', ...args]: readonly string[],
    { user, workdir, environment }: Context,
    { stdin = false, isQuiet = false, isIsolated, timeoutMs = 0, onData }: Options = {},
  ): Promise<Running> {
    const streams = { stdout: new Lines(), stderr: new Lines(), pty: new Lines() };
    let tail = '';
    const hear = async (lines: string[]): Promise<void> => {
      tail = [tail, ...lines.slice(-20)].join('\n').slice(-tailCharacters);
      if (!isQuiet) await this.log.output(lines);
    };
    const variables = { ...this.siteVariables, ...environment };
    const { command } = await this.guest.commands.start(
      { cmd, args, envs: {}, environment: variables, user, directory: workdir, stdin, isIsolated, timeoutMs },
      ({ channel, data }) => (onData && channel === 'stdout' ? onData(data) : hear(streams[channel].take(data))),
    );
    const failure = command.exit.then(async (exit) => {
      await hear(Object.values(streams).flatMap((lines) => lines.take()));
      return exit.code === 0 ? undefined : `${describeExit(exit)}\n${printable(tail).trim()}`.trim();
    });
    failure.catch(ignore);
    return { command, failure };
  }

  /** As a sandbox runs commands. The errors have E2B's words, which its clients' tests look for. */
  async start(line: string, context: Context, options?: Options): Promise<Running> {
    const cmd = '/bin/bash';
    const args = ['-l', '-c', line];
    const environment = {
      PATH: defaultPath,
      ...loginVariables(cmd, args),
      ...context.environment,
      E2B_SANDBOX: 'true',
    };
    try {
      return await this.#start([cmd, ...args], { ...context, environment }, options);
    } catch (error) {
      if (!hasType(error, 'Unauthorized', 'BadRequest')) throw error;
      const kind = hasType(error, 'Unauthorized') ? 'unauthenticated' : 'invalid_argument';
      throw commandFailed(line, `command failed: ${kind}: ${messageOf(error)}`);
    }
  }

  async run(line: string, context: Context): Promise<void> {
    const failure = await (await this.start(line, context)).failure;
    if (failure !== undefined) throw commandFailed(line, failure);
  }

  /** Runs a program with no shell around it. Returns why it failed, if it did. */
  async attempt(
    words: readonly string[],
    context: Context,
    { input, ...options }: Options & { readonly input?: AsyncIterable<Buffer> } = {},
  ): Promise<string | undefined> {
    let running: Running;
    try {
      running = await this.#start(words, context, { ...options, stdin: input !== undefined });
    } catch (error) {
      if (!hasType(error, 'Unauthorized', 'BadRequest')) throw error;
      return messageOf(error);
    }
    try {
      for await (const data of input ?? []) await running.command.write(data);
      if (input) await running.command.closeInput();
    } catch (error) {
      // The program has stopped reading, and its own failure says why.
      if (!isGuestError(error)) throw error;
    }
    return running.failure;
  }

  /** The same, for a program that must succeed. `what` follows "failed to". */
  async require(what: string, ...call: Parameters<Shell['attempt']>): Promise<void> {
    const cause = await this.attempt(...call);
    if (cause !== undefined) throw new CoppiceError('BadRequest', `failed to ${what}: ${cause}`);
  }

  /** Runs one of the tools folder's scripts as root. */
  script(what: string, name: Script, args: readonly string[], input?: AsyncIterable<Buffer>): Promise<void> {
    const words = [`${toolsFolder}/busybox`, 'sh', `${toolsFolder}/${name}`, ...args];
    return this.require(what, words, asRoot(`${toolsFolder}/bin`), { input });
  }

  async install(path: string, content: Buffer): Promise<void> {
    const { files } = this.guest;
    await files.write(path, root, [content]);
    await files.setMode(path, 0o755).catch((error: unknown) => {
      // Only `base` and its snapshots can have an old agent and no BusyBox, and they have chmod.
      if (!isGuestError(error, 'ENOSYS')) throw error;
      return this.require(`install ${path}`, ['chmod', '755', path], asRoot());
    });
  }

  /** Gives the guest what E2B's clients count on. May be repeated. */
  async prepare(): Promise<void> {
    const { files } = this.guest;
    const lacks = async (name: string) => !(await files.stat(`${toolsFolder}/${name}`).catch(ignore));
    // An image may have anything there.
    if (await lacks('prepare.sh')) await files.remove(toolsFolder);
    if (await lacks('busybox')) await this.install(`${toolsFolder}/busybox`, readStaticProgram('busybox'));
    // No two templates share these files, and most images have a bash of their own.
    if (!(await files.stat('/bin/bash').catch(ignore))?.targetMode && (await lacks('bash'))) {
      await this.install(`${toolsFolder}/bash`, readStaticProgram('bash-static'));
    }
    for (const [name, content] of scripts()) await files.write(`${toolsFolder}/${name}`, root, [content]);
    await this.script('prepare the image', 'prepare.sh', []);
  }

  /** For a later boot of a prepared image: the one part of `prepare` that was not on the disk. */
  async fillRunFolder(): Promise<void> {
    if (!(await this.guest.files.stat(`${toolsFolder}/disk`).catch(ignore))) return;
    const script =
      'mount --bind / "$1" && for entry in "$1"/run/*; do [ ! -e "$entry" ] || cp -an "$entry" /run; done; umount "$1"';
    const command = [`${toolsFolder}/busybox`, 'sh', '-c', script, 'sh', `${toolsFolder}/disk`] as const;
    await this.require('prepare the image', command, asRoot(`${toolsFolder}/bin`));
  }
}

export const commandFailed = (line: string, cause: string): CoppiceError =>
  new CoppiceError('BadRequest', `failed to run command '${shortened(line)}': ${cause}`);
