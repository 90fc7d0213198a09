import { randomInt } from 'node:crypto';
import { BlockList } from 'node:net';

/** The same in every clone, each of which has a network of its own. native/agent/network.c has them too. */
export const guestAddress = '10.192.0.2';
export const guestMac = '06:00:0a:c0:00:02';
export const gatewayAddress = '10.192.0.1';
export const gatewayMac = '06:00:0a:c0:00:01';
/** At the gateway, for the guests of templates that have Docker. */
export const pullProxyPort = 5000;
/** native/volume/link.c has it too. */
export const volumesPort = 5001;
/** Guests never name it: the rules lead there. */
export const webProxyPort = 5002;

/** A slot's address is seen only between it and the machine, so it comes from a range that no network uses. */
export const slotRange = '248.64.0.0/12';
export const machineAddress = '248.64.0.1';
export const slotMac = '06:00:f8:40:00:02';
export const machineMac = '06:00:f8:40:00:01';

/** At random from a million, so that a new slot does not inherit what the machine remembers of an old one. */
export function drawSlotAddress(): { address: string; suffix: string } {
  const number = randomInt(2, 2 ** 20 - 1);
  const address = [248, 64 + (number >> 16), (number >> 8) & 255, number & 255].join('.');
  return { address, suffix: number.toString(16).padStart(5, '0') };
}

/** All that is not the public internet. */
export const forbiddenRanges = [
  ...['0.0.0.0/8', '10.0.0.0/8', '100.64.0.0/10', '127.0.0.0/8', '169.254.0.0/16', '172.16.0.0/12', '192.0.0.0/24'],
  ...['192.168.0.0/16', '198.18.0.0/15', '224.0.0.0/3'],
  // Azure serves its machines' secrets at this public address.
  '168.63.129.16',
];

/** All are IPv4. */
export function isInRanges(address: string, ranges: readonly string[]): boolean {
  const list = new BlockList();
  for (const [start = '', bits = '32'] of ranges.map((range) => range.split('/'))) list.addSubnet(start, Number(bits));
  return list.check(address);
}
