import { hasType, messageOf } from '../../domain/errors.js';
import type { EpisodeRecord } from '../../domain/rl/messages.js';
import type { Result } from '../../domain/rl/rollout.js';
import {
  type Inherited,
  mergeTurns,
  type Sequence,
  sequenceLimits,
  type SequencesPage,
} from '../../domain/rl/sequences.js';
import type { RlCatalog } from '../../storage/rl/rl-catalog.js';
import type { Episodes } from './episodes.js';
import type { Rollouts } from './rollouts.js';

type Labels = Pick<Sequence, 'episode' | 'task' | 'group' | 'member' | 'reward' | 'rewards' | 'outcome'>;

/** Gathers the sequences of one answer, and holds it to its size. */
export class SequenceReader {
  #tokens = 0;

  constructor(
    private readonly rl: RlCatalog,
    private readonly episodes: Pick<Episodes, 'read'>,
    private readonly inherited: Inherited,
  ) {}

  /** There is no record of an episode that never began. */
  async #read(record: EpisodeRecord | undefined, labels: Labels): Promise<Sequence[]> {
    const story = record && (await this.rl.storyOf(record));
    const parts = mergeTurns(story?.turns ?? [], {
      inheritedSteps: record?.view.parent?.step ?? 0,
      inherited: this.inherited,
      maxTokens: sequenceLimits.tokens - this.#tokens,
    });
    for (const { tokenIds } of parts) this.#tokens += tokenIds.length;
    return parts.map((tokens, part) => ({ ...labels, part, ...tokens, metadata: story?.metadata ?? null }));
  }

  async ofEpisode(episodeId: string): Promise<Sequence[]> {
    const record = await this.episodes.read(episodeId);
    const { task, grade, nextIndex } = record.view;
    // The grade of an earlier step is not what these turns earned.
    const { reward = null, rewards = null, outcome = null } = grade?.step === nextIndex ? grade : {};
    return this.#read(record, { episode: episodeId, task, group: null, member: null, reward, rewards, outcome });
  }

  async #ofResult({ episode, task, group, member, reward, rewards, outcome, trajectory }: Result) {
    const record = trajectory === null ? undefined : await this.episodes.read(episode);
    return this.#read(record, { episode, task, group, member, reward, rewards, outcome });
  }

  /** Whole groups, from `cursor` on. One episode that has no sequences does not keep a caller from the rest. */
  async ofRollout(
    rollouts: Pick<Rollouts, 'results'>,
    ...[rolloutId, from, mayWait]: Parameters<Rollouts['results']>
  ): Promise<SequencesPage> {
    const finished = await rollouts.results(rolloutId, from, mayWait);
    const sequences: Sequence[] = [];
    const errors: string[] = [];
    let cursor = from;
    for (; cursor < finished.cursor && this.#tokens < sequenceLimits.pageTokens; cursor++) {
      const results = await this.rl.groups.getIfReadable(`${rolloutId}/${cursor}`);
      if (!results) errors.push(`Results ${cursor} of rollout ${rolloutId} cannot be read`);
      for (const result of results ?? []) {
        try {
          sequences.push(...(await this.#ofResult(result)));
        } catch (error) {
          if (!hasType(error, 'WrongState', 'BadRequest', 'Corrupt', 'NotFound')) throw error;
          errors.push(`Episode ${result.episode} (${result.task}, group ${result.group}): ${messageOf(error)}`);
        }
      }
    }
    const done = finished.done && cursor === finished.cursor;
    return { sequences, ...(errors.length > 0 && { errors }), cursor, done };
  }
}
