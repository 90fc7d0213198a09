import {
  DeleteObjectCommand,
  GetObjectCommand,
  HeadObjectCommand,
  type HeadObjectOutput,
  ListObjectsV2Command,
  PutObjectCommand,
  type S3ServiceException,
} from '@aws-sdk/client-s3';
import { randomId } from '../../domain/keys.js';
import {
  type Entry,
  keysPerRequest,
  type Listed,
  maxObjectBytes,
  type ObjectStore,
  type StoredObject,
} from './object-store.js';
import { type Condition, type Dialect, ifAbsent, probeConditions } from './s3-conditions.js';
import { isNamed, S3Connection, type S3Server, type Send, statusOf } from './s3-connection.js';
import { UnsafeStore } from './store-check.js';

export interface S3Options extends S3Server {
  /** Empty, or ending with a slash. */
  readonly prefix: string;
}

/** Where `Fleet` keeps the records by which leases are renewed and revoked. */
const leasePrefix = 'hosts/';

const notImplemented = 501;

const isMissingKey = (error: unknown): boolean => isNamed(error, 'NoSuchKey');
const isUnmetCondition = (error: unknown): error is S3ServiceException =>
  statusOf(error) === 412 || statusOf(error) === 409 || isMissingKey(error);

export class S3Store implements ObjectStore {
  readonly #connection: S3Connection;
  #dialect: Promise<Dialect> | undefined;

  constructor(private readonly options: S3Options) {
    this.#connection = new S3Connection(options);
  }

  #locate(key: string): { Bucket: string; Key: string } {
    return { Bucket: this.options.bucket, Key: this.options.prefix + key };
  }

  #request<Value>(key: string, bytes: number, send: Send<Value>): Promise<Value> {
    return this.#connection.request(key.startsWith(leasePrefix) ? 'lease' : 'other', bytes, send);
  }

  #read(key: string, expectedBytes: number, range?: string): Promise<StoredObject | undefined> {
    return this.#request(key, expectedBytes, async (client, options) => {
      try {
        const reply = await client.send(new GetObjectCommand({ ...this.#locate(key), Range: range }), options);
        if (!reply.Body || (reply.ContentLength ?? 0) > maxObjectBytes) {
          throw new Error(`${key} has an impossible size`);
        }
        const bytes = await reply.Body.transformToByteArray();
        return { data: Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length), version: reply.ETag ?? '' };
      } catch (error) {
        if (isMissingKey(error)) return undefined;
        if (statusOf(error) === 416) return { data: Buffer.alloc(0), version: '' };
        throw error;
      }
    });
  }

  #head(key: string): Promise<HeadObjectOutput | undefined> {
    return this.#request(key, 0, (client, options) =>
      client.send(new HeadObjectCommand(this.#locate(key)), options).catch((error: unknown) => {
        if (statusOf(error) !== 404) throw error;
        return undefined;
      }),
    );
  }

  get(key: string): Promise<StoredObject | undefined> {
    return this.#read(key, 0);
  }

  async getRange(key: string, offset: number, bytes: number): Promise<Buffer | undefined> {
    return (await this.#read(key, bytes, `bytes=${offset}-${offset + bytes - 1}`))?.data;
  }

  async put(key: string, data: Uint8Array): Promise<void> {
    await this.#request(key, data.length, (client, options) =>
      client.send(new PutObjectCommand({ ...this.#locate(key), Body: data }), options),
    );
  }

  async putIf(key: string, data: Uint8Array, version: string | undefined): Promise<boolean> {
    this.#dialect ??= probeConditions(this, this.#write.bind(this)).catch((error: unknown) => {
      this.#dialect = undefined;
      throw error;
    });
    const { ifVersion, matchesMissingKeys } = await this.#dialect;
    if (version === undefined) return this.#write(key, data, ifAbsent);
    // This leaves a delete between the two requests unnoticed, and such a server offers nothing better.
    if (matchesMissingKeys && !(await this.#head(key))) return false;
    return this.#write(key, data, ifVersion(version));
  }

  /** A write whose answer was lost is sent again, and then fails against itself. Its mark tells it from a rival's. */
  async #write(key: string, data: Uint8Array, condition: Condition): Promise<boolean> {
    const mark = randomId();
    const input = { ...this.#locate(key), Body: data, Metadata: { write: mark }, ...condition };
    let sends = 0;
    const outcome = await this.#request(key, data.length, async (client, options) => {
      sends++;
      try {
        await client.send(new PutObjectCommand(input), options);
        return 'written';
      } catch (error) {
        if (statusOf(error) === notImplemented) return 'unsupported';
        if (!isUnmetCondition(error)) throw error;
        return sends > 1 || (error.$metadata.attempts ?? 1) > 1 ? 'unknown' : 'refused';
      }
    });
    if (outcome === 'unsupported') throw new UnsafeStore('does not implement conditional writes, which Coppice needs');
    return outcome === 'unknown' ? (await this.#head(key))?.Metadata?.write === mark : outcome === 'written';
  }

  async delete(key: string): Promise<void> {
    await this.#request(key, 0, (client, options) => client.send(new DeleteObjectCommand(this.#locate(key)), options));
  }

  async list(prefix: string): Promise<Listed[]> {
    return (await this.page(prefix, undefined, Infinity)).map(({ key, bytes }) => ({ key, bytes }));
  }

  async page(prefix: string, after: string | undefined, limit: number): Promise<Entry[]> {
    const { Bucket, Key: Prefix } = this.#locate(prefix);
    const entries: Entry[] = [];
    let token: string | undefined;
    do {
      const from =
        token === undefined ? { StartAfter: after && this.#locate(after).Key } : { ContinuationToken: token };
      const input = { Bucket, Prefix, MaxKeys: Math.min(keysPerRequest, limit - entries.length), ...from };
      const page = await this.#request(prefix, 0, (client, options) =>
        client.send(new ListObjectsV2Command(input), options),
      );
      for (const { Key = '', Size: bytes = 0, LastModified, ETag: stamp = '' } of page.Contents ?? []) {
        const modifiedAt = LastModified?.getTime() ?? Date.now();
        if (!Key.endsWith('/')) entries.push({ key: Key.slice(this.options.prefix.length), bytes, modifiedAt, stamp });
      }
      token = page.IsTruncated ? page.NextContinuationToken : undefined;
    } while (token && entries.length < limit);
    return entries;
  }
}
