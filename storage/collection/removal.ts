/**
 * Removes a rollout or an episode from the store. A record of the removal comes first and goes last, so any collection
 * finishes one that was cut short. Steps that a branch has inherited stay, with that record, for as long as the branch.
 */
import { mapLimited } from '../../domain/async.js';
import { type Amount, amountOf, nothingCollected, sumOf } from '../../domain/collection.js';
import { rolloutOfEpisode } from '../../domain/rl/schedule.js';
import { episodeWorkflowId } from '../../domain/temporal/names.js';
import { keptPrefix } from '../rl/kept-episodes.js';
import { branchesFolder, type Removal, removalIdOf } from '../rl/rl-catalog.js';
import { verifierOutputsPrefix } from '../rl/verifier-outputs.js';
import { pagesOf } from '../stores/object-store.js';
import { asUnreadable } from '../stores/records.js';
import type { Context } from './context.js';

/** The leaves of a tree share steps, so a rollout's group counts as one. */
const familyOf = (episodeId: string): string => episodeId.replace(/(g\d+)m\d+a\d+$/, '$1');

const branchIn = (key: string): string => key.slice(key.lastIndexOf('/') + 1);

/** Each key that begins with the folder and then the id of one of the removal's episodes. */
async function* ofEpisodes({ catalog: { store } }: Context, { kind, id }: Removal, folder: string) {
  for await (const entries of pagesOf(store, folder + id)) {
    yield entries
      .map((entry) => ({ ...entry, episodeId: /^\w*/.exec(entry.key.slice(folder.length))?.[0] ?? '' }))
      .filter(({ episodeId }) => (kind === 'rollout' ? rolloutOfEpisode(episodeId) : episodeId) === id);
  }
}

async function deleteAll<Listed extends { key: string; bytes: number }>(
  { catalog: { store }, isDryRun, signal }: Context,
  pages: AsyncIterable<Listed[]>,
  isSpared: (entry: Listed) => boolean = () => false,
): Promise<Amount> {
  let amount = nothingCollected;
  for await (const entries of pages) {
    signal?.throwIfAborted();
    const doomed = entries.filter((entry) => !isSpared(entry));
    if (!isDryRun) await mapLimited(doomed, 32, ({ key }) => store.delete(key));
    amount = sumOf(amount, amountOf(doomed));
  }
  return amount;
}

/** It runs, is stored, or has a branch of its own that needs its steps. */
async function needsSteps(context: Context, id: string): Promise<boolean> {
  const { rl, store } = context.catalog;
  // In the order in which it passes through these.
  if (await context.isWorkflowOpen(episodeWorkflowId(id))) return true;
  if ((await rl.episodes.get(id).catch(asUnreadable)) !== undefined) return true;
  for (const { key } of await store.list(`${branchesFolder}${id}/`)) {
    if (await needsSteps(context, branchIn(key))) return true;
  }
  return false;
}

async function familiesWithBranches(context: Context, removal: Removal): Promise<Set<string>> {
  const families = new Set<string>();
  for await (const entries of ofEpisodes(context, removal, branchesFolder)) {
    await mapLimited(entries, 8, async ({ key, episodeId }) => {
      if (await needsSteps(context, branchIn(key))) families.add(familyOf(episodeId));
      else if (!context.isDryRun) await context.catalog.store.delete(key);
    });
  }
  return families;
}

/** From here on it is not listed, and not found. */
export async function beginRemoval({ rl }: Context['catalog'], removal: Removal): Promise<void> {
  await rl.removals.put(removalIdOf(removal), removal);
  if (removal.kind === 'rollout') await rl.rollouts.delete(removal.id, await rl.rollouts.getIfReadable(removal.id));
}

export async function finishRemoval(context: Context, removal: Removal): Promise<Amount> {
  const { catalog, isDryRun } = context;
  const { store, rl, indexes } = catalog;
  const { kind, id } = removal;
  const amounts: Amount[] = [];
  if (kind === 'rollout') {
    for (const folder of [keptPrefix, 'rl/groups/', 'rl/regrades/']) {
      amounts.push(await deleteAll(context, pagesOf(store, `${folder}${id}/`)));
    }
    for (const folder of ['rl/plans/', 'rl/rollouts/']) {
      amounts.push(await deleteAll(context, pagesOf(store, folder + id), ({ key }) => key !== folder + id));
    }
  }
  for (const folder of ['rl/episodes/', 'rl/trajectories/']) {
    amounts.push(await deleteAll(context, ofEpisodes(context, removal, folder)));
  }
  // Until then nothing says which branches there are.
  if (!(await indexes.areFilled())) return sumOf(...amounts);

  const spared = await familiesWithBranches(context, removal);
  for (const folder of ['rl/steps/', verifierOutputsPrefix]) {
    const pages = ofEpisodes(context, removal, folder);
    amounts.push(await deleteAll(context, pages, ({ episodeId }) => spared.has(familyOf(episodeId))));
  }
  if (spared.size === 0 && !isDryRun) await rl.removals.delete(removalIdOf(removal));
  return sumOf(...amounts);
}

export async function remove(context: Context, removal: Removal): Promise<Amount> {
  if (!context.isDryRun) await beginRemoval(context.catalog, removal);
  return finishRemoval(context, removal);
}
