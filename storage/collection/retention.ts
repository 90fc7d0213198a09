/** What goes by age, and only where the cluster is set so. Each function does one page. */
import { ignore, mapLimited } from '../../domain/async.js';
import { type Collected, type Collection, nothingCollected, sumOf } from '../../domain/collection.js';
import { rolloutOfEpisode } from '../../domain/rl/schedule.js';
import { dayMs } from '../../domain/templates/limits.js';
import { rolloutWorkflowId } from '../../domain/temporal/names.js';
import { needsOf } from '../rl/task-builds.js';
import { asUnreadable, type RecordEntry, type Records } from '../stores/records.js';
import { type Context, sizesOf } from './context.js';
import { finishRemoval, remove } from './removal.js';

export type Expire = (
  context: Context,
  after: string | undefined,
) => Promise<Pick<Collection, 'sparesTemplates'> & { collected: Collected; next?: string }>;

export const hasOutlived = (since: number, days: number | undefined): boolean =>
  days !== undefined && Date.now() - since > days * dayMs;

const skipped = { collected: nothingCollected };

async function eachOnPage<Value>(
  context: Context,
  records: Records<Value>,
  after: string | undefined,
  visit: (entry: RecordEntry) => Promise<Collected | undefined>,
): ReturnType<Expire> {
  const { entries, next } = await records.page(after, sizesOf(context).page);
  const amounts = await mapLimited(entries, 8, visit);
  return { collected: sumOf(...amounts.flatMap((amount) => amount ?? [])), next };
}

/** A rollout may not come to a task for weeks. */
async function keepTemplatesOf({ catalog: { rl } }: Context, rolloutId: string): Promise<void> {
  await mapLimited([...new Set((await rl.plans.get(rolloutId))?.tasks)], 16, async (taskId) => {
    const task = await rl.tasks.getIfReadable(taskId);
    for (const { template, team } of task ? needsOf(task) : []) {
      await rl.tasks.builds.noteUse(template, team).catch(asUnreadable);
    }
  });
}

/** One whose workflow was terminated never stored its end, so its retention counts from now. */
async function noteEnd({ catalog: { rl }, isDryRun }: Context, rolloutId: string): Promise<undefined> {
  if (isDryRun) return;
  const ending = { state: 'failed', error: 'Its workflow was lost', endedAt: new Date().toISOString() } as const;
  await rl.rollouts.update(rolloutId, (view) => (view && !view.endedAt ? { ...view, ...ending } : view)).catch(ignore);
}

export const retentionKinds: Readonly<Record<string, Expire>> = {
  async removals(context, after) {
    const { removals } = context.catalog.rl;
    return eachOnPage(context, removals, after, async ({ id }) => {
      const removal = await removals.getIfReadable(id);
      return removal && finishRemoval(context, removal);
    });
  },

  async rollouts(context, after) {
    const { catalog, retention: { rollouts: days, taskTemplates } = {}, isWorkflowOpen } = context;
    if (days === undefined && taskTemplates === undefined) return skipped;
    const unrenewed: string[] = [];
    const page = await eachOnPage(context, catalog.rl.rollouts, after, async ({ id, modifiedAt }) => {
      const view = await catalog.rl.rollouts.getIfReadable(id);
      if (!view?.endedAt && (await isWorkflowOpen(rolloutWorkflowId(id)))) {
        if (taskTemplates !== undefined) await keepTemplatesOf(context, id).catch(() => unrenewed.push(id));
        return undefined;
      }
      // It may have ended since it was listed.
      const changedAt = Math.max(
        modifiedAt,
        ...[view?.endedAt, view?.regradedAt].map((at) => Date.parse(at ?? '') || 0),
      );
      if (!hasOutlived(changedAt, days) || (await catalog.rl.kept.hasAnyOf(id))) return undefined;
      if (view && !view.endedAt) return noteEnd(context, id);
      return { ...(await remove(context, { kind: 'rollout', id })), expired: { rollouts: 1 } };
    });
    return { ...page, ...(unrenewed.length > 0 && { sparesTemplates: true }) };
  },

  async episodes(context, after) {
    const { rl } = context.catalog;
    const days = context.retention?.rollouts;
    if (days === undefined) return skipped;
    const areListed = new Map<string, Promise<boolean>>();
    const isListed = (rolloutId: string): Promise<boolean> => {
      const asked = areListed.get(rolloutId) ?? rl.rollouts.get(rolloutId).catch(asUnreadable).then(Boolean);
      areListed.set(rolloutId, asked);
      return asked;
    };
    return eachOnPage(context, rl.episodes, after, async ({ id, modifiedAt }) => {
      const rolloutId = rolloutOfEpisode(id);
      if (!hasOutlived(modifiedAt, days) || (rolloutId !== undefined && (await isListed(rolloutId)))) return undefined;
      if (await rl.kept.get({ rolloutId: rolloutId ?? null, episodeId: id }).catch(asUnreadable)) return undefined;
      return { ...(await remove(context, { kind: 'episode', id })), expired: { episodes: 1 } };
    });
  },

  async lineage(context, after) {
    const { catalog, retention, isDryRun } = context;
    if (retention?.lineage === undefined) return skipped;
    return eachOnPage(context, catalog.lineage.byRoot, after, async ({ id, bytes, modifiedAt }) => {
      if (!hasOutlived(modifiedAt, retention.lineage)) return undefined;
      if (!isDryRun) await catalog.lineage.delete(id);
      return { objects: 2, bytes, expired: { lineage: 1 } };
    });
  },
};
