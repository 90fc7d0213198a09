/**
 * Deletes the objects of volumes that no version needs. A version holds only objects of the one before it, and new ones.
 * So what a version that was seen a day ago lacks, and was already a day old then, no later version has, and nobody is
 * still reading or about to commit it.
 */
import { z } from 'zod';
import { mapLimited } from '../../domain/async.js';
import { amountOf, type Collected, nothingCollected, sumOf } from '../../domain/collection.js';
import { hasType } from '../../domain/errors.js';
import { dayMs } from '../../domain/templates/build.js';
import { pagesOf } from '../stores/object-store.js';
import { Records } from '../stores/records.js';
import type { Head } from '../volumes/contents.js';
import { blockKeysStart } from '../volumes/entries.js';
import { folderOfVolume } from '../volumes/objects.js';
import { Tree } from '../volumes/tree.js';
import type { Context } from './context.js';

/** Longer than a rollout's episodes are kept, since any of them can be forked with its mounts. */
const pinLastsMs = 60 * dayMs;
const volumesPerPage = 20;

const sightingSchema = z.object({ version: z.string(), isDeleted: z.boolean().optional(), at: z.number() });

/** Drops the other pins. */
async function pinnedVersions(
  { catalog, isMounted, isDryRun }: Context,
  volumeId: string,
  head: Head,
): Promise<string[]> {
  const { pins } = catalog.volumes;
  const kept = await mapLimited(await pins.ids(`${volumeId}/`), 8, async (id) => {
    const version = id.slice(volumeId.length + 1);
    const { usedAt = 0 } = (await pins.get(id)) ?? {};
    if (!head.isDeleted && (version === head.version || Date.now() - usedAt < pinLastsMs)) return [version];
    if (await isMounted(version)) {
      if (!isDryRun) await pins.put(id, { usedAt: Date.now() });
      return [version];
    }
    if (!isDryRun) await pins.delete(id);
    return [];
  });
  return kept.flat();
}

async function sweep(context: Context, volumeId: string): Promise<Collected> {
  const { store, volumes } = context.catalog;
  const sightings = new Records(store, 'volumes/sightings/', sightingSchema);
  const at = Date.now();
  const [head, seen] = await Promise.all([volumes.contents.heads.get(volumeId), sightings.getIfReadable(volumeId)]);
  if (!head || (seen && at - seen.at < dayMs)) return nothingCollected;

  let collected = nothingCollected;
  let remaining = Infinity;
  if (seen) {
    const tree = new Tree(volumes.contents.objectsOf(volumeId));
    const needed = new Set<string>();
    for (const version of [
      ...(seen.isDeleted ? [] : [seen.version]),
      ...(await pinnedVersions(context, volumeId, head)),
    ]) {
      await tree.walk(version, needed, ([key, value]) => key.startsWith(blockKeysStart) && needed.add(value as string));
    }
    const folder = folderOfVolume(volumeId);
    const madeBefore = seen.isDeleted ? Infinity : seen.at - dayMs;
    remaining = 0;
    for await (const page of pagesOf(store, folder)) {
      context.signal?.throwIfAborted();
      const garbage = page.filter(
        ({ key, modifiedAt }) => modifiedAt < madeBefore && !needed.has(key.slice(folder.length)),
      );
      if (!context.isDryRun) await mapLimited(garbage, 32, ({ key }) => store.delete(key));
      collected = sumOf(collected, amountOf(garbage));
      remaining += page.length - garbage.length;
    }
  }
  if (context.isDryRun) return collected;
  if (remaining > 0) await sightings.put(volumeId, { version: head.version, isDeleted: head.isDeleted, at });
  else await Promise.all([volumes.contents.heads.delete(volumeId), sightings.delete(volumeId)]);
  return collected;
}

export async function sweepVolumes(
  context: Context,
  after: string | undefined,
): Promise<{ next?: string; collected: Collected }> {
  const { entries, next } = await context.catalog.volumes.contents.heads.page(after, volumesPerPage);
  const amounts = await mapLimited(entries, 1, ({ id }) =>
    sweep(context, id).catch((error: unknown) => {
      // What a damaged volume needs cannot be known, so all of it stays.
      if (!hasType(error, 'Corrupt')) throw error;
      return nothingCollected;
    }),
  );
  return { next, collected: sumOf(...amounts) };
}
