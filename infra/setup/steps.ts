import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, mkdirSync, renameSync } from 'node:fs';
import { createServer, type Server } from 'node:net';
import { dirname } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { errnoOf, messageOf } from '../../domain/errors.js';
import { hideSecrets, withoutSecrets } from '../../domain/process/secrets.js';
import { networkVariables, throughSudo } from './sudo.js';

export const isRoot = (): boolean => process.getuid?.() === 0;

export interface RunOptions {
  readonly asRoot?: boolean;
  readonly cwd?: string;
  readonly input?: string | Buffer;
}

/** Returns the program's output. If it fails, the error has the end of what it said. */
export function run(command: readonly string[], options: RunOptions = {}): Promise<Buffer> {
  const start = (commandLine: readonly string[]) => runNamed(command[0] ?? '', commandLine, options);
  return options.asRoot && !isRoot() ? throughSudo(command, networkVariables(), start) : start(command);
}

async function runNamed(name: string, [program = '', ...args]: readonly string[], { cwd, input }: RunOptions) {
  const PATH = `${process.env.PATH ?? ''}:/usr/sbin:/sbin`;
  const child = spawn(program, args, { cwd, env: { ...withoutSecrets(process.env), PATH } });
  const [output, errors] = [child.stdout, child.stderr].map((stream) => stream.toArray() as Promise<Buffer[]>);
  child.stdin.on('error', () => undefined).end(input);
  const [status] = (await once(child, 'close')) as [number | null];
  const said = Buffer.concat((await output) ?? []);
  const complained = Buffer.concat((await errors) ?? []);
  if (status === 0) return said;
  const tail = (complained.length > 0 ? complained : said).toString().trim().split('\n').slice(-15).join('\n');
  throw new Error(`${name} ${status === null ? 'was interrupted' : `exited with ${status}`}\n${hideSecrets(tail)}`);
}

/** Shows progress on stderr, which leaves stdout for what a script may read. */
export async function step(what: string, work: () => Promise<unknown>): Promise<void> {
  const startedAt = Date.now();
  const seconds = (): number => Math.round((Date.now() - startedAt) / 1000);
  console.error(`==> ${what}`);
  const timer = setInterval(() => {
    console.error(`    still working (${seconds()} s)`);
  }, 15_000);
  try {
    await work();
  } catch (error) {
    throw new Error(
      `${what} failed: ${messageOf(error)}\nFix that and run the command again; it carries on from here.`,
      {
        cause: error,
      },
    );
  } finally {
    clearInterval(timer);
  }
}

/** `make` fills a scratch folder, which gets its real name only when whole. An interrupted step starts over. */
export async function makeFolder(path: string, what: string, make: (folder: string) => Promise<void>): Promise<void> {
  if (existsSync(path)) return;
  await step(what, async () => {
    const partial = `${path}.partial`;
    mkdirSync(dirname(path), { recursive: true });
    if (existsSync(partial)) await run(['rm', '-rf', '--one-file-system', partial], { asRoot: true });
    mkdirSync(partial);
    await make(partial);
    await run(['sync', '--file-system', partial]);
    renameSync(partial, path);
  });
}

/** An abstract socket, because the kernel frees it when its owner dies, and the addon's lock may not be built yet. */
export async function takeLock(name: string): Promise<Server> {
  for (let attempt = 0; ; attempt++) {
    const lock = createServer();
    try {
      await once(lock.listen(`\0coppice-${name}`), 'listening');
      return lock;
    } catch (error) {
      if (errnoOf(error) !== 'EADDRINUSE') throw error;
      if (attempt === 0) console.error('==> Waiting for another set-up to finish');
      await sleep(500);
    }
  }
}
