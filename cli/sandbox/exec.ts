import { once } from 'node:events';
import { constants } from 'node:os';
import { ConnectError } from '@connectrpc/connect';
import { ignore } from '../../domain/async.js';
import { type Event_End, Signal } from '../../host/server/envd/gen/process_pb.js';
import type { Guest } from './guest.js';

export interface Launch {
  /** One word is a line for the shell, several are a program and its arguments, and none is a login shell. */
  readonly words: readonly string[];
  readonly cwd?: string;
  readonly envs: Record<string, string>;
  readonly hasTerminal: boolean;
  readonly hasInput: boolean;
}

const signalsByWord: Readonly<Record<string, number>> = {
  hangup: 1,
  interrupt: 2,
  quit: 3,
  aborted: 6,
  killed: 9,
  'segmentation fault': 11,
  'broken pipe': 13,
  terminated: 15,
};

function statusOf({ exited, exitCode, status }: Event_End): number {
  const word = status.replace('signal: ', '');
  return exited ? exitCode : 128 + (signalsByWord[word] ?? (Number(word) || 0));
}

const terminalSize = () => ({ size: { cols: process.stdout.columns || 80, rows: process.stdout.rows || 24 } });

/** Passes on this process's input, size and signals. */
function attach(guest: Guest, pid: number, { hasTerminal, hasInput }: Launch): void {
  const selected = { process: { selector: { case: 'pid', value: pid } } } as const;
  let signals = 0;
  for (const name of ['SIGINT', 'SIGTERM', 'SIGHUP'] as const) {
    process.on(name, () => {
      if (signals === 2) process.exit(128 + constants.signals[name]);
      guest.process
        .sendSignal({ ...selected, signal: signals++ > 0 || hasTerminal ? Signal.SIGKILL : Signal.SIGTERM })
        .catch(ignore);
    });
  }
  // As when `head` has had enough.
  process.stdout.on(
    'error',
    () =>
      void guest.process
        .sendSignal({ ...selected, signal: Signal.SIGKILL })
        .catch(ignore)
        .then(() => process.exit(141)),
  );
  if (hasTerminal) {
    process.stdin.setRawMode(true);
    process.stdout.on('resize', () => void guest.process.update({ ...selected, pty: terminalSize() }).catch(ignore));
  }
  if (!hasInput) return;
  (async () => {
    for await (const value of process.stdin as AsyncIterable<Buffer>) {
      await guest.process.sendInput({ ...selected, input: { input: { case: hasTerminal ? 'pty' : 'stdin', value } } });
    }
    await guest.process.closeStdin(selected);
  })().catch(ignore);
}

/** Returns the exit status, as a shell would give it. */
export async function exec(guest: Guest, launch: Launch): Promise<number> {
  const { words, cwd, hasTerminal, hasInput } = launch;
  const args =
    words.length === 0 ? ['-i', '-l'] : ['-l', '-c', ...(words.length > 1 ? ['exec "$@"', 'bash'] : []), ...words];
  const envs = { ...(hasTerminal && { TERM: process.env.TERM ?? 'xterm' }), ...launch.envs };
  const request = {
    process: { cmd: '/bin/bash', args, cwd, envs },
    pty: hasTerminal ? terminalSize() : undefined,
    stdin: hasInput,
  };
  let pid: number | undefined;
  let status: number | undefined;
  guest.keepAlive();
  try {
    for await (const { event } of guest.process.start(request)) {
      if (!event) continue;
      const { case: kind, value } = event.event;
      if (kind === 'start') {
        pid = value.pid;
        attach(guest, pid, launch);
      }
      // The stream is read to its end, or its socket would keep this process alive.
      if (kind === 'end') status = statusOf(value);
      if (kind !== 'data' || value.output.case === undefined) continue;
      const stream = value.output.case === 'stderr' ? process.stderr : process.stdout;
      if (!stream.write(value.output.value)) await once(stream, 'drain').catch(() => new Promise(ignore));
    }
  } catch (cause) {
    if (pid === undefined) throw new Error(ConnectError.from(cause).rawMessage, { cause });
  } finally {
    if (hasTerminal) process.stdin.setRawMode(false);
  }
  if (status !== undefined) return status;
  throw new Error(
    `The connection was cut: the sandbox was paused, moved or killed. Process ${pid ?? 0} may still be running.`,
  );
}
