/**
 * Messages on the daemon's socket are lines of JSON. In a call, each Buffer is replaced by `{"$bytes": length}`, and the
 * bytes themselves come first, in order, after a line that has only their total. An older daemon gets them as base64.
 */
import type { Socket } from 'node:net';

/** A snapshot's file is the largest thing that is sent. */
export const maxPayloadBytes = 256 << 20;
const newline = 0x0a;
const openingBrace = 0x7b;

function stringify(message: object, replace: (bytes: Buffer) => unknown): string {
  // The value that a replacer is given has been through `toJSON`, which makes an array of a Buffer.
  const strip = (value: unknown): unknown => {
    if (typeof value !== 'object' || value === null) return value;
    if (Buffer.isBuffer(value)) return replace(value);
    if (Array.isArray(value)) return value.map(strip);
    return Object.fromEntries(Object.entries(value).map(([key, member]) => [key, strip(member)]));
  };
  return `${JSON.stringify(strip(message))}\n`;
}

export function writeMessage(socket: Socket, message: object, peerTakesBytes: boolean): void {
  const payload: Buffer[] = [];
  const line = stringify(message, (bytes) => {
    if (!peerTakesBytes) return bytes.toString('base64');
    payload.push(bytes);
    return { $bytes: bytes.length };
  });
  const total = payload.reduce((sum, { length }) => sum + length, 0);
  if (total > maxPayloadBytes) throw new RangeError(`A call to the storage daemon cannot carry ${total} bytes`);
  socket.cork();
  for (const piece of payload.length === 0 ? [line] : [`${total}\n`, ...payload, line]) socket.write(piece);
  socket.uncork();
}

/** Cuts a stream into messages. It throws at one that is malformed, after which the stream is of no use. */
export class MessageReader {
  #line: Buffer[] = [];
  #payload: Buffer | undefined;
  #received = 0;

  *read(data: Buffer): Generator {
    for (let at = 0; at < data.length;) {
      if (this.#payload && this.#received < this.#payload.length) {
        const copied = data.copy(this.#payload, this.#received, at);
        this.#received += copied;
        at += copied;
        continue;
      }
      const end = data.indexOf(newline, at);
      this.#line.push(data.subarray(at, end < 0 ? undefined : end));
      if (end < 0) return;
      at = end + 1;
      const line = Buffer.concat(this.#line.splice(0));
      if (line[0] === openingBrace) yield this.#parse(line.toString());
      else this.#expect(line.toString());
    }
  }

  #expect(total: string): void {
    if (this.#payload || !/^\d+$/.test(total) || Number(total) > maxPayloadBytes) {
      throw new RangeError('A line is neither a message nor a possible count of bytes');
    }
    this.#payload = Buffer.allocUnsafe(Number(total));
    this.#received = 0;
  }

  #parse(line: string): unknown {
    const payload = this.#payload;
    this.#payload = undefined;
    if (!payload) return JSON.parse(line);
    let at = 0;
    return JSON.parse(line, (_key, value: unknown) => {
      if (typeof value !== 'object' || value === null || !('$bytes' in value)) return value;
      const bytes = payload.subarray(at, at + Number(value.$bytes));
      if (bytes.length !== value.$bytes) throw new RangeError('A message names more bytes than came with it');
      at += bytes.length;
      return bytes;
    });
  }
}
