/** The one container for stored structures: a version, a checksum, a JSON header and binary parts. */
import { createHash } from 'node:crypto';
import type { z } from 'zod';
import { CoppiceError } from '../domain/errors.js';

const format = 1;
/** The checksum comes last. */
export const checksumBytes = 32;

const checksumOf = (data: Uint8Array): Buffer => createHash('sha256').update(data).digest();

export function wrap(kind: string, header: unknown, parts: readonly Uint8Array[] = []): Buffer {
  const pieces = [Buffer.from(JSON.stringify(header)), ...parts].flatMap((part) => {
    const length = Buffer.alloc(4);
    length.writeUInt32LE(part.length);
    return [length, part];
  });
  const body = Buffer.concat([Buffer.from(`coppice ${kind} ${format}\n`), ...pieces]);
  return Buffer.concat([body, checksumOf(body)]);
}

export function unwrap<Header>(
  kind: string,
  schema: z.ZodType<Header>,
  data: Buffer,
): { header: Header; part: (index: number) => Buffer; optionalPart: (index: number) => Buffer | undefined } {
  const corrupt = (fault: string) => new CoppiceError('Corrupt', `A stored ${kind} ${fault}`);
  const line = /^coppice ([a-z]+) (\d+)\n/.exec(data.toString('latin1', 0, 64));
  if (line?.[1] !== kind) throw corrupt('has the wrong signature');
  if (Number(line[2]) !== format) throw corrupt(`has format ${line[2] ?? ''}, and this release reads ${format}`);
  const body = data.subarray(0, -checksumBytes);
  if (!checksumOf(body).equals(data.subarray(-checksumBytes))) throw corrupt('fails its checksum');

  const parts: Buffer[] = [];
  for (let at = line[0].length; at < body.length;) {
    const end = at + 4 > body.length ? Infinity : at + 4 + body.readUInt32LE(at);
    if (end > body.length) throw corrupt('is cut short');
    parts.push(body.subarray(at + 4, end));
    at = end;
  }
  const part = (index: number): Buffer => {
    const found = parts[index + 1];
    if (!found) throw corrupt('lacks a part');
    return found;
  };
  try {
    return { header: schema.parse(JSON.parse(part(-1).toString())), part, optionalPart: (index) => parts[index + 1] };
  } catch {
    throw corrupt('has a malformed header');
  }
}
