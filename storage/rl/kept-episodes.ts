import { z } from 'zod';
import { mapLimited } from '../../domain/async.js';
import { idSchema } from '../../domain/fleet/machine.js';
import type { EpisodeView } from '../../domain/rl/episode.js';
import { isKept } from '../../domain/rl/keeping.js';
import type { EpisodeRecord, EpisodeState } from '../../domain/rl/messages.js';
import type { ObjectStore } from '../stores/object-store.js';
import { Records } from '../stores/records.js';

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
const episodeIn = (id: string): string => id.slice(id.indexOf('/') + 1);

export const snapshotIdsOf = ({ checkpoints }: EpisodeState): string[] =>
  checkpoints.map(({ snapshot }) => snapshot.snapshotId);

/** The checkpoints of episodes that have ended. Each record keeps them from the collector until its time. */
export class KeptEpisodes {
  readonly #records: Records<Kept>;

  constructor(
    store: ObjectStore,
    private readonly episodes: Records<EpisodeRecord>,
  ) {
    this.#records = new Records(store, 'rl/kept/', keptSchema);
  }

  put(kept: Kept): Promise<void> {
    return this.#records.put(idOf(kept.state.view), kept);
  }

  /** Whether or not it has expired. */
  async get(owner: Owner): Promise<EpisodeState | undefined> {
    return (await this.#records.get(idOf(owner)))?.state;
  }

  async episodeIdsOf(rolloutId: string): Promise<string[]> {
    return (await this.#records.ids(`${rolloutId}/`)).map(episodeIn);
  }

  /** One record at a time in memory. Fails if one cannot be read. */
  async snapshotIds(): Promise<string[]> {
    const lists = await mapLimited(await this.#records.ids(), 16, async (id) => {
      const kept = await this.#records.get(id);
      return kept ? snapshotIdsOf(kept.state) : [];
    });
    return lists.flat();
  }

  /** A record that cannot be read, which stops collection, goes when its episode's own says that it has expired. */
  async expire(): Promise<void> {
    await mapLimited(await this.#records.ids(), 16, async (id) => {
      const dated = (await this.#records.getIfReadable(id)) ?? (await this.episodes.getIfReadable(episodeIn(id)))?.view;
      if (dated && !isKept(dated)) await this.#records.delete(id);
    });
  }
}
