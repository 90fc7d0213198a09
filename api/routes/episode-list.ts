import { z } from 'zod';
import { CoppiceError } from '../../domain/errors.js';
import { idSchema } from '../../domain/fleet/machine.js';
import { outcomeSchema } from '../../domain/rl/episode.js';
import {
  type EpisodeSummary,
  episodeSummarySchema,
  groupsWithNoSpread,
  hasEnded,
  selectorOf,
} from '../../domain/rl/summaries.js';
import type { Team } from '../../domain/teams/names.js';
import type { Api } from '../declarations.js';
import { commaList, type Position, pagingSchema, sortedPageOf } from '../paging.js';
import type { Services } from '../services.js';

const decimal = z
  .string()
  .regex(/^-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i, 'must be a number')
  .transform(Number);

const querySchema = pagingSchema.extend({
  rollout: idSchema.optional(),
  task: z
    .union([z.string(), z.array(z.string())])
    .optional()
    .describe('A name. May be repeated'),
  search: z.string().optional().describe("A part of the task's name or of the episode's id, in any case"),
  outcome: commaList.pipe(z.array(outcomeSchema)).optional(),
  minReward: decimal.optional(),
  maxReward: decimal.optional(),
  failed: z.stringbool().optional().describe('It has ended with a reward under 1, or with none'),
  open: z.stringbool().optional(),
  warned: z.stringbool().optional(),
  group: z.coerce.number().int().min(0).optional().describe('Needs rollout'),
  noSpread: z.stringbool().optional().describe('All rewards of its group are the same. Needs rollout'),
  root: idSchema.optional().describe('It is this episode, or a branch of it however far down'),
  sort: z.enum(['start', 'task', 'outcome', 'reward', 'steps']).default('start'),
  order: z
    .enum(['asc', 'desc'])
    .optional()
    .describe("By default asc, but desc for the start of all rollouts' episodes"),
});
type Query = z.output<typeof querySchema>;

function filterOf(query: Query, flatGroups: ReadonlySet<number | undefined>): (episode: EpisodeSummary) => boolean {
  const { task, outcome: outcomes, open, warned, group, noSpread, root } = query;
  const isSelected = selectorOf({ ...query, tasks: task === undefined ? undefined : [task].flat(), outcomes });
  const search = query.search?.trim().toLowerCase() ?? '';
  return (episode) =>
    isSelected(episode) &&
    `${episode.task}\n${episode.episodeId}`.toLowerCase().includes(search) &&
    open !== hasEnded(episode) &&
    warned !== (episode.warning === null) &&
    noSpread !== !flatGroups.has(episode.group) &&
    (group === undefined || group === episode.group) &&
    (root === undefined || root === episode.rootId);
}

/** Those that have no value to sort by come last, in either order. */
function positionOf(episode: EpisodeSummary, { sort, rollout }: Query, order: 'asc' | 'desc'): Position {
  const { group = 0, member = 0, createdAt = '', episodeId } = episode;
  const value = sort === 'start' ? 0 : episode[sort];
  const start = rollout === undefined ? [createdAt, episodeId] : [group, member];
  return [Number((value === null) === (order === 'asc')), value ?? 0, ...start];
}

export function episodeListRoutes(app: Api, { episodeLists, owners }: Services): void {
  async function candidatesOf({ rollout, group, noSpread, root }: Query, team: Team) {
    if (rollout === undefined) {
      if ((group ?? noSpread) !== undefined) throw new CoppiceError('BadRequest', 'group and noSpread need a rollout');
      return { episodes: await episodeLists.all(team), finished: [], errors: [] };
    }
    if (root !== undefined) throw new CoppiceError('BadRequest', 'Give a root or a rollout, and not both');
    await owners.requireRollout(rollout, team);
    const { finished, underWay, errors } = await episodeLists.ofRollout(rollout);
    return { episodes: [...finished, ...underWay], finished, errors };
  }

  app.get('/coppice/v1/episodes', {
    schema: {
      summary: 'Episodes, in pages. The header x-total-count says how many match',
      querystring: querySchema,
      response: { 200: z.array(episodeSummarySchema) },
    },
    async handler({ query, team }, reply) {
      const { episodes, finished, errors } = await candidatesOf(query, team);
      const matching = episodes.filter(
        filterOf(query, groupsWithNoSpread(query.noSpread === undefined ? [] : finished)),
      );
      const order = query.order ?? (query.sort === 'start' && query.rollout === undefined ? 'desc' : 'asc');
      reply.header('x-total-count', matching.length);
      if (errors.length > 0) reply.header('x-unreadable-groups', errors.length);
      return sortedPageOf(reply, matching, (episode) => positionOf(episode, query, order), { ...query, order });
    },
  });
}
