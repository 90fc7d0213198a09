/** The guest's side of docs/guest-link.md, for a guest that has no processes and grants every request at once. */
import { Duplex } from 'node:stream';
import { FieldReader, u32, u64 } from '../dist/host/guest/fields.js';
import { frame, frameTypes } from '../dist/host/guest/frames.js';

const protocolVersion = 1;
const frameHeaderBytes = 3;

export class StandInAgent {
  #sessionId: Buffer = Buffer.of();
  #received = 0;
  #requests = Buffer.of();

  /** For the VMM that a sandbox moves to. */
  clone(): StandInAgent {
    const copy = new StandInAgent();
    copy.#sessionId = this.#sessionId;
    copy.#received = this.#received;
    return copy;
  }

  connect(): Duplex {
    const link: Duplex = new Duplex({
      read: () => undefined,
      write: (data: Buffer, _encoding, done) => {
        // The host writes whole frames, and zeros before a hello.
        for (let at = data.findIndex(Boolean); at < data.length;) {
          const end = at + frameHeaderBytes + data.readUInt16LE(at + 1);
          const fields = new FieldReader(data.subarray(at + frameHeaderBytes, end));
          const answer = data[at] === frameTypes.hello ? this.#welcome(fields) : this.#reply(fields);
          setImmediate(() => link.push(answer));
          at = end + 1;
        }
        done();
      },
    });
    return link;
  }

  #welcome(hello: FieldReader): Buffer {
    const nonce = hello.bytes();
    const sessionId = hello.bytes();
    const isResumed = sessionId.equals(this.#sessionId);
    if (!isResumed) this.#received = 0;
    this.#sessionId = Buffer.from(sessionId);
    const welcome = frame(frameTypes.welcome, u32(protocolVersion), u32(Number(isResumed)), u64(this.#received));
    return Buffer.concat([nonce, welcome]);
  }

  #reply(data: FieldReader): Buffer {
    data.u64();
    const bytes = data.rest();
    this.#received += bytes.length;
    this.#requests = Buffer.concat([this.#requests, bytes]);
    const replies: Buffer[] = [];
    while (this.#requests.length >= 4 && this.#requests.length >= 4 + this.#requests.readUInt32LE()) {
      // Its length, the request's id, no error, and a zero: the list of processes has no more.
      replies.push(u32(12), this.#requests.subarray(4, 8), u32(0), u32(0));
      this.#requests = this.#requests.subarray(4 + this.#requests.readUInt32LE());
    }
    return frame(frameTypes.data, u64(this.#received), ...replies);
  }
}
