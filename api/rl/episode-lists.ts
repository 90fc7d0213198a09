import { LRUCache } from 'lru-cache';
import { mapLimited, SharedWork } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import type { EpisodeView } from '../../domain/rl/episode.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { GroupUnderWay } from '../../domain/rl/messages.js';
import { isRolloutOver } from '../../domain/rl/rollout-states.js';
import type { RolloutView } from '../../domain/rl/rollout.js';
import { episodeIdOf } from '../../domain/rl/schedule.js';
import { type EpisodeSummary, summaryOfResult, summaryOfView } from '../../domain/rl/summaries.js';
import type { Team } from '../../domain/teams/names.js';
import { openEpisodesQuery } from '../../domain/temporal/names.js';
import type { Catalog } from '../../storage/catalog/catalog.js';
import type { WorkflowClient } from '../temporal/workflow-client.js';
import type { Rollouts } from './rollouts.js';

const cachedResults = 200_000;
const waitMs = 20_000;

interface Finished {
  readonly regradedAt: string | undefined;
  readonly cursor: number;
  readonly episodes: readonly EpisodeSummary[];
  /** One for each group that cannot be read. */
  readonly errors: readonly string[];
}

export interface RolloutEpisodes {
  readonly view: RolloutView;
  /** Those of its finished groups, and those of the rest that have begun. */
  readonly finished: readonly EpisodeSummary[];
  readonly underWay: readonly EpisodeSummary[];
  readonly errors: readonly string[];
}

/** Reads what it has not read before, so that a list that is asked for again and again stays cheap. */
export class EpisodeLists {
  readonly #finished = new LRUCache<string, Finished>({
    maxSize: cachedResults,
    sizeCalculation: ({ episodes }) => episodes.length + 1,
  });
  readonly #reading = new SharedWork<Finished>();
  /** By id and size, which a regrading changes. */
  readonly #ended = new LRUCache<string, { team: Team; summary: EpisodeSummary }>({ max: rlLimits.listedEpisodes });

  constructor(
    private readonly client: WorkflowClient,
    private readonly rollouts: Rollouts,
    private readonly catalog: Catalog,
    private readonly timeScale: number,
  ) {}

  async #readFinished({ rolloutId, regradedAt, progress }: RolloutView): Promise<Finished> {
    const known = this.#finished.get(rolloutId);
    const isSound = known && known.regradedAt === regradedAt && known.errors.length === 0;
    if (isSound && known.cursor >= progress.groupsFinished) return known;
    const episodes = isSound ? [...known.episodes] : [];
    const errors: string[] = [];
    let cursor = isSound ? known.cursor : 0;
    while (cursor < progress.groupsFinished) {
      const page = await this.rollouts.results(rolloutId, cursor, () => false);
      episodes.push(...page.results.map((result) => summaryOfResult(rolloutId, result)));
      errors.push(...(page.errors ?? []));
      cursor = page.cursor;
    }
    const finished = { regradedAt, cursor, episodes, errors };
    this.#finished.set(rolloutId, finished);
    return finished;
  }

  async #readEnded(episodeId: string, bytes?: number) {
    const key = `${episodeId} ${bytes ?? ''}`;
    if (this.#ended.has(key)) return this.#ended.get(key);
    const record = await this.catalog.rl.episodes.getIfReadable(episodeId);
    const ended = record && { team: record.view.team, summary: summaryOfView(record.view) };
    this.#ended.set(key, ended);
    return ended;
  }

  async #membersOf(rolloutId: string, { group, taskId, attempts, ended, waiting }: GroupUnderWay) {
    const task = (await this.catalog.rl.tasks.getIfReadable(taskId))?.name ?? taskId;
    const begun = [...attempts.entries()].filter(([member, count]) => count > 0 && !waiting.includes(member));
    return mapLimited(begun, 8, async ([member, attempt]): Promise<EpisodeSummary> => {
      const episodeId = episodeIdOf(rolloutId, group, member, attempt);
      const hasEnded = ended.includes(member);
      const known = hasEnded ? (await this.#readEnded(episodeId))?.summary : undefined;
      const unknown = { parent: null, outcome: null, reward: null, steps: null, error: null, warning: null };
      return {
        episodeId,
        task,
        rolloutId,
        state: hasEnded ? 'failed' : 'running',
        ...unknown,
        ...known,
        group,
        member,
      };
    });
  }

  async ofRollout(rolloutId: string): Promise<RolloutEpisodes> {
    let view = await this.rollouts.read(rolloutId);
    // Before its results, so that a group that finishes meanwhile is in either or in both.
    const groups = isRolloutOver(view.state) ? [] : await this.rollouts.underWay(rolloutId);
    if (!isRolloutOver(view.state)) view = await this.rollouts.read(rolloutId);
    const key = `${rolloutId} ${view.progress.groupsFinished} ${view.regradedAt ?? ''}`;
    const { episodes: finished, errors } = await this.#reading.run(key, () => this.#readFinished(view));
    const published = new Set(finished.map(({ group }) => group));
    const open = groups.filter(({ group }) => !published.has(group));
    const underWay = (await mapLimited(open, 4, (group) => this.#membersOf(rolloutId, group))).flat();
    return { view, finished, underWay, errors };
  }

  /** For work that needs all of its results. */
  async ofEndedRollout(rolloutId: string): Promise<RolloutEpisodes> {
    const episodes = await this.ofRollout(rolloutId);
    const { state } = episodes.view;
    if (!isRolloutOver(state)) {
      throw new CoppiceError('WrongState', `Rollout ${rolloutId} is ${state}; wait for its end, or cancel it`);
    }
    for (const error of episodes.errors) throw new CoppiceError('Corrupt', error);
    return episodes;
  }

  /** With the attempts that a rollout has replaced. An open one may be a moment behind. */
  async all(team: Team): Promise<EpisodeSummary[]> {
    const open = await this.client.list(openEpisodesQuery, waitMs * this.timeScale, ({ memo }) => {
      const view = memo?.view as EpisodeView | undefined;
      return view && view.team === team ? summaryOfView(view) : undefined;
    });
    const stored = await this.catalog.rl.episodes.sizes();
    if (stored.size > rlLimits.listedEpisodes) {
      throw new CoppiceError('BadRequest', `There are over ${rlLimits.listedEpisodes} episodes, so name a rollout`);
    }
    const ended = await mapLimited([...stored], 16, ([episodeId, bytes]) => this.#readEnded(episodeId, bytes));
    return [
      ...open.filter(({ episodeId }) => !stored.has(episodeId)),
      ...ended.flatMap((each) => (each && each.team === team ? each.summary : [])),
    ];
  }
}
