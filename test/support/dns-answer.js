/** Gives the name that a query asks for, and the answer from `names`, which has an address for each. */
export function dnsAnswer(query, names) {
  const labels = [];
  let at = 12;
  for (; query[at]; at += 1 + query[at]) labels.push(query.toString('latin1', at + 1, at + 1 + query[at]));
  const name = labels.join('.');
  const address = names[name];
  const head = Buffer.from(query.subarray(0, at + 5));
  head.writeUInt16BE(address ? 0x8180 : 0x8183, 2);
  head.writeUInt16BE(address ? 1 : 0, 6);
  const record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 14, 16, 0, 4, ...(address?.split('.').map(Number) ?? [])];
  return { name, message: Buffer.concat([head, Buffer.from(address ? record : [])]) };
}
