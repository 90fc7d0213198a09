/**
 * A collection condemns what nothing refers to, waits, and deletes what still nothing refers to. It is a series of
 * stages, each done a page at a time, and all that one page hands to the next is plain data or a note.
 */
import { setTimeout as sleep } from 'node:timers/promises';
import { mapLimited } from '../../domain/async.js';
import { amountOf, type Collected, type Collection, nothingCollected, sumOf } from '../../domain/collection.js';
import { CoppiceError } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import type { Catalog } from '../catalog/catalog.js';
import { type CollectorOptions, type Context, sizesOf } from './context.js';
import { awaitFreshReports, forgetOldHosts } from './hosts.js';
import {
  batchesOf,
  isOldEnough,
  keysKeptBy,
  type ManifestsRead,
  putMarks,
  sweptFolders,
  unmarkedIn,
} from './marking.js';
import { Notes } from './notes.js';
import { type Expire, retentionKinds } from './retention.js';
import { leftoverKinds, type ReadRoots, rootKinds } from './roots.js';
import { sweepVolumes } from './volumes.js';

const maxUnsavedBytes = 64 << 20;

/** With a `next`, the stage has another page. */
type Change = Partial<Collection> & { readonly next?: string; readonly collected?: Collected };
type Stage = (context: Context, state: Collection, notes: Notes) => Promise<Change>;

const expiring =
  (expire: Expire): Stage =>
  (context, { after }) =>
    expire(context, after);

const leftovers =
  (read: ReadRoots): Stage =>
  async (context, { after }) => ({ next: (await read(context, after, true)).next });

const listing =
  (folder: string): Stage =>
  async (context, { after, batches }, notes) => {
    const size = sizesOf(context).batch;
    const entries = await context.catalog.store.page(folder, after, size);
    const old = entries.filter((entry) => isOldEnough(folder, entry));
    return { batches: [...batches, ...batchesOf(notes, old)], next: entries[size - 1]?.key };
  };

const marking =
  (isFirst: boolean) =>
  (read: ReadRoots, kind: string): Stage =>
  async (context, { after, page, batches, markIds, readIds }, notes) => {
    const { uses, collected, next } = await read(context, after, isFirst);
    if (uses.length === 0) return { collected, next };
    // Pages shift as records come and go, which only makes the second marking read some manifests again.
    const place = `${kind} ${page}`;
    const readId = readIds[place] ?? randomId();
    const earlier = place in readIds ? await notes.get<ManifestsRead>(readId) : {};
    const { keys, read: manifests } = await keysKeptBy(context.catalog.store, uses, earlier);
    const marked = { collected, next, markIds: [...markIds, putMarks(notes, batches, keys)] };
    if (!isFirst) return marked;
    notes.put(readId, manifests);
    return { ...marked, readIds: { ...readIds, [place]: readId } };
  };

/** Puts what is unmarked in place of each batch. `after` is how many are done and not empty. */
const condemn: Stage = async ({ isDryRun }, { after = '0', batches, markIds }, notes) => {
  const at = Number(after);
  const batch = batches[at];
  if (!batch) return { markIds: [], ...(batches.length === 0 ? { stage: 'tidy up' } : { mustWait: true }) };
  const unmarked = await unmarkedIn(notes, batch, markIds);
  const condemned = isDryRun ? [] : batchesOf(notes, unmarked);
  const collected = isDryRun ? amountOf(unmarked) : undefined;
  return { batches: batches.toSpliced(at, 1, ...condemned), collected, next: String(at + condemned.length) };
};

const deleteCondemned: Stage = async ({ catalog }, { batches: [batch, ...batches], markIds }, notes) => {
  if (!batch) return {};
  const doomed = await unmarkedIn(notes, batch, markIds);
  await mapLimited(doomed, 32, ({ key }) => catalog.store.delete(key));
  return { batches, collected: amountOf(doomed), next: batch.noteId };
};

const named = <Value>(
  verb: string,
  table: Readonly<Record<string, Value>>,
  stageOf: (value: Value, name: string) => Stage,
) => Object.entries(table).map(([name, value]): [string, Stage] => [`${verb} ${name}`, stageOf(value, name)]);

/** An open collection's history has these names. */
const stages = new Map<string, Stage>([
  ['forget hosts', (context) => forgetOldHosts(context).then(() => ({}))],
  ...named('expire', retentionKinds, expiring),
  ...named('expire', leftoverKinds, leftovers),
  ['sweep volumes', (context, { after }) => sweepVolumes(context, after)],
  ...named('list', sweptFolders, (_ageMs, folder) => listing(folder)),
  ...named('mark', rootKinds, marking(true)),
  ['condemn', condemn],
  ['hear from hosts', (context) => awaitFreshReports(context).then(() => ({}))],
  ...named('mark again', rootKinds, marking(false)),
  ['delete', deleteCondemned],
  ['tidy up', (_context, _state, notes) => notes.deleteAll().then(() => ({}))],
]);
const stageNames = [...stages.keys()];

/** `graceMs` is longer than a sandbox can take from looking a snapshot up to having it pinned on a host. */
export const newCollection = (graceMs: number, isDryRun = false): Collection => ({
  id: `${Date.now()}-${randomId()}`,
  isDryRun,
  graceMs,
  stage: stageNames[0],
  page: 0,
  batches: [],
  markIds: [],
  readIds: {},
  total: nothingCollected,
});

async function doPage(context: Context, state: Collection, notes: Notes): Promise<Collection> {
  const { stage: name = '' } = state;
  const stage = stages.get(name);
  if (!stage) throw new CoppiceError('WrongState', `The collection is at '${name}', a stage of another release`);
  const retention = { ...context.retention, ...(state.sparesTemplates && { taskTemplates: undefined }) };
  const { next, collected = nothingCollected, ...change } = await stage({ ...context, retention }, state, notes);
  const place =
    next === undefined ? { stage: stageNames[stageNames.indexOf(name) + 1], page: 0 } : { page: state.page + 1 };
  return { ...state, ...place, after: next, mustWait: false, total: sumOf(state.total, collected), ...change };
}

/**
 * Goes on for about `sliceMs`, or until the grace, which is then the caller's to wait out. While the store takes no notes
 * it goes on regardless, and waits itself.
 */
export async function advanceCollection(
  catalog: Catalog,
  from: Collection,
  options: CollectorOptions,
  sliceMs: number,
): Promise<Collection> {
  const context = { ...options, catalog, isDryRun: from.isDryRun };
  const notes = new Notes(catalog.store, from.id);
  const until = performance.now() + sliceMs;
  for (let state = from; ;) {
    options.signal?.throwIfAborted();
    state = await doPage(context, state, notes);
    if (state.stage === undefined) return state;
    const isDue = state.mustWait === true || performance.now() >= until || notes.unsavedBytes > maxUnsavedBytes;
    const isSaved =
      isDue &&
      (await notes.save().then(
        () => true,
        () => false,
      ));
    if (isSaved) return state;
    if (state.mustWait) await sleep(state.graceMs, undefined, { signal: options.signal });
  }
}

/** A whole collection in one call. */
export async function collectGarbage(
  catalog: Catalog,
  options: CollectorOptions & { readonly graceMs: number; readonly isDryRun?: boolean },
): Promise<Collected> {
  let state = newCollection(options.graceMs, options.isDryRun);
  try {
    while (state.stage !== undefined) {
      state = await advanceCollection(catalog, state, options, Infinity);
      if (state.mustWait) await sleep(state.graceMs, undefined, { signal: options.signal });
    }
    return state.total;
  } catch (error) {
    await new Notes(catalog.store, state.id).deleteAll();
    throw error;
  }
}
