/** Measures what a rollout holds in the store. Groups share nothing but templates, so a few can stand for all. */
import { mapLimited } from '../../domain/async.js';
import { groupedBy } from '../../domain/grouped.js';
import { sha256 } from '../../domain/keys.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { RolloutStorage } from '../../domain/rl/summaries.js';
import type { Catalog } from '../catalog/catalog.js';
import { decodeRootOf, manifestKey, tableKey } from '../remote/manifest.js';
import { indexBytes, packKey, readIndex } from '../remote/pack.js';
import type { ObjectStore } from '../stores/object-store.js';
import { snapshotIdsOf } from './kept-episodes.js';
import { verifierOutputsPrefix } from './verifier-outputs.js';

const sumOf = (values: readonly number[]): number => values.reduce((sum, value) => sum + value, 0);

async function readParts(store: ObjectStore, snapshotIds: Iterable<string>) {
  const parts = { manifestBytes: 0, tableIds: new Set<string>(), packIds: new Set<string>() };
  await mapLimited([...new Set(snapshotIds)], 16, async (snapshotId) => {
    const { data } = (await store.get(manifestKey(snapshotId))) ?? {};
    if (!data) return;
    const { memory, disk, packs } = decodeRootOf(snapshotId, data);
    parts.manifestBytes += data.length;
    for (const { tableId } of [...memory, ...disk]) parts.tableIds.add(tableId);
    for (const packId of packs) parts.packIds.add(packId);
  });
  return parts;
}

async function sizeOfPack(store: ObjectStore, packId: string): Promise<number> {
  const index = await store.getRange(packKey(packId), 0, indexBytes);
  return index ? indexBytes + sumOf(readIndex(packId, index).map(({ bytes }) => bytes)) : 0;
}

async function measureCheckpoints({ store, rl }: Catalog, rolloutId: string, episodeIds: readonly string[]) {
  const kept = await mapLimited(episodeIds, 16, (episodeId) => rl.kept.get({ rolloutId, episodeId }));
  const states = kept.flatMap((state) => state ?? []);
  const snapshotIds = new Set(states.flatMap(snapshotIdsOf));
  const own = await readParts(store, snapshotIds);
  const ofTemplate = await readParts(
    store,
    states.map(({ plan }) => plan.environment.snapshot.snapshotId),
  );
  const packIds = [...own.packIds].filter((id) => !ofTemplate.packIds.has(id));
  const tableIds = [...own.tableIds].filter((id) => !ofTemplate.tableIds.has(id));
  const packs = await mapLimited(packIds, 16, (id) => sizeOfPack(store, id));
  const tables = await mapLimited(tableIds, 16, async (id) => (await store.get(tableKey(id)))?.data.length ?? 0);
  return { count: snapshotIds.size, bytes: own.manifestBytes + sumOf(packs) + sumOf(tables) };
}

async function measureSteps({ store }: Catalog, episodeIds: readonly string[]) {
  const folders = episodeIds.flatMap((id) => [`rl/steps/${id}/`, `${verifierOutputsPrefix}${id}/`]);
  const lists = await mapLimited(folders, 16, (folder) => store.list(folder));
  return { count: episodeIds.length, bytes: sumOf(lists.flat().map(({ bytes }) => bytes)) };
}

/** Takes whole groups, in an order that is as good as random, until it has counted enough. */
async function extrapolate(
  episodeIds: readonly string[],
  measure: (group: readonly string[]) => Promise<{ count: number; bytes: number }>,
) {
  const groups = [...groupedBy(episodeIds, (id) => sha256(id.replace(/m\d+a\d+$/, '')))].sort(([a], [b]) =>
    a < b ? -1 : 1,
  );
  const seen = { episodes: 0, count: 0, bytes: 0 };
  for (const [, group] of groups) {
    if (seen.count >= rlLimits.measuredObjects) break;
    const { count, bytes } = await measure(group);
    seen.episodes += group.length;
    seen.count += count;
    seen.bytes += bytes;
  }
  const scale = episodeIds.length / Math.max(1, seen.episodes);
  return { count: Math.round(seen.count * scale), bytes: Math.round(seen.bytes * scale), isEstimate: scale > 1 };
}

export async function measureRollout(
  catalog: Catalog,
  rolloutId: string,
  episodeIds: readonly string[],
): Promise<RolloutStorage> {
  const keptIds = await catalog.rl.kept.episodeIdsOf(rolloutId);
  const [checkpoints, steps] = await Promise.all([
    extrapolate(keptIds, (group) => measureCheckpoints(catalog, rolloutId, group)),
    extrapolate(episodeIds, (group) => measureSteps(catalog, group)),
  ]);
  return {
    episodes: keptIds.length,
    checkpoints: checkpoints.count,
    checkpointBytes: checkpoints.bytes,
    stepBytes: steps.bytes,
    isEstimate: checkpoints.isEstimate || steps.isEstimate,
  };
}
