/** Writes the index keys that a release without indexes left out. Only records that have changed since the last fill are read. */
import { mapLimited } from '../../domain/async.js';
import { rolloutOfEpisode } from '../../domain/rl/schedule.js';
import { keysPerRequest } from '../stores/object-store.js';
import type { Records } from '../stores/records.js';
import type { Catalog } from './catalog.js';

/** For the store's clock, which may differ from this one. */
const slackMs = 60_000;
const kinds = ['templates', 'rollouts', 'episodes'] as const;

export interface Filling {
  readonly startedAt: number;
  readonly since: number;
  readonly kind: (typeof kinds)[number];
  readonly after?: string;
}

async function fillPage<Value>(records: Records<Value>, { since, after }: Filling, skips?: (id: string) => boolean) {
  const { entries, next } = await records.page(after, keysPerRequest);
  const changed = entries.filter(({ id, modifiedAt }) => modifiedAt >= since - slackMs && !skips?.(id));
  await mapLimited(changed, 16, async ({ id }) => {
    const value = await records.getIfReadable(id);
    if (value !== undefined) await records.index(value);
  });
  return next;
}

/** Does one page, and returns where to go on, unless that was the last. */
export async function fillIndexes({ indexes, templates, rl }: Catalog, from?: Filling): Promise<Filling | undefined> {
  const filling = from ?? { startedAt: Date.now(), since: (await indexes.filledUpTo()) ?? 0, kind: kinds[0] };
  const after = await {
    templates: () => fillPage(templates.records, filling),
    rollouts: () => fillPage(rl.rollouts, filling),
    episodes: () => fillPage(rl.episodes, filling, (id) => rolloutOfEpisode(id) !== undefined),
  }[filling.kind]();
  const kind = after === undefined ? kinds[kinds.indexOf(filling.kind) + 1] : filling.kind;
  if (kind) return { ...filling, kind, after };
  await indexes.markFilled(filling.startedAt);
  return undefined;
}
