/** DNS over UDP and TCP: from a guest, and on to the machine's own servers. */
import { randomInt } from 'node:crypto';
import { createSocket } from 'node:dgram';
import { connect, createServer, isIP, isIPv6, type Socket } from 'node:net';
import { deferred, ignore, within } from '../../domain/async.js';
import { answers } from './dns-message.js';

const upstreamWaitMs = 2000;
const idleMs = 10_000;
const maxConnections = 16;

export type Transport = 'udp' | 'tcp';

function framed(message: Buffer): Buffer {
  return Buffer.concat([Buffer.of(message.length >> 8, message.length & 255), message]);
}

async function* messagesOn(socket: Socket): AsyncGenerator<Buffer> {
  let pending = Buffer.of();
  for await (const data of socket) {
    pending = Buffer.concat([pending, data as Buffer]);
    while (pending.length >= 2) {
      const end = 2 + pending.readUInt16BE();
      if (pending.length < end) break;
      yield pending.subarray(2, end);
      pending = pending.subarray(end);
    }
  }
}

async function askOne(server: string, query: Buffer, transport: Transport): Promise<Buffer> {
  const [, host = server, given = '53'] = isIP(server) ? [] : (/^\[?(.*?)]?:(\d+)$/.exec(server) ?? []);
  const answered = deferred<Buffer>();
  const hear = (message: Buffer): void => {
    if (answers(message, query)) answered.resolve(message);
  };
  let close: () => void;
  if (transport === 'udp') {
    const socket = createSocket(isIPv6(host) ? 'udp6' : 'udp4');
    socket
      .on('error', answered.reject)
      .on('message', hear)
      .on('connect', () => socket.send(query));
    socket.connect(Number(given), host);
    close = () => socket.close();
  } else {
    const socket = connect(Number(given), host).on('error', answered.reject);
    socket.write(framed(query));
    messagesOn(socket)
      .next()
      .then((first) => ((first.done ?? false) ? undefined : hear(first.value)), answered.reject);
    close = () => socket.destroy();
  }
  return within(upstreamWaitMs, 'DNS', answered.promise).finally(close);
}

/** Tries each in turn. The id is the host's own, since clones choose the same ones. */
export async function askServers(servers: readonly string[], query: Buffer, transport: Transport) {
  const own = Buffer.from(query);
  own.writeUInt16BE(randomInt(65536));
  for (const server of servers) {
    const answer = await askOne(server, own, transport).catch(ignore);
    answer?.writeUInt16BE(query.readUInt16BE());
    if (answer) return answer;
  }
  return undefined;
}

export type Responder = (message: Buffer, transport: Transport) => Promise<Buffer | undefined>;

/** Serves on two sockets that are already bound. Returns the way to stop. */
export function serveDns([udpFd, tcpFd]: Int32Array, respond: Responder): () => void {
  const udp = createSocket('udp4').on('error', ignore);
  udp.on('message', (message, { address, port }) => {
    respond(message, 'udp')
      .then((answer) => answer && udp.send(answer, port, address, ignore))
      .catch(ignore);
  });
  udp.bind({ fd: udpFd }).unref();

  const connections = new Set<Socket>();
  async function converse(socket: Socket): Promise<void> {
    for await (const message of messagesOn(socket)) {
      const answer = await respond(message, 'tcp');
      if (!answer) return;
      await new Promise((resolve) => socket.write(framed(answer), resolve));
    }
  }
  const tcp = createServer({ allowHalfOpen: true }, (socket) => {
    connections.add(socket.on('error', ignore).setTimeout(idleMs, () => socket.destroy()));
    void converse(socket)
      .catch(ignore)
      .finally(() => connections.delete(socket.destroy()));
  });
  tcp.maxConnections = maxConnections;
  tcp.on('error', ignore).listen({ fd: tcpFd }).unref();

  return () => {
    udp.close();
    tcp.close();
    for (const socket of connections) socket.destroy();
  };
}
