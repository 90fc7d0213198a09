import {
  CreateBucketCommand,
  DeleteObjectCommand,
  GetObjectCommand,
  ListObjectsV2Command,
  PutObjectCommand,
  S3Client,
  S3ServiceException,
} from '@aws-sdk/client-s3';
import { CoppiceError, errnoOf, messageOf } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import { type Listed, maxObjectBytes, type ObjectStore, type StoredObject } from './object-store.js';

export interface S3Options {
  readonly bucket: string;
  /** Empty, or ending with a slash. */
  readonly prefix: string;
  readonly region: string;
  readonly endpoint?: string;
  readonly createsBucket?: boolean;
  readonly timeScale: number;
}

const requestMs = 5000;
const slowestBytesPerMs = 250;

const statusOf = (error: unknown): number | undefined =>
  error instanceof S3ServiceException ? error.$metadata.httpStatusCode : undefined;
const isNamed = (error: unknown, name: string): boolean => error instanceof S3ServiceException && error.name === name;
const isMissingKey = (error: unknown): boolean => isNamed(error, 'NoSuchKey');

const refusingStatuses = [301, 401, 403, 405, 501];
const refusingNames = [
  'NoSuchBucket',
  'InvalidBucketName',
  'AuthorizationHeaderMalformed',
  'IllegalLocationConstraintException',
  'InvalidRegion',
  'InvalidToken',
  'ExpiredToken',
];

/** Whether only an operator can cure it. Credentials that were found before may come from a service that is away. */
function isRefusal(error: unknown, hasWorked: boolean): error is Error {
  if (error instanceof Error && error.name === 'CredentialsProviderError') return !hasWorked;
  // The SDK corrects its clock by that answer.
  if (isNamed(error, 'RequestTimeTooSkewed')) return false;
  return refusingStatuses.includes(statusOf(error) ?? 0) || refusingNames.some((name) => isNamed(error, name));
}

/** Credentials come from the AWS SDK's usual places. */
export class S3Store implements ObjectStore {
  readonly #client: S3Client;
  #proof: Promise<void> | undefined;
  /** A bucket that vanishes later is a fault, which an empty one would hide. */
  #hasSeenBucket = false;

  constructor(private readonly options: S3Options) {
    this.#client = new S3Client({
      region: options.region,
      endpoint: options.endpoint,
      forcePathStyle: options.endpoint !== undefined,
      // Every object carries its own hash, and many servers lack the SDK's newer checksums.
      requestChecksumCalculation: 'WHEN_REQUIRED',
      responseChecksumValidation: 'WHEN_REQUIRED',
    });
  }

  #locate(key: string): { Bucket: string; Key: string } {
    return { Bucket: this.options.bucket, Key: this.options.prefix + key };
  }

  async #request<Value>(
    bytes: number,
    send: (options: { abortSignal: AbortSignal }) => Promise<Value>,
  ): Promise<Value> {
    const abortSignal = AbortSignal.timeout(
      Math.ceil((requestMs + bytes / slowestBytesPerMs) * this.options.timeScale),
    );
    try {
      const value = await send({ abortSignal }).catch(async (error: unknown) => {
        if (!isNamed(error, 'NoSuchBucket') || !this.options.createsBucket || this.#hasSeenBucket) throw error;
        await this.#client
          .send(new CreateBucketCommand({ Bucket: this.options.bucket }), { abortSignal })
          .catch((refusal: unknown) => {
            if (statusOf(refusal) !== 409) throw refusal;
          });
        return send({ abortSignal });
      });
      this.#hasSeenBucket = true;
      return value;
    } catch (error) {
      if (isRefusal(error, this.#hasSeenBucket)) {
        const cause = `${error.name}: ${error.message}`;
        throw new CoppiceError('StoreRefused', `The object store refused (bucket ${this.options.bucket}): ${cause}`);
      }
      const cause = abortSignal.aborted ? 'it did not answer in time' : messageOf(error) || errnoOf(error);
      throw new CoppiceError('Unavailable', `The object store failed (bucket ${this.options.bucket}): ${cause ?? ''}`);
    }
  }

  #read(key: string, expectedBytes: number, range?: string): Promise<StoredObject | undefined> {
    return this.#request(expectedBytes, async (options) => {
      try {
        const reply = await this.#client.send(new GetObjectCommand({ ...this.#locate(key), Range: range }), options);
        if (!reply.Body || (reply.ContentLength ?? 0) > maxObjectBytes)
          throw new Error(`${key} has an impossible size`);
        const bytes = await reply.Body.transformToByteArray();
        return { data: Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length), version: reply.ETag ?? '' };
      } catch (error) {
        if (isMissingKey(error)) return undefined;
        if (statusOf(error) === 416) return { data: Buffer.alloc(0), version: '' };
        throw error;
      }
    });
  }

  get(key: string): Promise<StoredObject | undefined> {
    return this.#read(key, 0);
  }

  async getRange(key: string, offset: number, bytes: number): Promise<Buffer | undefined> {
    return (await this.#read(key, bytes, `bytes=${offset}-${offset + bytes - 1}`))?.data;
  }

  async put(key: string, data: Uint8Array): Promise<void> {
    await this.#request(data.length, (options) =>
      this.#client.send(new PutObjectCommand({ ...this.#locate(key), Body: data }), options),
    );
  }

  async putIf(key: string, data: Uint8Array, version: string | undefined): Promise<boolean> {
    this.#proof ??= this.#proveConditions().catch((error: unknown) => {
      this.#proof = undefined;
      throw error;
    });
    await this.#proof;
    return this.#putIf(key, data, version);
  }

  #putIf(key: string, data: Uint8Array, version: string | undefined): Promise<boolean> {
    const condition = version === undefined ? { IfNoneMatch: '*' } : { IfMatch: version };
    return this.#request(data.length, async (options) => {
      try {
        await this.#client.send(new PutObjectCommand({ ...this.#locate(key), Body: data, ...condition }), options);
        return true;
      } catch (error) {
        if (statusOf(error) === 412 || statusOf(error) === 409 || isMissingKey(error)) return false;
        throw error;
      }
    });
  }

  /** Some servers ignore the conditions, which would let a stale host overwrite a newer checkpoint. */
  async #proveConditions(): Promise<void> {
    const key = `probes/${randomId()}`;
    await this.put(key, Buffer.from('first'));
    const overwritten =
      (await this.#putIf(key, Buffer.from('second'), undefined)) ||
      (await this.#putIf(key, Buffer.from('third'), `"${'0'.repeat(32)}"`));
    await this.delete(key);
    if (overwritten) {
      throw new CoppiceError('StoreRefused', 'The object store ignores If-Match or If-None-Match, which Coppice needs');
    }
  }

  async delete(key: string): Promise<void> {
    await this.#request(0, (options) => this.#client.send(new DeleteObjectCommand(this.#locate(key)), options));
  }

  async list(prefix: string): Promise<Listed[]> {
    const { Bucket, Key: Prefix } = this.#locate(prefix);
    const listed: Listed[] = [];
    let token: string | undefined;
    do {
      const command = new ListObjectsV2Command({ Bucket, Prefix, ContinuationToken: token });
      const page = await this.#request(0, (options) => this.#client.send(command, options));
      for (const { Key = '', Size = 0 } of page.Contents ?? []) {
        if (!Key.endsWith('/')) listed.push({ key: Key.slice(this.options.prefix.length), bytes: Size });
      }
      token = page.IsTruncated ? page.NextContinuationToken : undefined;
    } while (token);
    return listed;
  }
}
