/** Serves one sandbox's volumes at its gateway. Its guest can name only its own mounts. */
import { once } from 'node:events';
import { createServer, type Server, type Socket } from 'node:net';
import { constants } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import { backoffMs, ignore } from '../../domain/async.js';
import { hasType, messageOf } from '../../domain/errors.js';
import { sha256 } from '../../domain/keys.js';
import type { Mount } from '../../domain/volumes/mount.js';
import { volumeLimits } from '../../domain/volumes/volume.js';
import type { VolumeContents } from '../../storage/volumes/contents.js';
import { blockBytes, PathError } from '../../storage/volumes/entries.js';
import { ByteQueue } from '../guest/byte-queue.js';
import { answer, blocksAhead, type Call } from './calls.js';

/** As in native/volume/link.c. */
const header = { bytes: 72, keyAt: 16, numbersAt: 32 };
const ping = 0;
const maxCallers = 2 * volumeLimits.mountsPerSandbox;
const { errno } = constants;

export const keyOfMount = ({ volumeId, path, mode, version }: Mount): string =>
  sha256(JSON.stringify([volumeId, path, mode, version])).slice(0, 16);

export interface VolumeServerParts {
  readonly contents: VolumeContents;
  readonly mounts: readonly Mount[];
  /** For all its mounts together, both with the guest and with the store. */
  readonly bytesPerSecond: number;
  readonly onFault: (message: string) => void;
}

async function* callsFrom(socket: Socket): AsyncGenerator<Call & { key: string }, void> {
  const queue = new ByteQueue();
  const take = (bytes: number): Buffer => {
    const taken = Buffer.from(queue.bytes.subarray(0, bytes));
    queue.drop(bytes);
    return taken;
  };
  let head: Buffer | undefined;
  for await (const piece of socket as AsyncIterable<Buffer>) {
    queue.push(piece);
    for (;;) {
      if (!head && queue.length < header.bytes) break;
      head ??= take(header.bytes);
      const fields = head;
      const [operation = 0, pathBytes = 0, dataBytes = 0] = [0, 4, 8].map((at) => fields.readUInt32LE(at));
      if (pathBytes > volumeLimits.pathBytes || dataBytes > blockBytes) return;
      if (queue.length < pathBytes + dataBytes) break;
      const numbers = [0, 1, 2, 3, 4].map((at) => Number(fields.readBigInt64LE(header.numbersAt + 8 * at)));
      head = undefined;
      yield {
        operation,
        key: fields.toString('latin1', header.keyAt, header.numbersAt),
        numbers: numbers.map((number) => (number < 0 ? undefined : number)),
        path: take(pathBytes),
        data: take(dataBytes),
      };
    }
  }
}

/** Makes a caller wait until what it has used is due. */
class Pace {
  #busyUntil = 0;

  constructor(
    private readonly bytesPerSecond: number,
    private readonly creditBytes = 0,
  ) {}

  readonly charge = (bytes: number): void => {
    this.#busyUntil = Math.max(this.#busyUntil, performance.now()) + (1000 * bytes) / this.bytesPerSecond;
  };

  async wait(): Promise<void> {
    const waitMs = this.#busyUntil - (1000 * this.creditBytes) / this.bytesPerSecond - performance.now();
    if (waitMs > 10) await sleep(waitMs);
  }
}

export function createVolumeServer({ contents, mounts, bytesPerSecond, onFault }: VolumeServerParts): Server {
  const byKey = new Map(mounts.map((mount) => [keyOfMount(mount), mount]));
  const withGuest = new Pace(bytesPerSecond);
  // A call for one byte can move a whole block. The credit covers reading ahead.
  const withStore = new Pace(bytesPerSecond, (blocksAhead + 2) * blockBytes);

  /** While the store is down the guest waits, as for a disk. */
  async function outcomeOf(socket: Socket, mount: Mount, call: Call): Promise<Buffer[] | number> {
    for (let attempt = 0; !socket.destroyed; attempt++) {
      try {
        return (await answer(contents, mount, call, withStore.charge)) ?? errno.EROFS;
      } catch (error) {
        if (error instanceof PathError) return errno[error.errno];
        if (attempt === 0) onFault(`volume ${mount.name} failed: ${messageOf(error)}`);
        if (!hasType(error, 'Unavailable', 'Busy', 'StoreRefused')) {
          return hasType(error, 'NotFound') ? errno.ESTALE : errno.EIO;
        }
      }
      await sleep(backoffMs(attempt, 50, 2000));
    }
    return errno.EIO;
  }

  async function serve(socket: Socket): Promise<void> {
    const closed = new AbortController();
    socket.once('close', () => closed.abort());
    for await (const call of callsFrom(socket)) {
      if (call.operation === ping) continue;
      const mount = byKey.get(call.key);
      const outcome = mount ? await outcomeOf(socket, mount, call) : errno.ESTALE;
      const pieces = typeof outcome === 'number' ? [] : outcome;
      const bytes = pieces.reduce((sum, { length }) => sum + length, 0);
      withGuest.charge(bytes + call.data.length);
      await Promise.all([withGuest.wait(), withStore.wait()]);

      socket.cork();
      socket.write(Buffer.from(Uint32Array.of(typeof outcome === 'number' ? outcome : 0, bytes).buffer));
      for (const piece of pieces) socket.write(piece);
      socket.uncork();
      if (socket.writableNeedDrain) await once(socket, 'drain', { signal: closed.signal });
    }
  }

  // Not `maxConnections`, since a call that is under way outlives its connection.
  let callers = 0;
  return createServer({ noDelay: true }, (socket) => {
    socket.on('error', ignore);
    const serving = ++callers > maxCallers ? Promise.resolve() : serve(socket).catch(ignore);
    void serving.then(() => {
      callers--;
      socket.destroy();
    });
  });
}
