import { setTimeout as sleep } from 'node:timers/promises';
import { Semaphore } from 'async-mutex';
import { backoffMs } from '../../domain/async.js';
import { hasType } from '../../domain/errors.js';
import type { Logger } from '../../domain/process/log.js';
import { timed } from '../../domain/process/metrics.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { StorageClient } from '../../storage/daemon/client.js';
import { sandboxPin } from '../../storage/daemon/protocol.js';
import { countFailure } from '../../storage/remote/failures.js';
import type { Publisher } from '../../storage/remote/publisher.js';
import type { RlCatalog } from '../../storage/rl/rl-catalog.js';
import { parseStepPin, type StepPin } from '../../storage/rl/step-pins.js';

/** Steps that come within this time share one write of their hold. */
const batchMs = 1000;
const maxPauseMs = { outage: 5000, fault: 60_000 };
/** At a time, by the publisher's lane. Few, so that a sandbox's own checkpoint finds a short queue there. */
const maxUploads = { small: 4, large: 2 };
/** A read from the store can come back damaged once. A damaged file stays so. */
const triesIfCorrupt = 3;

/** One sandbox's checkpoints on this host, each list oldest first. */
interface Series {
  readonly episodeId: string;
  readonly sandboxId: string;
  readonly unsaved: StepPin[];
  /** With those that never will be, which may still serve this host. */
  readonly saved: StepPin[];
  isSandboxHere: boolean;
  isWorking: boolean;
}

/**
 * Looks after the checkpoints that steps take. Each is put in a hold, which keeps it from the collector while its episode
 * is open, and then uploaded, oldest first. Its pin stays for as long as its sandbox is here, so that a branch from it
 * reads nothing from the store.
 */
export class StepUploader {
  readonly #bySandbox = new Map<string, Series>();
  readonly #uploads = { small: new Semaphore(maxUploads.small), large: new Semaphore(maxUploads.large) };
  readonly #count = { unsaved: 0, saved: 0 };

  constructor(
    private readonly storage: StorageClient,
    private readonly publisher: Pick<Publisher, 'publish' | 'isSmall'>,
    private readonly rl: RlCatalog,
    private readonly log: Logger,
  ) {}

  /** Takes over an earlier worker's. */
  async start(): Promise<void> {
    const { pins } = await this.storage.call('status');
    const unsaved = await this.storage.call('unsaved');
    const found = Object.keys(pins).flatMap((name) => parseStepPin(name) ?? []);
    for (const pin of found.sort((a, b) => a.step - b.step)) {
      this.#add(pin, pin.snapshotId in unsaved ? 'unsaved' : 'saved');
    }
    for (const [sandboxId, series] of this.#bySandbox) series.isSandboxHere = sandboxPin(sandboxId) in pins;
  }

  hasRoomFor(sandboxId: string): boolean {
    const { perSandbox, perHost } = rlLimits.unsavedStepCheckpoints;
    return (this.#bySandbox.get(sandboxId)?.unsaved.length ?? 0) < perSandbox && this.#count.unsaved < perHost;
  }

  /** Ignores other kinds of pin. */
  pinned(name: string): void {
    const pin = parseStepPin(name);
    if (pin) this.#add(pin, 'unsaved');
  }

  /** Uploads go on: its episode may run elsewhere, and so may branches that list its checkpoints. */
  sandboxRemoved(sandboxId: string): void {
    const series = this.#bySandbox.get(sandboxId);
    if (!series) return;
    series.isSandboxHere = false;
    if (!series.isWorking) this.#unpinSurplus(series);
  }

  #add(pin: StepPin, list: 'unsaved' | 'saved'): void {
    const { sandboxId, episodeId } = pin;
    const series = this.#bySandbox.get(sandboxId) ?? newSeries(episodeId, sandboxId);
    this.#bySandbox.set(sandboxId, series);
    if ([...series.unsaved, ...series.saved].some(({ name }) => name === pin.name)) return;
    series[list].splice(series[list].findLastIndex(({ step }) => step <= pin.step) + 1, 0, pin);
    this.#count[list]++;
    if (!series.isWorking) void this.#work(series);
  }

  async #work(series: Series): Promise<void> {
    series.isWorking = true;
    let failures = 0;
    let pauseMs = batchMs;
    do {
      await sleep(pauseMs);
      try {
        await this.#saveBatch(series);
        failures = 0;
        pauseMs = batchMs;
      } catch (err) {
        countFailure('up', err);
        this.log.warn({ err, sandboxId: series.sandboxId }, "cannot upload a step's checkpoint");
        const isFault = hasType(err, 'StoreRefused', 'Corrupt');
        pauseMs = backoffMs(++failures, batchMs, maxPauseMs[isFault ? 'fault' : 'outage']);
      }
    } while (failures > 0 || series.unsaved.length > 0);
    series.isWorking = false;
    this.#unpinSurplus(series);
  }

  async #saveBatch(series: Series): Promise<void> {
    const { episodeId, sandboxId, saved, unsaved } = series;
    const batch = [...unsaved];
    // First, so that none is uploaded with only this host to vouch for it.
    const snapshotIds = [...saved, ...batch].map(({ snapshotId }) => snapshotId);
    await this.rl.holdSteps(episodeId, sandboxId, snapshotIds);
    for (const pin of batch) {
      await this.#upload(pin);
      saved.push(...unsaved.splice(unsaved.indexOf(pin), 1));
      this.#count.unsaved--;
      this.#count.saved++;
      this.#unpinSurplus(series);
    }
  }

  /** Gives up one that is lost or damaged, which would keep all later ones from the store. */
  async #upload({ snapshotId }: StepPin): Promise<void> {
    for (let tries = 1; ; tries++) {
      try {
        const lane = this.#uploads[(await this.publisher.isSmall(snapshotId)) ? 'small' : 'large'];
        return await lane.runExclusive(() => timed('upload', this.publisher.publish(snapshotId, 'checkpoint')));
      } catch (err) {
        if (hasType(err, 'SnapshotLost', 'SnapshotNotHere')) {
          return this.log.warn({ err, snapshotId }, "a step's checkpoint was lost before it was saved");
        }
        if (!hasType(err, 'Corrupt')) throw err;
        countFailure('up', err);
        if (tries === triesIfCorrupt) {
          return this.log.error({ err, snapshotId }, "a step's checkpoint is damaged, and will not be saved");
        }
      }
    }
  }

  /** Never one that is still to be uploaded. */
  #unpinSurplus({ sandboxId, saved, unsaved, isSandboxHere, isWorking }: Series): void {
    const overLimit = Math.max(saved.length - rlLimits.checkpoints, this.#count.saved - rlLimits.pinnedStepCheckpoints);
    for (const { name } of saved.splice(0, isSandboxHere ? overLimit : Infinity)) {
      this.#count.saved--;
      this.storage.call('unpin', name).catch((err: unknown) => this.log.warn({ err, name }, 'cannot remove a pin'));
    }
    if (!isWorking && saved.length + unsaved.length === 0) this.#bySandbox.delete(sandboxId);
  }
}

const newSeries = (episodeId: string, sandboxId: string): Series => ({
  episodeId,
  sandboxId,
  unsaved: [],
  saved: [],
  isSandboxHere: true,
  isWorking: false,
});
