import assert from 'node:assert/strict';
import { test } from 'node:test';
import { FieldReader, u32, u64 } from '../../dist/host/guest/fields.js';
import { frame, FrameReader, frameTypes } from '../../dist/host/guest/frames.js';
import { Session } from '../../dist/host/guest/session.js';
import { fc } from '../support/property.js';

const nonce = Buffer.from('0123456789abcdef');

function* cut(data, sizes) {
  for (let at = 0, turn = 0; at < data.length;) yield data.subarray(at, (at += sizes[turn++ % sizes.length]));
}

test('frames are read the same however the stream is cut, and whatever came before the nonce', () => {
  const sizes = fc.array(fc.integer({ min: 1, max: 300 }), { minLength: 1 });
  fc.assert(
    fc.property(fc.uint8Array(), fc.array(fc.uint8Array({ maxLength: 600 })), sizes, (stale, payloads, pieces) => {
      const stream = Buffer.concat([stale, nonce, ...payloads.map((payload) => frame(frameTypes.data, payload))]);
      const reader = new FrameReader(nonce);
      const read = [];
      for (const piece of cut(stream, pieces)) {
        for (const { fields } of reader.read(piece)) read.push(Uint8Array.from(fields.rest()));
      }
      assert.deepEqual(read, payloads);
    }),
  );
});

/** The agent's side of a session, which answers each request with its own fields. */
class EchoAgent {
  received = Buffer.of();
  replies = Buffer.of();
  parsed = 0;
  sent = 0;
  handled = 0;

  take(dataFrame) {
    this.received = Buffer.concat([this.received, dataFrame.subarray(3 + 8, -1)]);
    while (
      this.received.length - this.parsed >= 4 &&
      this.received.length - this.parsed >= 4 + this.received.readUInt32LE(this.parsed)
    ) {
      const request = Buffer.from(
        this.received.subarray(this.parsed, (this.parsed += 4 + this.received.readUInt32LE(this.parsed))),
      );
      this.replies = Buffer.concat([this.replies, request.fill(0, 8, 12)]);
      this.handled++;
    }
  }

  give(bytes) {
    const data = this.replies.subarray(this.sent, this.sent + bytes);
    this.sent += data.length;
    return new FieldReader(Buffer.concat([u64(this.received.length), data]));
  }

  reconnect(session, resumed = 1) {
    this.sent = Number(session.hello(nonce).readBigUInt64LE(3 + 2 * 20));
    session.welcome(new FieldReader(Buffer.concat([u32(1), u32(resumed), u64(this.received.length)])));
  }
}

test('each request is handled once and answered once, wherever the connection is cut', async () => {
  const step = fc.record({ action: fc.constantFrom('request', 'send', 'reply', 'cut'), size: fc.nat(40_000) });
  await fc.assert(
    fc.asyncProperty(fc.array(step, { maxLength: 40, size: 'max' }), async (steps) => {
      const session = new Session();
      const agent = new EchoAgent();
      const calls = [];
      agent.reconnect(session, 0);
      for (const { action, size } of steps) {
        const body = Buffer.alloc(size, calls.length + 1);
        if (action === 'request') calls.push({ body, reply: session.request(9, [body]) });
        if (action === 'reply') session.receive(agent.give(size));
        const next = action === 'send' || action === 'cut' ? session.nextFrame() : undefined;
        if (action === 'send' && next) agent.take(next);
        if (action === 'cut') {
          // A frame each way is lost in flight.
          agent.give(size);
          agent.reconnect(session);
        }
      }
      for (let next; (next = session.nextFrame());) agent.take(next);
      session.receive(agent.give(Infinity));
      assert.equal(agent.handled, calls.length);
      for (const { body, reply } of calls) assert.ok((await reply).fields.rest().equals(body));
    }),
  );
});

test('a guest cannot answer what was not asked, acknowledge what was not sent, or announce a huge reply', () => {
  const lies = {
    'never made': [u64(0), u32(8), u32(77), u32(0)],
    'never sent': [u64(1)],
    'too long': [u64(0), u32(0xffffffff)],
  };
  for (const [message, fields] of Object.entries(lies)) {
    assert.throws(() => new Session().receive(new FieldReader(Buffer.concat(fields))), new RegExp(message));
  }
});
