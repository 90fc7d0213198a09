import { z } from 'zod';
import { mapLimited } from '../../domain/async.js';
import { type BuildInput, type BuildRecord, buildRecordSchema, type BuildRef } from '../../domain/templates/build.js';
import type { ObjectStore } from '../stores/object-store.js';
import { Records } from '../stores/records.js';
import type { Template } from '../../domain/templates/template.js';

const idOf = ({ templateId, buildId }: BuildRef): string => `${templateId}/${buildId}`;

const deferredSchema = z.object({
  /** The request for the build. Each run of it gets a record and an id of its own. */
  asked: buildRecordSchema,
  input: z.custom<BuildInput>(),
  /** The names of the uploads that it needs. */
  hashes: z.array(z.string()),
  usedAt: z.number(),
  /** The newest run. `owner` is the workflow that answers for it. */
  claim: z.object({ owner: z.string(), buildId: z.uuid(), at: z.number(), until: z.number() }).optional(),
});

/** A checked recipe that waits for a rollout to build it. */
export type DeferredBuild = z.infer<typeof deferredSchema>;

/** How each requested build stands. What a finished one made is in its template's record. */
export class Builds {
  /** By template. */
  readonly deferred: Records<DeferredBuild>;
  readonly records: Records<BuildRecord>;

  constructor(store: ObjectStore) {
    this.records = new Records(store, 'builds/records/', buildRecordSchema);
    this.deferred = new Records(store, 'builds/deferred/', deferredSchema);
  }

  /** Takes the place of the template's earlier recipe. A run of that one goes on. */
  async defer(asked: BuildRecord, input: BuildInput, hashes: string[]): Promise<void> {
    const earlier = await this.deferred.get(asked.templateId);
    const recipe = { asked, input, hashes, usedAt: Date.now() };
    await this.deferred.update(asked.templateId, (current) => ({ ...recipe, claim: current?.claim }));
    if (earlier && earlier.asked.buildId !== asked.buildId) await this.dropIfWaiting(earlier.asked);
  }

  async dropIfWaiting(build: BuildRef): Promise<void> {
    if ((await this.get(build))?.status === 'waiting') await this.delete(build);
  }

  add(record: BuildRecord): Promise<void> {
    return this.records.put(idOf(record), record);
  }

  get(build: BuildRef): Promise<BuildRecord | undefined> {
    return this.records.get(idOf(build));
  }

  /** Only a build that has not ended changes. Returns it as it then is. */
  advance(build: BuildRef, change: Partial<BuildRecord>): Promise<BuildRecord | undefined> {
    return this.records.update(idOf(build), (current) =>
      current?.status === 'waiting' || (current?.status === 'building' && change.status !== 'building')
        ? { ...current, ...change, updatedAt: Date.now() }
        : current,
    );
  }

  delete(build: BuildRef): Promise<void> {
    return this.records.delete(idOf(build));
  }

  async list(templateId: string): Promise<BuildRecord[]> {
    return [...(await this.records.all(`${templateId}/`)).values()];
  }

  /** At least those that are not ready, and with no listing where the template knows them. */
  async listOpen({ templateId, openBuildIds }: Template): Promise<BuildRecord[]> {
    if (!openBuildIds) return this.list(templateId);
    const read = (buildId: string) => this.records.getIfReadable(idOf({ templateId, buildId }));
    return (await mapLimited(openBuildIds, 4, read)).flatMap((record) => record ?? []);
  }
}
