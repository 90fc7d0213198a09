import { z } from 'zod';
import { idSchema } from '../../domain/fleet/machine.js';
import type { EpisodeView } from '../../domain/rl/episode.js';
import type { EpisodeState } from '../../domain/rl/messages.js';
import type { ObjectStore } from '../stores/object-store.js';
import { Records } from '../stores/records.js';

export const keptPrefix = 'rl/kept/';

const stateShape = z.object({
  plan: z.object({ environment: z.object({ snapshot: z.object({ snapshotId: idSchema }) }) }),
  checkpoints: z.array(z.object({ step: z.int(), snapshot: z.object({ snapshotId: idSchema }) })),
});

const keptSchema = z.object({
  keptUntil: z.iso.datetime(),
  /** As it was just before its end. */
  state: z.custom<EpisodeState>((value) => stateShape.safeParse(value).success),
});
type Kept = z.infer<typeof keptSchema>;

type Owner = Pick<EpisodeView, 'episodeId' | 'rolloutId'>;

const idOf = ({ rolloutId, episodeId }: Owner): string => `${rolloutId ?? '-'}/${episodeId}`;
export const episodeIn = (id: string): string => id.slice(id.indexOf('/') + 1);

export const snapshotIdsOf = ({ checkpoints }: EpisodeState): string[] =>
  checkpoints.map(({ snapshot }) => snapshot.snapshotId);

/** The checkpoints of episodes that have ended. Each record keeps them from the collector until its time. */
export class KeptEpisodes {
  readonly records: Records<Kept>;

  constructor(private readonly store: ObjectStore) {
    this.records = new Records(store, keptPrefix, keptSchema);
  }

  put(kept: Kept): Promise<void> {
    return this.records.put(idOf(kept.state.view), kept);
  }

  /** Whether or not it has expired. */
  async get(owner: Owner): Promise<EpisodeState | undefined> {
    return (await this.records.get(idOf(owner)))?.state;
  }

  async episodeIdsOf(rolloutId: string): Promise<string[]> {
    return (await this.records.ids(`${rolloutId}/`)).map(episodeIn);
  }

  async hasAnyOf(rolloutId: string): Promise<boolean> {
    return (await this.store.page(`${keptPrefix}${rolloutId}/`, undefined, 1)).length > 0;
  }
}
