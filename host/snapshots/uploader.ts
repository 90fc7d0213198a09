import { setTimeout as sleep } from 'node:timers/promises';
import { Semaphore } from 'async-mutex';
import { backoffMs, within } from '../../domain/async.js';
import { CoppiceError, hasType, messageOf, problemOf } from '../../domain/errors.js';
import type { AwaitCall } from '../../domain/sandbox/host-calls.js';
import type { Logger } from '../../domain/process/log.js';
import { timed } from '../../domain/process/metrics.js';
import type { Catalog } from '../../storage/catalog/catalog.js';
import type { StorageClient } from '../../storage/daemon/client.js';
import { sandboxOfPin, sandboxPin } from '../../storage/daemon/protocol.js';
import { countFailure } from '../../storage/remote/failures.js';
import { readRoot } from '../../storage/remote/manifest.js';
import type { Publisher } from '../../storage/remote/publisher.js';
import { parseStepPin } from '../../storage/rl/step-pins.js';
import { isHintedPin } from './hinted-snapshots.js';

/** Leaves the processor to new children's first commands, and skips snapshots that are gone by then. */
const uploadDelayMs = 1000;
const maxCommits = 4;
const timerSlackMs = 50;
/** An outage ends by itself. A refusal or a damaged file needs an operator, and each attempt may pack gigabytes. */
const maxPauseMs = { outage: 5000, fault: 60_000 };

/** Nothing that a caller could wait out. */
const isFault = (error: unknown): boolean => hasType(error, 'StoreRefused', 'Corrupt');

/**
 * Makes every pinned snapshot durable, and then records it as its sandbox's checkpoint. The host does this by itself,
 * so a fork pays no call to Temporal for it, and it goes on while Temporal is down.
 */
export class Uploader {
  /** Pins being worked on, and whether each has changed since. */
  readonly #changed = new Map<string, boolean>();
  readonly #commits = new Semaphore(maxCommits);

  constructor(
    private readonly hostId: string,
    private readonly storage: StorageClient,
    private readonly publisher: Publisher,
    private readonly catalog: Catalog,
    private readonly log: Logger,
  ) {}

  async start(): Promise<void> {
    for (const name of Object.keys((await this.storage.call('status')).pins)) this.pinned(name);
  }

  pinned(name: string): void {
    // `StepUploader` has the first kind, and nobody waits for the second.
    if (parseStepPin(name) || isHintedPin(name)) return;
    const isRunning = this.#changed.has(name);
    this.#changed.set(name, true);
    if (!isRunning) void this.#follow(name);
  }

  async #follow(name: string): Promise<void> {
    let failures = 0;
    let pauseMs = uploadDelayMs;
    while (this.#changed.get(name)) {
      await sleep(pauseMs);
      this.#changed.set(name, false);
      try {
        await this.#secure(name);
        failures = 0;
        pauseMs = uploadDelayMs;
      } catch (err) {
        // Once is usual: the snapshot was replaced meanwhile.
        if (failures > 0 || !hasType(err, 'SnapshotLost', 'SnapshotNotHere')) {
          countFailure('up', err);
          this.log.warn({ err, name }, 'cannot upload a snapshot');
        }
        this.#changed.set(name, true);
        pauseMs = backoffMs(++failures, uploadDelayMs, maxPauseMs[isFault(err) ? 'fault' : 'outage']);
      }
    }
    this.#changed.delete(name);
  }

  async #secure(name: string): Promise<void> {
    const pin = await this.storage.call('nextStoredPin', name);
    const wanted = await this.storage.call('findPin', name);
    if (wanted?.publish && JSON.stringify(wanted) !== JSON.stringify(pin)) this.pinned(name);
    if (!pin?.publish) return;
    const { snapshotId, takenAt, owner } = pin;
    await timed('upload', this.publisher.publish(snapshotId, owner ? 'checkpoint' : 'template'));
    const sandboxId = sandboxOfPin(name);
    if (sandboxId === undefined || !owner) return this.storage.call('unpin', name);
    await this.#commits.runExclusive(async () => {
      if (!(await this.storage.call('findPin', name))) return;
      const snapshot = { snapshotId, takenAt, hostId: this.hostId };
      await this.catalog.checkpoints.commit(sandboxId, owner.epoch, snapshot, owner.parentId);
    });
  }

  async await(call: AwaitCall, waitMs: number): Promise<void> {
    const { snapshotId, level } = call;
    const deadline = performance.now() + waitMs;
    let cause: string | undefined;
    for (let failures = 0; ; failures++) {
      try {
        await within(deadline - performance.now(), 'Saving it', this.#reach(call));
        return;
      } catch (error) {
        if (hasType(error, 'SnapshotLost')) throw error;
        const notYet = `Snapshot ${snapshotId} is not ${level} yet.`;
        if (isFault(error)) throw new CoppiceError(problemOf(error).type, `${notYet} ${messageOf(error)}`);
        // The deadline only cuts an attempt short. What made the last one fail says more.
        if (cause === undefined || performance.now() < deadline - timerSlackMs) cause = messageOf(error);
        const pauseMs = backoffMs(failures, 100, 2000);
        if (performance.now() + pauseMs > deadline) {
          const saveFailure = (await this.storage.call('describe', snapshotId))?.saveFailure;
          throw new CoppiceError('Unavailable', `${notYet} ${saveFailure ?? cause}`);
        }
        await sleep(pauseMs);
      }
    }
  }

  /** A host can lose its disk between the upload and the record, and recovery goes by the record. */
  async #wasSaved({ snapshotId, sandboxId, takenAt }: AwaitCall): Promise<boolean> {
    if (!(await readRoot(this.catalog.store, snapshotId))) return false;
    if (sandboxId === undefined || takenAt === undefined) return true;
    const isRecorded = async () => ((await this.catalog.checkpoints.get(sandboxId))?.takenAt ?? -Infinity) >= takenAt;
    if (await isRecorded()) return true;
    await this.#secure(sandboxPin(sandboxId));
    return isRecorded();
  }

  async #reach(call: AwaitCall): Promise<void> {
    const { snapshotId, level, sandboxId } = call;
    if (!(await this.storage.call('describe', snapshotId))) {
      if (await this.#wasSaved(call)) return;
      throw new CoppiceError('SnapshotLost', `Snapshot ${snapshotId} was lost or replaced before it was saved`);
    }
    if (level !== 'held') await this.storage.call('awaitLocal', snapshotId);
    if (level !== 'durable') return;
    await this.publisher.publish(snapshotId, sandboxId === undefined ? 'template' : 'checkpoint');
    if (sandboxId !== undefined) await this.#secure(sandboxPin(sandboxId));
  }
}
