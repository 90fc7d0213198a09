import { constants } from 'node:fs';
import { ignore } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { type Agent, isGuestError, maxDataBytes } from './agent.js';
import { unknownUser } from './commands.js';
import { bytes, FieldReader, text, u32, u64 } from './fields.js';

const metadataPrefix = 'user.e2b.';
/** Requests in flight for one transfer, which is all that it holds in memory. */
const transferWindow = 4;
export const maxListedEntries = 100_000;
const maxListedBytes = 64 << 20;
/** Linux's. */
export const maxPathLength = 4096;

export interface GuestUser {
  readonly uid: number;
  readonly gid: number;
  readonly home: string;
}

export interface FileEntry {
  readonly name: string;
  readonly mode: number;
  /** Of what a link points to, and 0 if that is missing. Otherwise the same as `mode`. */
  readonly targetMode: number;
  readonly size: bigint;
  readonly modified: { readonly seconds: bigint; readonly nanos: number };
  readonly owner: string;
  readonly group: string;
  readonly linkTarget: string;
  readonly metadata: Record<string, string>;
}

export const isDirectory = (mode: number): boolean => (mode & constants.S_IFMT) === constants.S_IFDIR;
export const isFile = (mode: number): boolean => (mode & constants.S_IFMT) === constants.S_IFREG;
export const isLink = (mode: number): boolean => (mode & constants.S_IFMT) === constants.S_IFLNK;

export const listingTooLarge = (): CoppiceError =>
  new CoppiceError('Busy', `A listing may have at most ${maxListedEntries} entries and 64 MiB`);

/** Shared by the folders of one listing. */
export const listingBudget = (entries = maxListedEntries) => ({ entries, bytes: maxListedBytes });

function readEntry(fields: FieldReader): FileEntry {
  const name = fields.text();
  const mode = fields.u32();
  const targetMode = fields.u32();
  const size = fields.i64();
  const modified = { seconds: fields.i64(), nanos: fields.u32() };
  const uid = fields.u32();
  const gid = fields.u32();
  const owner = fields.text();
  const group = fields.text();
  const linkTarget = fields.text();
  const pairs: [string, string][] = [];
  for (const attributes = new FieldReader(fields.bytes()); !attributes.isEmpty;) {
    pairs.push([attributes.text(), attributes.bytes().toString()]);
  }
  const names = { owner: owner || String(uid), group: group || String(gid) };
  return { name, mode, targetMode, size, modified, ...names, linkTarget, metadata: Object.fromEntries(pairs) };
}

/** File calls in the guest. They run as root; a user only says who owns what is made. */
export class GuestFiles {
  constructor(private readonly agent: Agent) {}

  async findUser(name: string): Promise<GuestUser> {
    try {
      const reply = await this.agent('findUser', text(name));
      return { uid: reply.u32(), gid: reply.u32(), home: reply.text() };
    } catch (error) {
      throw isGuestError(error) ? unknownUser(name) : error;
    }
  }

  async stat(path: string): Promise<FileEntry> {
    return readEntry(await this.agent('stat', text(path), text(metadataPrefix)));
  }

  async list(path: string, budget = listingBudget()): Promise<FileEntry[]> {
    const entries: FileEntry[] = [];
    let position = 0n;
    do {
      const reply = await this.agent('readDirectory', text(path), text(metadataPrefix), u64(position));
      position = BigInt.asUintN(64, reply.i64());
      const listed = reply.rest();
      for (const fields = new FieldReader(listed); !fields.isEmpty; budget.entries--) entries.push(readEntry(fields));
      budget.bytes -= Math.max(listed.length, position ? maxDataBytes : 0);
      if (budget.entries < 0 || budget.bytes < 0) throw listingTooLarge();
    } while (position !== 0n);
    return entries;
  }

  async makeDirectory(path: string, { uid, gid }: GuestUser): Promise<void> {
    await this.agent('makeDirectory', text(path), u32(uid), u32(gid));
  }

  async rename(from: string, to: string, { uid, gid }: GuestUser): Promise<void> {
    await this.agent('rename', text(from), text(to), u32(uid), u32(gid));
  }

  async remove(path: string): Promise<void> {
    await this.agent('remove', text(path));
  }

  /** Agents of format 1 answer ENOSYS. */
  async setMode(path: string, mode: number): Promise<void> {
    await this.agent('setMode', text(path), u32(mode));
  }

  /** Replaces the whole set. */
  async setMetadata(path: string, metadata: Readonly<Record<string, string>>): Promise<void> {
    const pairs = Object.entries(metadata).flatMap(([key, value]) => [text(key), bytes(Buffer.from(value))]);
    await this.agent('setAttributes', text(path), text(metadataPrefix), ...pairs);
  }

  async diskUsage(): Promise<{ totalBytes: number; usedBytes: number; freeBytes: number }> {
    const reply = await this.agent('diskUsage', text('/'));
    return { totalBytes: reply.u64(), usedBytes: reply.u64(), freeBytes: reply.u64() };
  }

  /** Reads to the end whatever `stat` says, as files under /proc need. */
  async *read(path: string): AsyncGenerator<Buffer, void> {
    const handle = u32((await this.agent('open', text(path), u32(0), u32(0), u32(0))).u32());
    const ask = (): Promise<Buffer> => {
      const reading = this.agent('read', handle, u32(maxDataBytes), u32(0)).then((reply) => reply.rest());
      reading.catch(ignore);
      return reading;
    };
    try {
      for (const window = [ask(), ask()]; ;) {
        const data = await window.shift();
        if (!data?.length) return;
        while (window.length < (data.length === maxDataBytes ? transferWindow : 1)) window.push(ask());
        yield data;
      }
    } finally {
      this.agent('close', handle).catch(ignore);
    }
  }

  async readSmall(path: string, maxBytes: number): Promise<Buffer> {
    const pieces: Buffer[] = [];
    let length = 0;
    for await (const data of this.read(path)) {
      length += data.length;
      if (length > maxBytes) throw new CoppiceError('BadRequest', `${path} is larger than ${maxBytes} bytes`);
      pieces.push(data);
    }
    return Buffer.concat(pieces);
  }

  /** Writes in place, and makes missing parents. */
  async write(path: string, { uid, gid }: GuestUser, content: AsyncIterable<Buffer> | Iterable<Buffer>): Promise<void> {
    const handle = u32((await this.agent('open', text(path), u32(1), u32(uid), u32(gid))).u32());
    const window: Promise<unknown>[] = [];
    const send = async (data: Buffer): Promise<void> => {
      const writing = this.agent('write', handle, u32(data.length), data);
      writing.catch(ignore);
      if (window.push(writing) >= transferWindow) await window.shift();
    };
    try {
      let gathered: Buffer = Buffer.of();
      for await (const data of content) {
        gathered = gathered.length > 0 ? Buffer.concat([gathered, data]) : data;
        for (; gathered.length >= maxDataBytes; gathered = gathered.subarray(maxDataBytes)) {
          await send(gathered.subarray(0, maxDataBytes));
        }
      }
      if (gathered.length > 0) await send(gathered);
    } finally {
      const closing = this.agent('close', handle);
      closing.catch(ignore);
      window.push(closing);
    }
    await Promise.all(window);
  }
}
