/** The two nftables rule sets. Every value in them has passed a schema for addresses or ports. */
import { CoppiceError } from '../../domain/errors.js';
import { type Allowance, type Egress, egressSchema, isDomain } from '../../domain/sandbox/network.js';
import {
  forbiddenRanges,
  gatewayAddress,
  guestAddress,
  pullProxyPort,
  slotRange,
  volumesPort,
  webProxyPort,
} from './addresses.js';

export const maxLearnedAddresses = 4096;
const maxConnections = 16_384;
const newConnectionsPerSecond = 500;

/** A port is absent where the whole address is meant. */
export type Endpoint = Allowance;

const isIpv4 = (entry: string): boolean => !entry.includes(':') && !isDomain(entry);

/** The addresses that the rules open whatever name a guest asks for there. */
export const rangesAllowedBy = ({ allowOut, dnsServers = [] }: Egress): string[] => [
  ...allowOut.filter(isIpv4),
  ...(allowOut.some(isDomain) ? dnsServers : []),
];

/** The traffic that the web proxy must see, to judge its name or to set its headers. */
function proxiedBy(egress: Egress | undefined): string[] {
  return [
    ...(egress?.headerRules ? [`ip daddr != ${gatewayAddress} th dport 443`] : []),
    ...(egress?.allowOut.some(isDomain) ? ['ip daddr @learned ip daddr != @allowed th dport { 80, 443 }'] : []),
  ];
}

export const needsWebProxy = (egress: Egress | undefined): boolean => proxiedBy(egress).length > 0;

/** A refusal and not silence, so that a program fails at once. */
const refuse = `chain refuse {
    meta l4proto tcp reject with tcp reset
    reject with icmpx admin-prohibited
  }`;

const matching = ({ range, port }: Endpoint): string =>
  `ip daddr ${range}${port === undefined ? '' : ` meta l4proto { tcp, udp } th dport ${port}`}`;

const each = (endpoints: readonly Endpoint[], verdict: string): string =>
  endpoints.map((endpoint) => `${matching(endpoint)} ${verdict}`).join('\n');

const setOf = (name: string, ranges: readonly string[]): string =>
  `set ${name} { type ipv4_addr; flags interval; auto-merge; ${ranges.length > 0 ? `elements = { ${ranges.join(', ')} };` : ''} }`;

/** One transaction, so that there is no moment without rules. */
const replacing = (table: string, body: string): string =>
  `table inet ${table}\ndelete table inet ${table}\ntable inet ${table} {\n${body}\n}\n`;

/** What a slot's rules depend on. It is the same for all of one host's slots. */
export interface OperatorPolicy {
  readonly allowances: readonly Allowance[];
}

/**
 * Inside one sandbox's namespace. Every packet is judged, in both directions, so that a change of rules also cuts
 * open connections. The forbidden ranges are here as well as on the machine, in case something flushes that table.
 */
