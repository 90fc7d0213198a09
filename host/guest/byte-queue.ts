/** Room for one read from a socket, after an unfinished frame. */
const keptCapacity = 128 << 10;

/** Bytes in at one end and out at the other, in one piece of memory. */
export class ByteQueue {
  #memory = Buffer.alloc(0);
  #start = 0;
  #end = 0;

  get length(): number {
    return this.#end - this.#start;
  }

  /** Valid until the next `push`. */
  get bytes(): Buffer {
    return this.#memory.subarray(this.#start, this.#end);
  }

  push(data: Uint8Array): void {
    if (this.#end + data.length > this.#memory.length) {
      const wanted = 2 * this.length + data.length;
      const memory = wanted > this.#memory.length ? Buffer.allocUnsafe(wanted) : this.#memory;
      this.#end = this.bytes.copy(memory);
      this.#start = 0;
      this.#memory = memory;
    }
    this.#memory.set(data, this.#end);
    this.#end += data.length;
  }

  drop(bytes = this.length): void {
    this.#start += bytes;
    if (this.length > 0) return;
    this.#start = 0;
    this.#end = 0;
    if (this.#memory.length > keptCapacity) this.#memory = Buffer.alloc(0);
  }
}
