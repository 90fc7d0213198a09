import { Resolver } from 'node:dns';
import { existsSync, openSync } from 'node:fs';
import { Semaphore } from 'async-mutex';
import type { Config } from '../../domain/process/config.js';
import { messageOf } from '../../domain/errors.js';
import type { Logger } from '../../domain/process/log.js';
import { allowancesOf, type Egress } from '../../domain/sandbox/network.js';
import { addon } from '../../native/addon.js';
import { LullWork } from '../lull.js';
import { drawSlotAddress, gatewayAddress, machineAddress, machineMac, slotMac } from './addresses.js';
import type { MachineFirewall } from './machine.js';
import { runProgram } from './programs.js';
import { type Endpoint, slotRules } from './rules.js';
import { type Learned, Slot, type SlotPolicy } from './slot.js';

const addressAttempts = 4;
/** Twice the largest packet that the kernel hands on unsplit. */
const minBurstBytes = 128 << 10;

type Settings = Pick<
  Config,
  'networkAllow' | 'networkDns' | 'networkSlots' | 'networkOutbound' | 'vmNetworkMbPerSecond'
>;

/** Hands out one host's slots. Each is made ahead and used once, so nothing of one guest's can reach the next. */
export class Networks {
  readonly #policy: SlotPolicy;
  readonly #ready: Slot[] = [];
  readonly #refill = new LullWork(this.#addOne.bind(this), (error) =>
    this.log.warn({ cause: messageOf(error) }, 'cannot make a network slot'),
  );
  readonly #makers = new Semaphore(4);
  /** Slots are made with the rules that were last asked for, which the next fork most likely has too. */
  #lastEgress: Egress | undefined;
  #machineDns = new Resolver().getServers();

  constructor(
    private readonly settings: Settings,
    private readonly firewall: MachineFirewall,
    private readonly log: Logger,
  ) {
    this.#policy = {
      allowances: allowancesOf(settings.networkAllow),
      dnsServers: () => (settings.networkOutbound ? (settings.networkDns?.split(',') ?? this.#machineDns) : []),
    };
  }

  /** Call before the first slot is taken, and then now and again. `services` are kept from guests. */
  async refresh(services: readonly Endpoint[]): Promise<void> {
    this.#machineDns = new Resolver().getServers();
    if (this.settings.networkOutbound) await this.firewall.raise(this.#policy, services);
    this.#refill.request();
  }

  /** A spare's rules say nothing of what the next sandbox will want. */
  async take(egress?: Egress, inherited?: Learned, isForSpare = false): Promise<Slot> {
    this.#refill.postpone();
    const fitting = this.#ready.findIndex((slot) => slot.has(egress));
    const slot = this.#ready.splice(Math.max(0, fitting), 1)[0] ?? (await this.#make(egress));
    try {
      await slot.fit(egress, inherited);
      if (!isForSpare) this.#lastEgress = egress;
      return slot;
    } catch (error) {
      slot.close();
      throw error;
    }
  }

  /** The slot of a VMM that an earlier worker started. Its rules stay as they are. */
  adopt(pid: number, egress: Egress | undefined): Slot {
    const slot = new Slot(openSync(`/proc/${pid}/ns/net`, 'r'), this.#policy, egress);
    slot.startDns().catch((error: unknown) => this.log.warn({ cause: messageOf(error) }, 'cannot serve DNS'));
    return slot;
  }

  async #addOne(): Promise<boolean> {
    if (this.#ready.length >= this.settings.networkSlots) return false;
    this.#ready.push(await this.#make(this.#lastEgress));
    return true;
  }

  #make(egress: Egress | undefined): Promise<Slot> {
    return this.#makers.runExclusive(async () => {
      for (let attempt = 1; ; attempt++) {
        const network = await addon().createNetwork();
        const slot = new Slot(network, this.#policy, egress);
        try {
          const [outside, inside, link] = this.#links(slot);
          await runProgram(['nft', '-f', '-'], slotRules(this.#policy, egress, []), network);
          if (outside) await runProgram(['ip', '-batch', '-'], outside);
          await runProgram(['ip', '-batch', '-'], inside, network);
          if (link) await this.#limitRate(link, network);
          await slot.startDns();
          return slot;
        } catch (error) {
          slot.close();
          if (attempt === addressAttempts || !messageOf(error).includes('File exists')) throw error;
        }
      }
    });
  }

  /** Each end of the slot's link shapes what it sends. */
  async #limitRate(link: string, network: number): Promise<void> {
    const bytes = Math.round((this.settings.vmNetworkMbPerSecond ?? 0) * 2 ** 20);
    if (bytes === 0) return;
    const burst = Math.max(minBurstBytes, Math.round(bytes / 50));
    const shaping = `root tbf rate ${bytes}bps burst ${burst} latency 50ms`;
    await runProgram(['tc', '-batch', '-'], `qdisc add dev ${link} ${shaping}\n`);
    await runProgram(['tc', '-batch', '-'], `qdisc add dev uplink ${shaping}\n`, network);
  }

  /** Commands for `ip`, on the machine and in the slot, and the link's name. An address that is taken fails at its route. */
  #links(slot: Slot): [string, string, string?] {
    const loopback = `link set lo up\naddress add ${gatewayAddress}/32 dev lo\n`;
    if (!this.settings.networkOutbound) return ['', loopback];
    const { address, suffix } = drawSlotAddress();
    const name = this.firewall.name + suffix;
    const outside = [
      `link add ${name} address ${machineMac} type veth peer name uplink address ${slotMac} netns ${slot.path}`,
      // Chromium on this machine drops its requests whenever a link gains an address.
      ...(existsSync('/proc/sys/net/ipv6') ? [`link set ${name} addrgenmode none`] : []),
      `link set ${name} up`,
      `route add ${address}/32 dev ${name}`,
      `neighbour add ${address} lladdr ${slotMac} dev ${name} nud permanent`,
    ];
    const inside = [
      `address add ${address}/32 dev uplink`,
      'link set uplink up',
      `neighbour add ${machineAddress} lladdr ${machineMac} dev uplink nud permanent`,
      `route add default via ${machineAddress} dev uplink onlink`,
    ];
    return [`${outside.join('\n')}\n`, `${loopback}${inside.join('\n')}\n`, name];
  }
}