export function slotRules({ allowances }: OperatorPolicy, egress: Egress | undefined, learned: readonly string[]) {
  // Checked again here, since any Temporal client can send a workflow rules.
  const { data, error } = egressSchema.safeParse(egress ?? {});
  if (error) throw new CoppiceError('BadRequest', `Bad network rules: ${error.issues[0]?.message ?? ''}`);
  const proxied = proxiedBy({ ...data, headerRules: egress?.headerRules });
  const fromGuest = `iifname "tap*" ip saddr ${guestAddress}`;
  return replacing(
    'coppice',
    `${setOf('allowed', rangesAllowedBy(data))}
  ${setOf('denied', data.denyOut.filter(isIpv4))}
  ${setOf('forbidden', forbiddenRanges)}
  set learned { type ipv4_addr; size ${maxLearnedAddresses}; ${learned.length > 0 ? `elements = { ${learned.join(', ')} };` : ''} }
  ${refuse}
  chain operator {
    ${each(allowances, 'return')}
    ip daddr @forbidden goto refuse
  }
  chain user {
    ct original ip daddr @allowed return
    ct original ip daddr @learned return
    ct original ip daddr @denied goto refuse
  }
  chain outbound {
    ct state != { new, established, related } drop
    jump operator
    jump user
    ct state != new accept
    limit rate over ${newConnectionsPerSecond}/second burst ${4 * newConnectionsPerSecond} packets drop
    ct count over ${maxConnections} goto refuse
    accept
  }
  chain forward {
    type filter hook forward priority filter; policy drop;
    ${proxied.map((match) => `${fromGuest} meta l4proto { tcp, udp } ${match} goto refuse`).join('\n')}
    ${fromGuest} oifname "uplink" goto outbound
    iifname "uplink" ct state { established, related } jump user
    iifname "uplink" ct state { established, related } accept
  }
  chain to_proxy {
    jump user
    ct state new limit rate over ${newConnectionsPerSecond}/second burst ${4 * newConnectionsPerSecond} packets drop
    accept
  }
  chain input {
    type filter hook input priority filter; policy drop;
    ${fromGuest} ct status dnat goto to_proxy
    ${fromGuest} ip daddr ${gatewayAddress} meta l4proto { tcp, udp } th dport 53 accept
    ${fromGuest} ip daddr ${gatewayAddress} tcp dport { ${pullProxyPort}, ${volumesPort} } accept
    iifname "tap*" goto refuse
    iifname "uplink" ct state { established, related } jump user
    iifname { "uplink", "lo" } ct state { established, related } accept
  }
  chain output {
    type filter hook output priority filter; policy drop;
    oifname "tap*" icmp type destination-unreachable icmp code port-unreachable drop comment "DNS waits for a restart"
    oifname "tap*" ct status dnat tcp flags rst tcp sequence 0 drop comment "so does the web proxy"
    oifname "tap*" accept
    oifname "lo" ct state { established, related } accept comment "a refusal of the web proxy's own connection"
    oifname "uplink" goto outbound
  }
  chain detour {
    type nat hook prerouting priority dstnat;
    ${proxied.map((match) => `${fromGuest} meta l4proto tcp ${match} dnat ip to ${gatewayAddress}:${webProxyPort}`).join('\n')}
  }
  chain nat {
    type nat hook postrouting priority srcnat;
    oifname "uplink" masquerade fully-random comment "clones choose the same ports"
  }`,
  );
}

export const learnRule = (addresses: readonly string[]): string =>
  `add element inet coppice learned { ${addresses.join(', ')} }\n`;

/**
 * In the machine's namespace, for the interfaces of one host's slots and nothing else. It judges before any DNAT, so
 * a port that Docker has published counts as the machine's own.
 */
export function machineRules(name: string, { allowances }: OperatorPolicy, services: readonly Endpoint[]): string {
  const [narrow, wide] = [true, false].map((has) => allowances.filter(({ port }) => (port !== undefined) === has));
  return replacing(
    name,
    `${setOf('forbidden', forbiddenRanges)}
  ${refuse}
  chain from_guest {
    meta nfproto != ipv4 drop
    ip saddr != ${slotRange} drop
    ip daddr ${slotRange} goto refuse
    ${each(narrow ?? [], 'return')}
    ${each(services, 'goto refuse')}
    fib daddr type local goto refuse
    ${each(wide ?? [], 'return')}
    ip daddr @forbidden goto refuse
    fib daddr type != unicast goto refuse
  }
  chain prerouting {
    type filter hook prerouting priority mangle;
    iifname "${name}*" jump from_guest
  }
  chain forward {
    type filter hook forward priority filter;
    oifname "${name}*" ct state != { established, related } drop
    iifname "${name}*" ct state invalid drop
    iifname "${name}*" tcp flags syn tcp option maxseg size set rt mtu
  }
  chain nat {
    type nat hook postrouting priority srcnat;
    iifname "${name}*" masquerade
  }`,
  );
}
