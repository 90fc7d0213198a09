/** What keeps the store in order. All of it runs on the maintenance queue, and may be repeated. */
import { Context } from '@temporalio/activity';
import { mapLimited } from '../domain/async.js';
import type { Collection } from '../domain/collection.js';
import { CoppiceError } from '../domain/errors.js';
import type { Keys } from '../domain/keys.js';
import type { Config } from '../domain/process/config.js';
import type { Catalog } from '../storage/catalog/catalog.js';
import { fillIndexes, type Filling } from '../storage/catalog/fill-indexes.js';
import { keepEarlierSecrets, newResealing, type Resealing, resealPage } from '../storage/catalog/resealing.js';
import { advanceCollection, newCollection } from '../storage/collection/collector.js';
import type { CollectorOptions } from '../storage/collection/context.js';
import { Notes } from '../storage/collection/notes.js';
import { remove } from '../storage/collection/removal.js';
import type { Workflows } from './control.js';
import { asActivities } from './failures.js';
import { enrolSandboxes } from './teams.js';

export type { Filling, Resealing };

/** About as much work as a failure can undo. */
const sliceMs = 30_000;

export function collectorOptionsOf({ lineage }: Catalog, workflows: Workflows, settings: Config): CollectorOptions {
  /** An unknown one may be a fork whose workflow is about to start, or belong to another namespace. */
  async function stateOf(sandboxId: string): Promise<'open' | 'closed' | 'unknown'> {
    const { workflow } = await workflows.describe(sandboxId);
    return workflow === 'unknown' && (await lineage.find(sandboxId)) ? 'closed' : workflow;
  }

  return {
    async isSandboxOpen(sandboxId, parentId) {
      const state = await stateOf(sandboxId);
      if (state !== 'unknown' || parentId === undefined) return state !== 'closed';
      // Asked again, because a parent starts its children before it closes.
      return (await workflows.describe(parentId)).workflow !== 'closed' || (await stateOf(sandboxId)) === 'open';
    },
    isWorkflowOpen: (workflowId) => workflows.isOpen(workflowId),
    isMounted: (volumeVersion) => workflows.isMounted(volumeVersion),
    retention: {
      rollouts: settings.keepRolloutsDays,
      lineage: settings.keepLineageDays,
      taskTemplates: settings.keepTaskTemplatesDays,
    },
    signal: Context.current().cancellationSignal,
  };
}

export function createMaintenanceActivities(catalog: Catalog, workflows: Workflows, settings: Config, keys: Keys) {
  const options = (): CollectorOptions => collectorOptionsOf(catalog, workflows, settings);
  return asActivities(
    {
      /** Changes nothing. With no grace, it takes this worker's. */
      beginCollection: (graceMs: number | null, isDryRun: boolean) =>
        Promise.resolve(newCollection(graceMs ?? settings.gcGraceSeconds * 1000, isDryRun)),

      /** Effect: the collection is as far as the answer says. On failure: it can go on from where it was. */
      advanceCollection: (from: Collection) => advanceCollection(catalog, from, options(), sliceMs),

      /** Effect: the notes of a collection that has failed are gone. */
      dropCollection: (id: string) => new Notes(catalog.store, id).deleteAll(),

      /** Effect: nothing of the rollout is in the store, but for steps that branches have inherited. */
      removeRollout: (id: string) => remove({ ...options(), catalog, isDryRun: false }, { kind: 'rollout', id }),

      /** Effect: records have their index keys, as far as the answer says. Nothing means all of them. */
      async fillIndexes(from: Filling | null): Promise<Filling | null> {
        // These have no record yet.
        const branches = from ? [] : await workflows.openBranches();
        await mapLimited(branches, 16, ({ parentId, episodeId }) => catalog.rl.noteBranch(parentId, episodeId));
        let filling = from ?? undefined;
        const until = performance.now() + sliceMs;
        do filling = await fillIndexes(catalog, filling);
        while (filling && performance.now() < until);
        return filling ?? null;
      },

      /** Effect: each open sandbox has the search attributes that lists need, or has been told to set them. */
      indexSandboxes: () => workflows.indexOld(),

      /** Effect: each of the team's open sandboxes has been told of its quota and its webhooks, and counts if it runs. */
      enrolSandboxes: (name: string) => enrolSandboxes(catalog, workflows, name),

      /** Effect: the earlier secrets are kept, and records are resealed as far as the answer says. */
      async reseal(fingerprint: string, from: Resealing | null): Promise<Resealing> {
        if (fingerprint !== keys.fingerprint) {
          throw new CoppiceError('WrongState', 'The API and a control worker differ in COPPICE_SECRET; restart both');
        }
        if (!from) await keepEarlierSecrets(catalog.store, keys);
        let state = from ?? newResealing;
        const until = performance.now() + sliceMs;
        do state = await resealPage(catalog.store, keys, state);
        while (state.folder !== undefined && performance.now() < until);
        return state;
      },
    },
    'by table',
  );
}

export type MaintenanceActivities = ReturnType<typeof createMaintenanceActivities>;
