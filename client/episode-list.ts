import type { Selection } from '../domain/rl/inspection.js';
import type { EpisodeSummary } from '../domain/rl/summaries.js';
import type { Connection } from './connection.js';

export interface EpisodeFilter extends Selection {
  readonly rollout?: string;
  /** These two need a `rollout`. */
  readonly group?: number;
  readonly noSpread?: boolean;
  readonly open?: boolean;
  readonly warned?: boolean;
  readonly sort?: 'start' | 'task' | 'outcome' | 'reward' | 'steps';
  readonly order?: 'asc' | 'desc';
}

export interface EpisodeList {
  readonly episodes: EpisodeSummary[];
  /** How many match. */
  readonly total: number;
  /** Of the rollout. Their episodes are missing. */
  readonly unreadableGroups: number;
}

export async function listEpisodes(api: Connection, filter: EpisodeFilter, limit = Infinity): Promise<EpisodeList> {
  const { tasks: task, outcomes: outcome, ...rest } = filter;
  const query = new URLSearchParams();
  for (const [name, given] of Object.entries({ ...rest, task, outcome })) {
    for (const value of [given ?? []].flat()) query.append(name, String(value));
  }
  const { items, headers } = await api.patiently(() =>
    api.firstPages(`/coppice/v1/episodes?${query.toString()}`, limit),
  );
  return {
    episodes: items.slice(0, limit) as EpisodeSummary[],
    total: Number(headers['x-total-count']),
    unreadableGroups: Number(headers['x-unreadable-groups'] ?? 0),
  };
}
