import { Duplex } from 'node:stream';
import { ignore } from '../../domain/async.js';
import { type Agent, maxDataBytes } from './agent.js';
import { bytes, u32 } from './fields.js';

const loopback = [Buffer.of(127, 0, 0, 1), Buffer.from('00000000000000000000000000000001', 'hex')] as const;

/** A TCP connection to a port of the guest, carried by the agent, so it needs no guest network. */
export async function connectToPort(agent: Agent, port: number, only?: Buffer): Promise<Duplex> {
  const connect = (address: Buffer) => agent('connect', bytes(address), u32(port));
  const connected = only ? connect(only) : connect(loopback[0]).catch(() => connect(loopback[1]));
  const handle = u32((await connected).u32());
  const send = async (data: Buffer): Promise<void> => {
    for (let at = 0; at < data.length && !stream.destroyed; at += maxDataBytes) {
      await agent('write', handle, bytes(data.subarray(at, at + maxDataBytes)));
    }
  };
  const stream: Duplex = new Duplex({
    read() {
      agent('read', handle, u32(maxDataBytes), u32(1)).then(
        (reply) => this.push(reply.isEmpty ? null : reply.rest()),
        (error: unknown) => this.destroy(error as Error),
      );
    },
    write(data: Buffer, _encoding, done) {
      send(data).then(done.bind(undefined, null), done);
    },
    final(done) {
      void agent('shutdown', handle).catch(ignore).then(done.bind(undefined, null));
    },
    destroy(error, done) {
      agent('close', handle).catch(ignore);
      done(error);
    },
  });
  return stream.on('error', ignore);
}
