/** As much of DNS as a forwarder needs. Queries come from guests, and answers from servers that guests choose. */

const headerBytes = 12;
export const recordTypes = { ipv4: 1, ipv6: 28 } as const;
export const responseCodes = { ok: 0, failure: 2, refused: 5 } as const;

export interface Question {
  /** In lower case, with no dot at the end. */
  readonly name: string;
  readonly type: number;
  /** The query with nothing but its question, so that no other byte of a guest's leaves the host. */
  readonly query: Buffer;
}

export function readQuestion(message: Buffer): Question | undefined {
  const isPlainQuery = message.length > headerBytes && (message.readUInt8(2) & 0xf8) === 0;
  if (!isPlainQuery || message.readUInt16BE(4) !== 1) return undefined;
  const labels: string[] = [];
  let at = headerBytes;
  for (;;) {
    const length = message[at];
    at++;
    if (length === 0) break;
    if (length === undefined || length > 63 || at + length > headerBytes + 255) return undefined;
    labels.push(message.toString('latin1', at, at + length).toLowerCase());
    at += length;
  }
  // A dot inside a label would let a name pass for one in an allowed domain.
  if (at + 4 > message.length || message.readUInt16BE(at + 2) !== 1) return undefined;
  if (!labels.every((label) => /^[\w-]+$/.test(label))) return undefined;
  const query = Buffer.from(message.subarray(0, at + 4)).fill(0, 6, headerBytes);
  query.writeUInt16BE(0x0100, 2);
  return { name: labels.join('.'), type: message.readUInt16BE(at), query };
}

export function emptyAnswer({ query }: Question, code: number): Buffer {
  const answer = Buffer.from(query);
  answer.writeUInt16BE(0x8180 | code, 2);
  return answer;
}

/** The same id and the same question. */
export const answers = (message: Buffer, query: Buffer): boolean =>
  message.length >= query.length &&
  message.readUInt16BE() === query.readUInt16BE() &&
  (message.readUInt8(2) & 0x80) !== 0 &&
  message.subarray(headerBytes, query.length).equals(query.subarray(headerBytes));

/** A name is labels, each after its length, and then a zero or a pointer of two bytes. */
function endOfName(message: Buffer, start: number): number {
  let at = start;
  for (;;) {
    const length = message[at] ?? 0;
    if (length === 0) return at + 1;
    if (length >= 0xc0) return at + 2;
    at += 1 + length;
  }
}

/** Returns the IPv4 addresses in an answer, and sets its lifetimes to 0: a copy of the guest elsewhere must ask again. */
export function takeAddresses(answer: Buffer, { query }: Question): string[] {
  const addresses: string[] = [];
  let at = query.length;
  for (let left = answer.readUInt16BE(6); left > 0; left--) {
    at = endOfName(answer, at);
    if (at + 10 > answer.length) break;
    const type = answer.readUInt16BE(at);
    const end = at + 10 + answer.readUInt16BE(at + 8);
    if (end > answer.length) break;
    answer.writeUInt32BE(0, at + 4);
    if (type === recordTypes.ipv4 && end === at + 14) addresses.push(answer.subarray(at + 10, end).join('.'));
    at = end;
  }
  return addresses;
}
