/** How a request reaches an S3 server: its region, its turn, its deadline, and the type of its failure. */
import { CreateBucketCommand, S3Client, S3ServiceException } from '@aws-sdk/client-s3';
import { loadConfig, NODE_REGION_CONFIG_FILE_OPTIONS, NODE_REGION_CONFIG_OPTIONS } from '@smithy/core/config';
import { Semaphore, type SemaphoreInterface, withTimeout } from 'async-mutex';
import { CoppiceError, errnoOf, messageOf } from '../../domain/errors.js';
import { hideSecrets } from '../../domain/process/secrets.js';

export interface S3Server {
  readonly bucket: string;
  /** Beats the AWS variables and profile. */
  readonly region?: string;
  readonly endpoint?: string;
  readonly createsBucket?: boolean;
  readonly timeScale: number;
}

/** Requests in flight. Each lane has its own queue, so that no amount of other work can make a lease lapse. */
const laneWidths = { lease: 64, other: 256 };
export type Lane = keyof typeof laneWidths;

const maxQueueMs = 30_000;
const requestMs = 5000;
const slowestBytesPerMs = 250;
/** Each is up to three attempts of the SDK's. More of those would slow every answer in an outage, by their back-off. */
const maxSendsIfDropped = 4;

export const statusOf = (error: unknown): number | undefined =>
  error instanceof S3ServiceException ? error.$metadata.httpStatusCode : undefined;
export const isNamed = (error: unknown, name: string): boolean =>
  error instanceof S3ServiceException && error.name === name;

/** MinIO closes a connection after a 412, so under contention the pool holds several that are dead. */
const wasDropped = (error: unknown): boolean => ['ECONNRESET', 'EPIPE'].includes(errnoOf(error) ?? '');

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

/** The SDK's own last resort is the region of the EC2 instance, which says nothing of the bucket's. */
const regionFromAwsSettings = (): (() => Promise<string>) =>
  loadConfig(
    {
      ...NODE_REGION_CONFIG_OPTIONS,
      environmentVariableSelector: (variables) => [variables.AWS_REGION, variables.AWS_DEFAULT_REGION].find(Boolean),
      default: 'us-east-1',
    },
    NODE_REGION_CONFIG_FILE_OPTIONS,
  );

export type Send<Value> = (client: S3Client, options: { abortSignal: AbortSignal }) => Promise<Value>;

/** Credentials come from the AWS SDK's usual places. */
export class S3Connection {
  readonly #client: S3Client;
  readonly #lanes: Record<Lane, SemaphoreInterface>;
  /** A bucket that vanishes later is a fault, which an empty one would hide. */
  #hasSeenBucket = false;

  constructor(private readonly server: S3Server) {
    const agent = { maxSockets: laneWidths.lease + laneWidths.other };
    this.#client = new S3Client({
      region: server.region ?? regionFromAwsSettings(),
      endpoint: server.endpoint,
      forcePathStyle: server.endpoint !== undefined,
      requestHandler: { httpAgent: agent, httpsAgent: agent },
      // Every object carries its own hash, and many servers lack the SDK's newer checksums.
      requestChecksumCalculation: 'WHEN_REQUIRED',
      responseChecksumValidation: 'WHEN_REQUIRED',
    });
    const tooBusy = this.#failure('Unavailable', 'too many requests are waiting for it');
    const lane = (width: number) => withTimeout(new Semaphore(width), maxQueueMs * server.timeScale, tooBusy);
    this.#lanes = { lease: lane(laneWidths.lease), other: lane(laneWidths.other) };
  }

  #failure(type: 'Unavailable' | 'StoreRefused', cause: string): CoppiceError {
    const what = type === 'Unavailable' ? 'failed' : 'refused';
    return new CoppiceError(type, hideSecrets(`The object store ${what} (bucket ${this.server.bucket}): ${cause}`));
  }

  /** `send` may run several times. Its deadline, which grows with `bytes`, starts when its turn comes. */
  request<Value>(lane: Lane, bytes: number, send: Send<Value>): Promise<Value> {
    return this.#lanes[lane].runExclusive(async () => {
      const allowedMs = Math.ceil((requestMs + bytes / slowestBytesPerMs) * this.server.timeScale);
      const abortSignal = AbortSignal.timeout(allowedMs);
      try {
        const value = await this.#sendToBucket(send, abortSignal);
        this.#hasSeenBucket = true;
        return value;
      } catch (error) {
        if (isRefusal(error, this.#hasSeenBucket)) {
          throw this.#failure('StoreRefused', `${error.name}: ${error.message}`);
        }
        const cause = abortSignal.aborted ? 'it did not answer in time' : messageOf(error) || errnoOf(error);
        throw this.#failure('Unavailable', cause ?? '');
      }
    });
  }

  async #sendToBucket<Value>(send: Send<Value>, abortSignal: AbortSignal): Promise<Value> {
    try {
      return await this.#send(send, abortSignal);
    } catch (error) {
      if (!isNamed(error, 'NoSuchBucket') || !this.server.createsBucket || this.#hasSeenBucket) throw error;
    }
    const create = new CreateBucketCommand({ Bucket: this.server.bucket });
    await this.#client.send(create, { abortSignal }).catch((refusal: unknown) => {
      if (statusOf(refusal) !== 409) throw refusal;
    });
    return this.#send(send, abortSignal);
  }

  async #send<Value>(send: Send<Value>, abortSignal: AbortSignal): Promise<Value> {
    for (let sends = 1; ; sends++) {
      try {
        return await send(this.#client, { abortSignal });
      } catch (error) {
        if (!wasDropped(error) || abortSignal.aborted || sends === maxSendsIfDropped) throw error;
      }
    }
  }
}
