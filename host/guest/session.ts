import { randomBytes } from 'node:crypto';
import { deferred, type Deferred } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { ByteQueue } from './byte-queue.js';
import { bytes, FieldReader, GuestProtocolError, u32, u64 } from './fields.js';
import { frame, frameTypes, maxFramePayload } from './frames.js';

const agentProtocol = 1;
const maxMessageBytes = 2 << 20;
const maxUnacknowledgedBytes = 64 << 20;
const maxPendingRequests = 8192;
const acknowledgeAfterBytes = 64 << 10;

export interface Reply {
  readonly errno: number;
  readonly fields: FieldReader;
}

function roomForReply(length: number): Buffer {
  if (length > maxMessageBytes) throw new GuestProtocolError('The guest sent too long a reply');
  if (length < 8) throw new GuestProtocolError('The guest sent a message that is cut short');
  return Buffer.allocUnsafe(length);
}

/**
 * Requests and replies over two byte streams with acknowledged offsets. It knows no sockets, and so outlives them:
 * after a capture, each side sends again what the other has not seen.
 */
export class Session {
  #id = randomBytes(16);
  #isNew = true;
  readonly #outgoing = new ByteQueue();
  readonly #header = Buffer.alloc(4);
  /** The header or the reply that is arriving. A reply is allocated once, since every large buffer hastens a full collection. */
  #piece: Buffer = this.#header;
  #filled = 0;
  readonly #pending = new Map<number, Deferred<Reply>>();
  #lastRequestId = 0;
  #acknowledged = 0;
  #sent = 0;
  #received = 0;
  #reported = 0;

  request(operation: number, fields: readonly Uint8Array[]): Promise<Reply> {
    const length = fields.reduce((sum, field) => sum + field.length, 8);
    if (length > maxMessageBytes) {
      return Promise.reject(new CoppiceError('BadRequest', `A request may have at most ${maxMessageBytes} bytes`));
    }
    if (this.#pending.size >= maxPendingRequests || this.#outgoing.length > maxUnacknowledgedBytes) {
      return Promise.reject(new CoppiceError('Busy', 'Too many requests are waiting for the guest'));
    }
    do this.#lastRequestId = (this.#lastRequestId % 0xffffffff) + 1;
    while (this.#pending.has(this.#lastRequestId));
    for (const field of [u32(length), u32(this.#lastRequestId), u32(operation), ...fields]) this.#outgoing.push(field);
    const reply = deferred<Reply>();
    this.#pending.set(this.#lastRequestId, reply);
    return reply.promise;
  }

  hello(nonce: Buffer): Buffer {
    return frame(frameTypes.hello, bytes(nonce), bytes(this.#id), u64(this.#received));
  }

  welcome(fields: FieldReader): void {
    const version = fields.u32();
    const resumed = fields.u32();
    const agentReceived = fields.u64();
    if (version !== agentProtocol) throw new GuestProtocolError(`The guest's agent speaks protocol ${version}`);
    if (!resumed && !this.#isNew) throw new GuestProtocolError("The guest's agent has forgotten its session");
    this.#isNew = false;
    this.#acknowledge(agentReceived);
    this.#sent = agentReceived;
    this.#reported = this.#received;
  }

  #acknowledge(offset: number): void {
    if (offset < this.#acknowledged || offset > this.#sent) {
      throw new GuestProtocolError('The guest acknowledged bytes that were never sent');
    }
    this.#outgoing.drop(offset - this.#acknowledged);
    this.#acknowledged = offset;
  }

  receive(fields: FieldReader): void {
    this.#acknowledge(fields.u64());
    let data = fields.rest();
    this.#received += data.length;
    while (data.length > 0) {
      const piece = this.#piece;
      const copied = data.copy(piece, this.#filled);
      data = data.subarray(copied);
      this.#filled += copied;
      if (this.#filled < piece.length) return;
      this.#filled = 0;
      this.#piece = piece === this.#header ? roomForReply(piece.readUInt32LE()) : this.#header;
      if (piece !== this.#header) this.#deliver(new FieldReader(piece));
    }
  }

  #deliver(message: FieldReader): void {
    const id = message.u32();
    const errno = message.u32();
    const reply = this.#pending.get(id);
    if (!reply) throw new GuestProtocolError('The guest answered a request that was never made');
    this.#pending.delete(id);
    reply.resolve({ errno, fields: message });
  }

  nextFrame(): Buffer | undefined {
    const from = this.#sent - this.#acknowledged;
    const data = this.#outgoing.bytes.subarray(from, from + maxFramePayload - 8);
    if (data.length === 0 && this.#received - this.#reported < acknowledgeAfterBytes) return undefined;
    this.#sent += data.length;
    this.#reported = this.#received;
    return frame(frameTypes.data, u64(this.#received), data);
  }

  /** Fails every request, and starts again under a new id. */
  reset(error: Error): void {
    for (const reply of this.#pending.values()) reply.reject(error);
    this.#pending.clear();
    this.#outgoing.drop();
    this.#piece = this.#header;
    this.#filled = 0;
    this.#id = randomBytes(16);
    this.#isNew = true;
    this.#acknowledged = 0;
    this.#sent = 0;
    this.#received = 0;
    this.#reported = 0;
  }
}
