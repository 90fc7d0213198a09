/**
 * How a snapshot's start ranges reach the daemon:
 *
 * 1. Those with chunks that a start needs are asked for together, and those chunks go to the daemon as they arrive.
 * 2. Those that are only nearby are asked for next.
 * 3. Nearby chunks stay here, compressed, while the start has use for the processors. One that is missed goes at once.
 *
 * Nothing is retried: what does not arrive is missed, and then fetched like any other page.
 */
import { setTimeout as sleep } from 'node:timers/promises';
import { Semaphore } from 'async-mutex';
import { CoppiceError } from '../../domain/errors.js';
import type { Logger } from '../../domain/process/log.js';
import type { StorageClient } from '../daemon/client.js';
import type { Miss } from '../daemon/protocol.js';
import { blockPages } from '../page-map.js';
import { countFailure } from './failures.js';
import { checkChunk, unpackChunk } from './pack.js';
import type { PackReader } from './pack-reader.js';
import type { StartRange } from './start-ranges.js';

/** The daemon unpacks each batch on a thread of its own. */
const chunksPerFill = { needed: 16, nearby: 4 };
const nearbyWaitMs = 1500;
/** Of all ranges that are on their way or waiting here. One that would pass it is not asked for. */
const maxHeldBytes = 256 << 20;

/** Gives a chunk, checked and still compressed. */
type Chunks = (number: number) => Buffer;

const numbersFrom = (first: number, count: number): number[] => Array.from({ length: count }, (_, at) => first + at);
const keyOf = (packId: string, number: number): string => `${packId}/${number}`;

export class RangeFetcher {
  /** By pack and chunk: what sends it to the daemon, once. None of them rejects. */
  readonly #deliveries = new Map<string, () => Promise<void>>();
  readonly #lateFills = new Semaphore(1);
  #heldBytes = 0;

  constructor(
    private readonly packs: PackReader,
    private readonly storage: StorageClient,
    private readonly log: Logger,
  ) {}

  /** Resolves once a page that is on its way has arrived, or failed to. */
  async hurry({ layerId, page }: Miss): Promise<void> {
    await this.#deliveries.get(keyOf(layerId, Math.floor(page / blockPages)))?.();
  }

  /** Asks for the ranges that this host lacks. Their pages go to the daemon once it has `adopted` their packs. */
  async begin(ranges: readonly StartRange[], adopted: Promise<void>): Promise<{ arrived: Promise<unknown> }> {
    const packIds = ranges.map(({ packId }) => packId);
    const cached = this.storage.knowsWorkingSets ? await this.storage.call('cachedChunks', packIds) : {};
    const isAdopted = adopted.then(
      () => true,
      () => false,
    );
    const urgent: Promise<unknown>[] = [];
    const arrivals = ranges
      .toSorted((a, b) => b.needed - a.needed)
      .map(async (range) => {
        const { packId, chunk, chunks, needed, bytes } = range;
        const isLacking = (number: number): boolean =>
          !cached[packId]?.includes(number) && !this.#deliveries.has(keyOf(packId, number));
        if (!numbersFrom(chunk, chunks).some(isLacking) || this.#heldBytes + bytes > maxHeldBytes) return;
        const turn = Promise.all(needed > 0 ? [] : urgent);
        const reading = turn.then(() => this.#read(range)).catch((error: unknown) => this.#report(range, error));
        if (needed > 0) urgent.push(reading);
        const ready = isAdopted.then((isHere) => (isHere ? reading : undefined));
        this.#heldBytes += bytes;
        await this.#deliver(range, ready);
        this.#heldBytes -= bytes;
      });
    return { arrived: Promise.all(arrivals) };
  }

  #report(range: StartRange, err: unknown): undefined {
    countFailure('down', err);
    this.log.warn({ err, range }, 'cannot fetch part of a working set');
    return undefined;
  }

  async #read({ packId, offset, bytes }: StartRange): Promise<Chunks> {
    const reading = this.packs.range(packId, offset, bytes);
    const [data, places] = await Promise.all([
      reading,
      this.packs.index(packId, offset === 0 ? () => reading : undefined),
    ]);
    return (number) => {
      const place = places[number];
      if (!place) throw new CoppiceError('Corrupt', `Pack ${packId} lacks chunk ${number}`);
      return checkChunk(packId, place, data.subarray(place.offset - offset, place.offset - offset + place.bytes));
    };
  }

  async #deliver(range: StartRange, ready: Promise<Chunks | undefined>): Promise<void> {
    const { packId, chunk, chunks } = range;
    const deliveryOf = (first: number, count: number): (() => Promise<void>) => {
      const numbers = numbersFrom(first, count);
      let sending: Promise<void> | undefined;
      const send = async (): Promise<void> => {
        const chunkAt = await ready;
        if (chunkAt) await this.#fill(packId, first, numbers.map(chunkAt));
      };
      const delivery = (): Promise<void> => {
        sending ??= send().catch((error: unknown) => this.#report(range, error));
        return sending;
      };
      for (const number of numbers) this.#deliveries.set(keyOf(packId, number), delivery);
      return delivery;
    };
    const needed = Math.min(range.needed, chunks);
    const batches = (first: number, count: number, size: number) =>
      numbersFrom(0, Math.ceil(count / size)).map((at) =>
        deliveryOf(first + at * size, Math.min(size, count - at * size)),
      );
    const early = batches(chunk, needed, chunksPerFill.needed);
    const late = batches(chunk + needed, chunks - needed, chunksPerFill.nearby);
    await Promise.all(early.map((delivery) => delivery()));
    if (late.length > 0 && (await ready)) await sleep(nearbyWaitMs, undefined, { ref: false });
    for (const delivery of late) await this.#lateFills.runExclusive(delivery);
    for (const number of numbersFrom(chunk, chunks)) this.#deliveries.delete(keyOf(packId, number));
  }

  async #fill(packId: string, firstChunk: number, chunks: readonly Buffer[]): Promise<void> {
    if (this.storage.knowsWorkingSets) return this.storage.call('fillChunks', packId, firstChunk, chunks);
    for (const [at, compressed] of chunks.entries()) {
      const page = (firstChunk + at) * blockPages;
      await this.storage.call('fill', { layerId: packId, page }, [{ page, data: await unpackChunk(compressed) }]);
    }
  }
}
