import { randomInt } from 'node:crypto';
import type { Socket } from 'node:net';
import { createInterface } from 'node:readline';
import { ignore, within } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';

const maxHeardBytes = 16 << 20;

interface QmpMessage {
  readonly id?: unknown;
  readonly return?: unknown;
  readonly error?: { readonly desc: string };
  readonly event?: string;
  readonly data?: { readonly status?: string };
}

export type Qmp = (command: string, parameters?: object) => Promise<unknown>;

/** One conversation with QEMU's monitor, which has only one at a time. Commands too go one at a time. */
export class Conversation {
  readonly #lines: AsyncIterator<string>;

  private constructor(
    readonly socket: Socket,
    private readonly waitMs: number,
  ) {
    const reader = createInterface({ input: socket }).on('error', ignore);
    socket.on('data', () => socket.bytesRead > maxHeardBytes && socket.destroy());
    socket.on('close', reader.close.bind(reader));
    this.#lines = reader[Symbol.asyncIterator]();
  }

  static async open(socket: Socket, waitMs: number): Promise<Conversation> {
    const conversation = new Conversation(socket, waitMs);
    await conversation.call('qmp_capabilities').catch((error: unknown) => {
      socket.destroy();
      throw error;
    });
    return conversation;
  }

  /** Drops the messages before it. */
  async awaitMessage(work: string, matches: (message: QmpMessage) => boolean): Promise<QmpMessage> {
    for (;;) {
      const line = await within(this.waitMs, `QEMU's ${work}`, this.#lines.next());
      if (line.done) throw new CoppiceError('VmFailed', `QEMU exited during ${work}`);
      const message = JSON.parse(line.value) as QmpMessage;
      if (matches(message)) return message;
    }
  }

  readonly call: Qmp = async (command, parameters) => {
    // QEMU answers whoever is connected when a command ends, also one that a dead worker gave or that timed out.
    // It reads a byte at a time, so a short id is a faster answer.
    const id = randomInt(1e9);
    this.socket.write(`${JSON.stringify({ execute: command, arguments: parameters, id })}\n`);
    const answer = await this.awaitMessage(command, (message) => message.id === id);
    if (answer.error) throw new CoppiceError('VmFailed', `QEMU refused ${command}: ${answer.error.desc}`);
    return answer.return;
  };

  async endWith<Value>(work: (qmp: Qmp) => Promise<Value>): Promise<Value> {
    try {
      return await work(this.call);
    } finally {
      this.socket.destroy();
    }
  }
}

export async function withQmp<Value>(
  socket: Socket,
  waitMs: number,
  work: (qmp: Qmp) => Promise<Value>,
): Promise<Value> {
  return (await Conversation.open(socket, waitMs)).endWith(work);
}
