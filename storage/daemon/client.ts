import { EventEmitter, once } from 'node:events';
import { connect, type Socket } from 'node:net';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';
import { deferred, type Deferred, ignore } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { writeMessage } from './framing.js';
import { type Call, type DaemonCalls, daemonProtocol, type Message, type Miss } from './protocol.js';

type ResultOf<Method extends keyof DaemonCalls> = Awaited<ReturnType<DaemonCalls[Method]>>;

/** One connection to the storage daemon. When it closes, every VM on the host is gone. */
export class StorageClient extends EventEmitter<{ miss: [Miss]; close: [] }> {
  readonly #pending = new Map<number, Deferred<unknown>>();
  #nextId = 1;
  #takesBytes = false;

  private constructor(private readonly socket: Socket) {
    super();
    socket.on('error', ignore).on('close', () => {
      this.emit('close');
      for (const pending of this.#pending.values()) pending.reject(daemonGone());
    });
    createInterface({ input: socket }).on('error', ignore).on('line', this.#receive.bind(this));
  }

  static async connect(path: string, waitMs: number): Promise<StorageClient> {
    for (const deadline = Date.now() + waitMs; ; await sleep(25)) {
      const socket = connect(path);
      try {
        await once(socket, 'connect');
      } catch (cause) {
        if (Date.now() < deadline) continue;
        throw new Error(`No storage daemon answers at ${path}`, { cause });
      }
      const client = new StorageClient(socket);
      const { protocol, takesBytes = false } = await client.call('status');
      client.#takesBytes = takesBytes;
      if (protocol === daemonProtocol) return client;
      throw new Error('The storage daemon is of another release: drain this host, then restart all of it');
    }
  }

  /** False for a daemon of an earlier release, which has outlived its worker. */
  get knowsWorkingSets(): boolean {
    return this.#takesBytes;
  }

  #receive(line: string): void {
    const message = JSON.parse(line) as Message;
    if ('miss' in message) {
      this.emit('miss', message.miss);
      return;
    }
    const pending = this.#pending.get(message.id);
    this.#pending.delete(message.id);
    if (message.problem) pending?.reject(new CoppiceError(message.problem.type, message.problem.message));
    else pending?.resolve(message.result);
  }

  call<Method extends keyof DaemonCalls>(
    method: Method,
    ...args: Parameters<DaemonCalls[Method]>
  ): Promise<ResultOf<Method>> {
    if (this.socket.destroyed) return Promise.reject(daemonGone());
    const call: Call = { id: this.#nextId++, method, args };
    const pending = deferred<unknown>();
    writeMessage(this.socket, call, this.#takesBytes);
    this.#pending.set(call.id, pending);
    return pending.promise as Promise<ResultOf<Method>>;
  }

  close(): void {
    this.socket.destroy();
  }
}

const daemonGone = (): CoppiceError => new CoppiceError('VmLost', 'The storage daemon has died');
