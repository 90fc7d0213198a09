import { z } from 'zod';
import { buildLimits, type Stage, stageSchema } from '../../domain/templates/build.js';
import type { ObjectStore } from '../stores/object-store.js';
import { Records } from '../stores/records.js';

const entrySchema = z.object({ stage: stageSchema, buildId: z.uuid(), usedAt: z.number() });
export type CachedStep = z.infer<typeof entrySchema>;

const touchEveryMs = 3600_000;

/** What each build step made, by a digest of all that went into it. These are roots for the collector. */
export class StepCache {
  readonly records: Records<CachedStep>;
  /** Which host is making an entry that others had better wait for. */
  readonly claims: Records<{ owner: string; until: number }>;

  constructor(store: ObjectStore) {
    this.records = new Records(store, 'builds/steps/', entrySchema);
    this.claims = new Records(store, 'builds/claims/', z.object({ owner: z.string(), until: z.number() }));
  }

  /** Finding an entry counts as using it. */
  async find(key: string, now = Date.now()): Promise<CachedStep | undefined> {
    const entry = await this.records.getIfReadable(key);
    if (!entry || now - entry.usedAt > buildLimits.keepMs) return undefined;
    if (now - entry.usedAt < touchEveryMs) return entry;
    return this.records.update(key, (current) => current && { ...current, usedAt: now });
  }

  put(key: string, stage: Stage, buildId: string, now = Date.now()): Promise<void> {
    return this.records.put(key, { stage, buildId, usedAt: now });
  }
}
