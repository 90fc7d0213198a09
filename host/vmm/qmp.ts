import { randomUUID } from 'node:crypto';
import type { Socket } from 'node:net';
import { createInterface } from 'node:readline';
import { ignore, within } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';

const maxHeardBytes = 16 << 20;

interface QmpMessage {
  readonly id?: unknown;
  readonly return?: unknown;
  readonly error?: { readonly desc: string };
}

export type Qmp = (command: string, parameters?: object) => Promise<unknown>;

/** One conversation with QEMU's monitor. Commands go one at a time. */
export async function withQmp<Value>(
  socket: Socket,
  waitMs: number,
  work: (qmp: Qmp) => Promise<Value>,
): Promise<Value> {
  const reader = createInterface({ input: socket }).on('error', ignore);
  socket.on('data', () => socket.bytesRead > maxHeardBytes && socket.destroy());
  socket.on('close', reader.close.bind(reader));
  const lines = reader[Symbol.asyncIterator]();
  const qmp: Qmp = async (command, parameters) => {
    // QEMU answers whoever is connected when a command ends, also one that a dead worker gave or that timed out.
    const id = randomUUID();
    socket.write(`${JSON.stringify({ execute: command, arguments: parameters, id })}\n`);
    for (;;) {
      const line = await within(waitMs, `QEMU's ${command}`, lines.next());
      if (line.done) throw new CoppiceError('VmFailed', `QEMU exited during ${command}`);
      const message = JSON.parse(line.value) as QmpMessage;
      if (message.id !== id) continue;
      if (message.error) throw new CoppiceError('VmFailed', `QEMU refused ${command}: ${message.error.desc}`);
      return message.return;
    }
  };
  try {
    await qmp('qmp_capabilities');
    return await work(qmp);
  } finally {
    socket.destroy();
  }
}
