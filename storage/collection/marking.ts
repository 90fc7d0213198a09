/** Lists what may be garbage in batches, marks what the roots keep, and takes the marks from each batch in turn. */
import { mapLimited } from '../../domain/async.js';
import type { Batch } from '../../domain/collection.js';
import { randomId } from '../../domain/keys.js';
import { dayMs } from '../../domain/templates/limits.js';
import { logsPrefix } from '../catalog/build-logs.js';
import { partsPrefix } from '../catalog/uploads.js';
import { checksumBytes } from '../envelope.js';
import { decodeRootOf, manifestKey, tableKey } from '../remote/manifest.js';
import { packKey } from '../remote/pack.js';
import { scratchPrefix } from '../rl/scratch.js';
import type { Listed, ObjectStore } from '../stores/object-store.js';
import { type Notes, notesPrefix } from './notes.js';
import { anyUpload, type Uses } from './roots.js';

/**
 * For each folder, how old an object must be, by the time that its name begins with, before it may go.
 * Manifests go first, so that none is ever left pointing at something deleted.
 */
export const sweptFolders: Readonly<Record<string, number | undefined>> = {
  'manifests/': undefined,
  'tables/': undefined,
  'packs/': undefined,
  'probes/': undefined,
  [logsPrefix]: undefined,
  // Newer ones may still be arriving.
  [partsPrefix]: dayMs,
  // What a crash left behind.
  [scratchPrefix]: 7 * dayMs,
  [notesPrefix]: 7 * dayMs,
};

/** Logs and uploads are marked by their folders. */
const markOf = (key: string): string =>
  key.startsWith(logsPrefix) || key.startsWith(partsPrefix) ? key.slice(0, key.lastIndexOf('/') + 1) : key;

export function isOldEnough(folder: string, { key }: Listed): boolean {
  const ageMs = sweptFolders[folder];
  return ageMs === undefined || Date.now() - Number.parseInt(key.slice(folder.length)) > ageMs;
}

/** None if there are no objects. */
export function batchesOf(notes: Notes, objects: readonly Listed[]): Batch[] {
  if (objects.length === 0) return [];
  const marks = objects.map(({ key }) => markOf(key)).sort();
  const batch = { noteId: randomId(), first: marks[0] ?? '', last: marks.at(-1) ?? '' };
  notes.put(
    batch.noteId,
    objects.map(({ key, bytes }) => ({ key, bytes })),
  );
  return [batch];
}

/** By snapshot, where its manifest's checksum is, and what it was. */
export type ManifestsRead = Record<string, readonly [offset: number, hex: string] | undefined>;

/** The keys that the roots keep, but for those of a manifest that is still as an `earlier` marking read it. */
export async function keysKeptBy(store: ObjectStore, uses: readonly Uses[], earlier: ManifestsRead) {
  const keys = new Set(uses.flatMap((each) => each.keys ?? []));
  const read: ManifestsRead = {};
  await mapLimited([...new Set(uses.flatMap((each) => each.snapshotIds ?? []))], 16, async (snapshotId) => {
    const key = manifestKey(snapshotId);
    keys.add(key);
    // An upload that is repeated writes its manifest again, with other tables.
    const known = earlier[key];
    if (known && (await store.getRange(key, known[0], checksumBytes))?.toString('hex') === known[1]) return;
    const { data } = (await store.get(key)) ?? {};
    if (!data) return;
    const { memory, disk, packs } = decodeRootOf(snapshotId, data);
    for (const { tableId } of [...memory, ...disk]) keys.add(tableKey(tableId));
    for (const packId of packs) keys.add(packKey(packId));
    const offset = data.length - checksumBytes;
    read[key] = [offset, data.toString('hex', offset)];
  });
  return { keys, read };
}

const marksNoteId = (markId: string, { noteId }: Batch): string => `${markId}-${noteId}`;

/** Gives every batch a note, even an empty one, so that one which is lost is missed. Returns their common name. */
export function putMarks(notes: Notes, batches: readonly Batch[], keys: ReadonlySet<string>): string {
  const markId = randomId();
  const all = [...keys];
  for (const batch of batches) {
    const within = all.filter((key) => key === anyUpload || (key >= batch.first && key <= batch.last));
    notes.put(marksNoteId(markId, batch), within);
  }
  return markId;
}

export async function unmarkedIn(notes: Notes, batch: Batch, markIds: readonly string[]): Promise<Listed[]> {
  const objects = await notes.get<Listed[]>(batch.noteId);
  const unmarked = new Set(objects.map(({ key }) => markOf(key)));
  await mapLimited(markIds, 8, async (markId) => {
    for (const key of await notes.get<string[]>(marksNoteId(markId, batch))) {
      if (key === anyUpload && batch.first.startsWith(partsPrefix)) unmarked.clear();
      unmarked.delete(key);
    }
    notes.forget(marksNoteId(markId, batch));
  });
  notes.forget(batch.noteId);
  return objects.filter(({ key }) => unmarked.has(markOf(key)));
}
