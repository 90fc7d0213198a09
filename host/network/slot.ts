import { closeSync } from 'node:fs';
import { type Server, Socket } from 'node:net';
import { Mutex } from 'async-mutex';
import { ignore } from '../../domain/async.js';
import { allowsName, deniesAll, type Egress } from '../../domain/sandbox/network.js';
import { addon } from '../../native/addon.js';
import { gatewayAddress } from './addresses.js';
import { emptyAnswer, readQuestion, recordTypes, responseCodes, takeAddresses } from './dns-message.js';
import { askServers, serveDns, type Transport } from './dns-transport.js';
import { runProgram } from './programs.js';
import { learnRule, maxLearnedAddresses, type OperatorPolicy, slotRules } from './rules.js';

const maxOpenQueries = 64;

export interface SlotPolicy extends OperatorPolicy {
  readonly dnsServers: () => readonly string[];
}

/** Addresses that allowed names have resolved to, each with its name. The oldest come first. */
export type Learned = ReadonlyMap<string, string>;

const stillAllowed = (learned: Learned, egress: Egress | undefined): Map<string, string> =>
  new Map([...learned].filter(([, name]) => allowsName(egress, name)));

/** One sandbox's network namespace, with its rules and its DNS. It lasts while this object or a VMM holds it. */
export class Slot {
  readonly #changes = new Mutex();
  #learned = new Map<string, string>();
  readonly #stops: (() => void)[] = [];
  #openQueries = 0;
  #isClosed = false;

  /** `egress` is what the namespace's rules say now. */
  constructor(
    private readonly fd: number,
    private readonly policy: SlotPolicy,
    public egress: Egress | undefined,
  ) {}

  get #network(): number {
    // The number may by now be another sandbox's.
    if (this.#isClosed) throw new Error("The sandbox's network has been released");
    return this.fd;
  }

  get path(): string {
    return `/proc/${process.pid}/fd/${this.#network}`;
  }

  get learned(): Learned {
    return this.#learned;
  }

  has(egress: Egress | undefined): boolean {
    return JSON.stringify(egress) === JSON.stringify(this.egress);
  }

  startDns(): Promise<void> {
    return this.#changes.runExclusive(async () => {
      const sockets = await addon().bindInNetwork(this.fd, gatewayAddress, 53);
      this.#stops.push(serveDns(sockets, this.#respond.bind(this)));
    });
  }

  /** Lets the guest reach `server` at that port of its gateway. */
  serve(server: Server, port: number): Promise<void> {
    return this.#changes.runExclusive(async () => {
      const [udp = -1, tcp] = await addon().bindInNetwork(this.#network, gatewayAddress, port);
      closeSync(udp);
      const connections = new Set<Socket>();
      server.on('connection', (socket) => connections.add(socket.once('close', () => connections.delete(socket))));
      server.on('error', ignore).listen({ fd: tcp }).unref();
      this.#stops.push(() => {
        server.close();
        for (const socket of connections) socket.destroy();
      });
    });
  }

  /** From inside the namespace, so the guest's rules and limits hold for it. A failure may show only on the socket. */
  connect(address: string, port: number): Promise<Socket> {
    return this.#changes.runExclusive(async () => {
      const [fd] = await addon().connectInNetwork(this.#network, address, port);
      return new Socket({ fd, allowHalfOpen: true }).on('error', ignore).setNoDelay();
    });
  }

  /** Whether the rules would let the guest look that name up. */
  allows(name: string): boolean {
    return !deniesAll(this.egress) || allowsName(this.egress, name);
  }

  /** With `inherited`, a fork can go on using the addresses that its parent looked up. */
  setRules(egress: Egress | undefined, inherited?: Learned): Promise<void> {
    return this.#changes.runExclusive(() => this.#replace(egress, stillAllowed(inherited ?? this.#learned, egress)));
  }

  /** As `setRules`, for a slot that no guest has used. It costs nothing if the slot was made with those rules. */
  async fit(egress: Egress | undefined, inherited?: Learned): Promise<void> {
    if (!this.has(egress) || inherited?.size) await this.setRules(egress, inherited);
  }

  async #replace(egress: Egress | undefined, learned: Map<string, string>): Promise<void> {
    await this.#nft(slotRules(this.policy, egress, [...learned.keys()]));
    this.egress = egress;
    this.#learned = learned;
  }

  #nft(script: string): Promise<string> {
    return runProgram(['nft', '-f', '-'], script, this.#network);
  }

  #learn(name: string, addresses: readonly string[]): Promise<void> {
    return this.#changes.runExclusive(async () => {
      const fresh = addresses.filter((address) => !this.#learned.has(address)).slice(0, maxLearnedAddresses / 8);
      if (fresh.length === 0 || !allowsName(this.egress, name)) return;
      await this.#nft(learnRule(fresh)).catch(async () => {
        // The set is full, so the older half goes.
        await this.#replace(this.egress, new Map([...this.#learned].slice(-maxLearnedAddresses / 2)));
        await this.#nft(learnRule(fresh));
      });
      for (const address of fresh) this.#learned.set(address, name);
    });
  }

  async #respond(message: Buffer, transport: Transport): Promise<Buffer | undefined> {
    const question = readQuestion(message);
    if (!question || this.#openQueries >= maxOpenQueries) return undefined;
    const isAllowed = allowsName(this.egress, question.name);
    // Or names would carry data out of a sandbox that has no network.
    if (!this.allows(question.name)) return emptyAnswer(question, responseCodes.refused);
    if (question.type === recordTypes.ipv6) return emptyAnswer(question, responseCodes.ok);
    this.#openQueries++;
    try {
      const answer = await askServers(this.policy.dnsServers(), question.query, transport);
      if (answer && isAllowed) await this.#learn(question.name, takeAddresses(answer, question));
      return answer ?? emptyAnswer(question, responseCodes.failure);
    } finally {
      this.#openQueries--;
    }
  }

  close(): void {
    if (this.#isClosed) return;
    this.#isClosed = true;
    // In its turn, since a running `nft` is using the descriptor's number.
    this.#changes
      .runExclusive(() => {
        for (const stop of this.#stops) stop();
        closeSync(this.fd);
      })
      .catch(ignore);
  }
}
