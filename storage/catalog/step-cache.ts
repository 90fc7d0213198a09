import { z } from 'zod';
import { mapLimited } from '../../domain/async.js';
import { buildLimits, dayMs, type Stage, stageSchema } from '../../domain/templates/build.js';
import type { ObjectStore } from '../stores/object-store.js';
import { Records } from '../stores/records.js';

const entrySchema = z.object({ stage: stageSchema, buildId: z.uuid(), usedAt: z.number() });
export type CachedStep = z.infer<typeof entrySchema>;

const touchEveryMs = 3600_000;

/** What each build step made, by a digest of all that went into it. These are roots for the collector. */
export class StepCache {
  readonly #records: Records<CachedStep>;

  constructor(store: ObjectStore) {
    this.#records = new Records(store, 'builds/steps/', entrySchema);
  }

  /** Finding an entry counts as using it. */
  async find(key: string, now = Date.now()): Promise<CachedStep | undefined> {
    const entry = await this.#records.getIfReadable(key);
    if (!entry || now - entry.usedAt > buildLimits.keepMs) return undefined;
    if (now - entry.usedAt < touchEveryMs) return entry;
    return this.#records.update(key, (current) => current && { ...current, usedAt: now });
  }

  put(key: string, stage: Stage, buildId: string, now = Date.now()): Promise<void> {
    return this.#records.put(key, { stage, buildId, usedAt: now });
  }

  /** Fails if any record cannot be read. */
  async snapshotIds(): Promise<string[]> {
    return [...(await this.#records.allOrFail()).values()].map(({ stage }) => stage.snapshot.snapshotId);
  }

  /** A day later than `find` stops seeing an entry, so that none is deleted just as a build takes it. */
  async expire(now: number): Promise<void> {
    const { readable, unreadable } = await this.#records.survey();
    const old = [...readable].filter(([, { usedAt }]) => now - usedAt > buildLimits.keepMs + dayMs);
    // No build can take a damaged one, and it would stop every collection.
    const damaged = [...unreadable].filter(([, { isNewer }]) => !isNewer);
    await mapLimited([...old, ...damaged], 16, ([key]) => this.#records.delete(key));
  }
}
