import { CoppiceError } from '../../domain/errors.js';
import type { Keys } from '../../domain/keys.js';
import type { Config } from '../../domain/process/config.js';
import type { InspectionInput } from '../../domain/rl/inspection-messages.js';
import { isKept, notKept } from '../../domain/rl/keeping.js';
import type { EpisodeState } from '../../domain/rl/messages.js';
import { episodeWorkflowId } from '../../domain/temporal/names.js';
import type { Catalog } from '../../storage/catalog/catalog.js';
import { snapshotIdsOf } from '../../storage/rl/kept-episodes.js';
import { pacingOf, planVerifier, type Resolver, termsOf } from './plans.js';

export type QueryWorkflow = (workflowId: string, name: string) => Promise<unknown>;

export function inspectionActivities(
  catalog: Catalog,
  keys: Keys,
  query: QueryWorkflow,
  config: Config,
  templates: Resolver,
) {
  const { rl } = catalog;

  async function stateOf(episodeId: string): Promise<EpisodeState> {
    const ended = (await rl.episodes.get(episodeId))?.view;
    if (ended) {
      const kept = isKept(ended) ? await rl.kept.get(ended) : undefined;
      if (!kept) throw notKept(ended);
      return kept;
    }
    const state = (await query(episodeWorkflowId(episodeId), 'state')) as EpisodeState | undefined;
    if (!state) throw new CoppiceError('NotFound', `Episode ${episodeId} was not found`);
    if (state.view.endedAt === null) return state;
    // It has ended since the first look.
    if (await rl.episodes.get(episodeId)) return stateOf(episodeId);
    throw notKept(state.view);
  }

  return {
    /** Effect: the collector leaves the checkpoints alone until that time. */
    keepEpisode: (state: EpisodeState, keptUntil: string) => rl.kept.put({ keptUntil, state }),

    /** Of an open or a kept episode. Effect: its checkpoints stay while that workflow is open, even if they expire. */
    async borrowCheckpoints(input: InspectionInput, workflowId: string, waitsForRoom: boolean): Promise<EpisodeState> {
      const state = await stateOf(input.episodeId);
      await rl.holds.put(workflowId, { workflowId, snapshotIds: snapshotIdsOf(state) });
      const plan = {
        ...state.plan,
        ...(await termsOf(catalog, state.plan.team)),
        pacing: pacingOf(config, waitsForRoom),
      };
      const { correctedTaskId: taskId } = input;
      if (taskId === undefined) return { ...state, plan };
      const verifier = await planVerifier(
        { templates, volumes: catalog.volumes, team: plan.team, keys },
        await rl.tasks.get(taskId),
      );
      return { ...state, view: { ...state.view, taskId }, plan: { ...plan, taskId, verifier } };
    },

    /** Effect: that workflow holds them no longer. */
    returnCheckpoints: (workflowId: string) => rl.holds.delete(workflowId),
  };
}
