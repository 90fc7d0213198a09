/** The little-endian fields of the guest link. Everything read here comes from a hostile guest. */

export class GuestProtocolError extends Error {
  override readonly name = 'GuestProtocolError';
}

export function u32(value: number): Buffer {
  const field = Buffer.allocUnsafe(4);
  field.writeUInt32LE(value);
  return field;
}

export function u64(value: number | bigint): Buffer {
  const field = Buffer.allocUnsafe(8);
  field.writeBigUInt64LE(BigInt(value));
  return field;
}

export const bytes = (data: Uint8Array): Buffer => Buffer.concat([u32(data.length), data]);
export const text = (value: string): Buffer => bytes(Buffer.from(`${value}\0`));
export const texts = (values: readonly string[]): Buffer => Buffer.concat([u32(values.length), ...values.map(text)]);

export class FieldReader {
  #at = 0;

  constructor(private readonly data: Buffer) {}

  get isEmpty(): boolean {
    return this.#at === this.data.length;
  }

  #take(length: number): Buffer {
    if (length > this.data.length - this.#at) {
      throw new GuestProtocolError('The guest sent a message that is cut short');
    }
    this.#at += length;
    return this.data.subarray(this.#at - length, this.#at);
  }

  u32(): number {
    return this.#take(4).readUInt32LE();
  }

  i64(): bigint {
    return this.#take(8).readBigInt64LE();
  }

  u64(): number {
    return Number(this.#take(8).readBigUInt64LE());
  }

  bytes(): Buffer {
    return this.#take(this.u32());
  }

  text(): string {
    return this.bytes().subarray(0, -1).toString();
  }

  rest(): Buffer {
    return this.#take(this.data.length - this.#at);
  }
}
