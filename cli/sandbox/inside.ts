/** The commands that work inside a sandbox. What they need is loaded late, so that other commands start quickly. */
import type { Command } from 'commander';
import { examples, pairs } from '../flags.js';
import { withProgress } from '../output.js';
import { apiOf, withFlags } from '../settings.js';

interface Options {
  readonly user?: string;
  readonly cwd?: string;
  readonly env?: Record<string, string>;
  readonly interactive?: true;
}

const openGuest = async (command: Command, sandboxId: string) =>
  (await import('./guest.js')).Guest.open(apiOf(command), sandboxId, command.opts<Options>().user);

async function run(sandboxId: string, words: string[], command: Command, hasTerminal: boolean): Promise<void> {
  const { cwd, env: envs = {}, interactive = hasTerminal } = command.opts<Options>();
  const { exec } = await import('./exec.js');
  process.exitCode = await exec(await openGuest(command, sandboxId), {
    words,
    cwd,
    envs,
    hasTerminal,
    hasInput: interactive,
  });
  process.stdin.destroy();
}

async function copy(from: string, to: string, _options: Options, command: Command): Promise<void> {
  const [source, target] = [from, to].map((place) => /^([a-z0-9]+):(.*)$/s.exec(place));
  const [, sandboxId, given] = source ?? target ?? [];
  if (sandboxId === undefined || (source && target)) {
    throw new Error('Give one of the two paths as <sandbox>:<path>, and the other as a path here');
  }
  const path = given?.replace(/^~(\/|$)/, './') || '.';
  const [{ copyIn, copyOut }, guest] = await Promise.all([import('./copy.js'), openGuest(command, sandboxId)]);
  let bytes = 0;
  async function* counted(content: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
    for await (const data of content) {
      bytes += data.length;
      yield data;
    }
  }
  guest.keepAlive();
  const copying = source ? copyOut(guest, path, to, counted) : copyIn(guest, from, path, counted);
  await withProgress(() => `Copied ${(bytes / 2 ** 20).toFixed(1)} MiB`, copying);
}

export function addInsideCommands(sandbox: Command): void {
  const subcommand = (usage: string): Command =>
    withFlags(sandbox.command(usage), 'port', 'dataDir').option(
      '-u, --user <name>',
      "who does it (default: the template's user)",
    );
  const withLaunchFlags = (command: Command): Command =>
    command
      .option('-w, --cwd <folder>', 'where it starts')
      .option('-e, --env <name=value>', 'set a variable; may be repeated', pairs);

  withLaunchFlags(subcommand('exec <id> <command...>'))
    .description('run a command, and exit as it does; a paused sandbox is resumed')
    .option('-i, --interactive', 'pass on standard input')
    .addHelpText(
      'after',
      examples(
        'sandbox exec $id -- ls -l /etc',
        "sandbox exec $id 'make 2>&1 | tail'",
        'sandbox exec -i $id -- wc -l < notes.txt',
      ),
    )
    .action((id: string, words: string[], _options, command: Command) => run(id, words, command, false));

  withLaunchFlags(subcommand('shell <id>'))
    .description('open an interactive shell')
    .action((id: string, _options, command: Command) => {
      if (!process.stdin.isTTY) {
        throw new Error('A shell needs a terminal. In a script, use `coppice sandbox exec -i <id> bash`.');
      }
      return run(id, [], command, true);
    });

  subcommand('cp <from> <to>')
    .description("copy a file or a folder in or out; a relative path in a sandbox starts at the user's home")
    .addHelpText('after', examples('sandbox cp ./project $id:', 'sandbox cp $id:/var/log/app.log .'))
    .action(copy);
}
