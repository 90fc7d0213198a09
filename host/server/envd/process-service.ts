import type { MessageInitShape } from '@bufbuild/protobuf';
import { Code, ConnectError, type HandlerContext, type ServiceImpl } from '@connectrpc/connect';
import { ignore } from '../../../domain/async.js';
import { stageTimer } from '../../../domain/process/metrics.js';
import { isGuestError } from '../../guest/agent.js';
import type { Command, Exit, Listener } from '../../guest/command.js';
import { explained, sandboxOf, userNameOf } from './context.js';
import { EventStream } from './event-stream.js';
import { type EventResponseSchema, type Input, type Process, type Selector, Signal } from './gen/process_pb.js';
import { loginVariables } from '../../guest/login-shell.js';

type Response = MessageInitShape<typeof EventResponseSchema>;

/** The words that Go uses, which E2B's CLI matches. */
const signalWords: Readonly<Record<number, string>> = {
  1: 'hangup',
  2: 'interrupt',
  3: 'quit',
  6: 'aborted',
  9: 'killed',
  11: 'segmentation fault',
  13: 'broken pipe',
  15: 'terminated',
};

const statusOf = ({ code, signal }: Exit): string =>
  signal === undefined ? `exit status ${code}` : `signal: ${signalWords[signal] ?? signal}`;

function endEvent({ code, signal }: Exit): Response {
  const status = statusOf({ code, signal });
  const value = { exitCode: code, exited: signal === undefined, status, error: code === 0 ? undefined : status };
  return { event: { event: { case: 'end', value } } };
}

const listenerFor =
  (stream: EventStream<Response>): Listener =>
  ({ channel, data }) =>
    stream.send({ event: { event: { case: 'data', value: { output: { case: channel, value: data } } } } });

async function* follow(stream: EventStream<Response>, command: Command, stopListening: () => void) {
  try {
    yield* stream.until(
      command.exit.then((exit) => stream.send(endEvent(exit))),
      { event: { event: { case: 'start', value: { pid: command.pid } } } },
      { event: { event: { case: 'keepalive', value: {} } } },
    );
  } finally {
    stopListening();
  }
}

function find(context: HandlerContext, process: Selector | undefined, mayHaveEnded = false): Command {
  const selector = process?.selector;
  if (selector?.case === undefined) throw new ConnectError('A pid or a tag is required', Code.InvalidArgument);
  const command = sandboxOf(context).guest.commands.find(
    ({ pid, label, hasEnded }) =>
      (mayHaveEnded || !hasEnded) && (selector.case === 'pid' ? pid : label.tag) === selector.value,
  );
  if (!command) throw new ConnectError(`process with ${selector.case} ${selector.value} not found`, Code.NotFound);
  return command;
}

async function write(command: Command, given: Input | undefined): Promise<void> {
  const input = given?.input;
  if (input?.case === undefined) throw new ConnectError('Input is required', Code.InvalidArgument);
  if ((input.case === 'pty') !== command.label.terminal) {
    const channel = command.label.terminal
      ? 'a terminal: send its input as pty'
      : 'no terminal: send its input as stdin';
    throw new ConnectError(`Process ${command.pid} has ${channel}`, Code.Internal);
  }
  await explained(`process ${command.pid}`, () =>
    command.write(input.value).catch((error: unknown) => {
      throw isGuestError(error, 'EPIPE') ? new ConnectError('stdin not enabled or closed', Code.Internal) : error;
    }),
  );
}

async function act(command: Command, work: (command: Command) => Promise<void>): Promise<object> {
  await explained(`process ${command.pid}`, () => work(command));
  return {};
}

export const processService: ServiceImpl<typeof Process> = {
  async *start({ process, pty, tag, stdin = true }, context) {
    if (!process?.cmd) throw new ConnectError('A command is required', Code.InvalidArgument);
    const sandbox = sandboxOf(context);
    const { guest, environment, defaults } = sandbox;
    const stream = new EventStream<Response>(context);
    const { cmd, args, envs, cwd = '' } = process;
    const launch = {
      cmd,
      args,
      envs,
      cwd: cwd || undefined,
      tag,
      stdin,
      environment: { ...loginVariables(cmd, args), ...environment },
      user: userNameOf(context),
      directory: cwd || defaults.workdir,
      terminal: pty && { cols: pty.size?.cols ?? 80, rows: pty.size?.rows ?? 24 },
      // The agent keeps the deadline, so it holds after the client or this worker has gone.
      timeoutMs: Math.max(0, Number(context.requestHeader.get('connect-timeout-ms')) || 0),
    };
    const ended = stageTimer('command');
    const { command, stopListening } = await explained(cmd, () => guest.commands.start(launch, listenerFor(stream)));
    command.exit.then(() => ended(), ignore);
    sandbox.note(`Process ${command.pid} started: ${[cmd, ...args].join(' ')}`);
    command.exit.then((exit) => sandbox.note(`Process ${command.pid} ended: ${statusOf(exit)}`), ignore);
    yield* follow(stream, command, stopListening);
  },

  async *connect({ process }, context) {
    const command = find(context, process, true);
    if (!command.canTakeListener) throw new ConnectError('The process has too many listeners', Code.ResourceExhausted);
    const stream = new EventStream<Response>(context);
    yield* follow(stream, command, command.listen(listenerFor(stream)));
  },

  list: (_request, context) => ({
    processes: sandboxOf(context)
      .guest.commands.running()
      .filter(({ isOwn }) => !isOwn)
      .map(({ pid, label: { cmd, args, envs, cwd, tag } }) => ({ pid, tag, config: { cmd, args, envs, cwd } })),
  }),

  update: ({ process, pty }, context) =>
    act(find(context, process), async (command) => {
      if (pty?.size) await command.resize(pty.size.cols, pty.size.rows);
    }),

  async sendInput({ process, input }, context) {
    await write(find(context, process), input);
    return {};
  },

  async streamInput(requests, context) {
    let command: Command | undefined;
    for await (const { event } of requests) {
      if (event.case === 'start') command = find(context, event.value.process);
      if (event.case !== 'data') continue;
      if (!command) throw new ConnectError('The stream must start by naming a process', Code.InvalidArgument);
      await write(command, event.value.input);
    }
    return {};
  },

  closeStdin: ({ process }, context) => act(find(context, process), (command) => command.closeInput()),

  sendSignal({ process, signal }, context) {
    if (signal !== Signal.SIGKILL && signal !== Signal.SIGTERM) {
      throw new ConnectError('The signal must be SIGKILL or SIGTERM', Code.InvalidArgument);
    }
    return act(find(context, process), (command) => command.signal(signal));
  },
};
