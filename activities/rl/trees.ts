import { z } from 'zod';
import { mapLimited } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { sha256 } from '../../domain/keys.js';
import { mean } from '../../domain/mean.js';
import type { Turn } from '../../domain/rl/actions.js';
import {
  type BranchQuestion,
  type Candidate,
  type EpisodeRecord,
  type GrowInput,
  leafHoldId,
  type LeafStart,
} from '../../domain/rl/messages.js';
import { resultingGrade } from '../../domain/rl/outcomes.js';
import { type Leaf, nodeAt } from '../../domain/rl/tree-shape.js';
import { branchPointSchema } from '../../domain/rl/tree.js';
import { pathOf, type RlCatalog } from '../../storage/rl/rl-catalog.js';
import { turnId } from '../../storage/rl/step-store.js';

/** A candidate, with a leaf that has its checkpoint. */
type Place = Candidate & { readonly start: LeafStart };

/** The surprise of the sampled tokens estimates it, where a turn has no better figure. */
const entropyOf = ({ entropy, logprobs = [] }: Turn): number | null =>
  entropy ?? mean(logprobs.map((logprob) => -logprob));

export const leafOf = (record: EpisodeRecord): Leaf => ({
  episode: record.view.episodeId,
  path: pathOf(record),
  reward: resultingGrade(record.view)?.reward ?? null,
});

function ranked({ tree, rolloutId, group, episodeIds }: GrowInput, places: readonly Place[]): Place[] {
  if (tree.branchAt === 'random') {
    const lotOf = ({ start }: Place) => sha256([tree.seed ?? rolloutId, group, episodeIds.length, ...start].join());
    const lots = new Map(places.map((place) => [place, lotOf(place)]));
    return places.toSorted((a, b) => (lots.get(a) ?? '').localeCompare(lots.get(b) ?? ''));
  }
  if (places.every(({ entropy }) => entropy === null)) {
    throw new CoppiceError('BadRequest', 'A tree cannot branch by entropy, since its policy gives no logprobs');
  }
  // Otherwise every round would choose what the first did.
  const worthOf = ({ entropy, samples }: Place): number => (entropy ?? 0) / samples;
  return places.toSorted((a, b) => worthOf(b) - worthOf(a));
}

function asChosen(chosen: unknown, places: readonly Place[], count: number): Place[] {
  const { data: points } = z.array(branchPointSchema).min(1).max(count).safeParse(chosen);
  const fault = (cause: string) => new CoppiceError('BadRequest', `The activity that chooses branches ${cause}`);
  if (!points) throw fault(`must return a list of 1 to ${count} of its candidates`);
  return points.map(({ episode, step }) => {
    const place = places.find((each) => each.episode === episode && each.step === step);
    if (!place) throw fault(`returned step ${step} of ${episode}, which is no candidate`);
    return place;
  });
}

export function treeActivities(rl: RlCatalog) {
  /** Each place after the set-up that has a checkpoint, and a turn after it to sample again. */
  async function survey({ episodeIds }: GrowInput) {
    const records = await mapLimited(episodeIds, 8, (episodeId) => rl.episodes.getIfReadable(episodeId));
    const leaves = records.flatMap((record) => (record ? leafOf(record) : []));
    const holds = await mapLimited(episodeIds, 8, (episodeId) => rl.holds.getIfReadable(leafHoldId(episodeId)));
    const found = new Map<string, { leaf: Leaf; start: LeafStart; turns: Map<string, Turn> }>();
    for (const [member, record] of records.entries()) {
      const hold = holds[member];
      if (!record || !hold?.prepared?.checkpoints) continue;
      const leaf = leafOf(record);
      const turns = await rl.steps.all(leaf.path);
      for (const { step } of hold.prepared.checkpoints) {
        const turn = turns[step];
        if (step === 0 || !turn) continue;
        const id = turnId(leaf.path, step - 1);
        const place = found.get(id) ?? { leaf, start: [member, step], turns: new Map<string, Turn>() };
        found.set(id, place);
        place.turns.set(turnId(leaf.path, step), turn);
      }
    }
    const places = [...found.values()].map(({ leaf, start, turns }): Place => ({
      ...nodeAt(leaves, leaf.path, start[1]),
      entropy: mean([...turns.values()].map(entropyOf)),
      samples: turns.size,
      start,
    }));
    return { records: records.flatMap((record) => record ?? []), places };
  }

  const pointsFor = ({ count, tree }: GrowInput): number => Math.ceil(count / tree.fanOut);

  return {
    /** Changes nothing. */
    async describeTree(input: GrowInput): Promise<BranchQuestion> {
      const { records, places } = await survey(input);
      const leaves = records.map((record) => {
        const { episode, reward, path } = leafOf(record);
        return { episode, reward, outcome: record.view.grade?.outcome ?? null, steps: path.length };
      });
      const candidates = places.map((place) => ({ ...place, start: undefined }));
      return { task: records[0]?.view.task ?? '', group: input.group, count: pointsFor(input), leaves, candidates };
    },

    /** Changes nothing. With too few places they are used again, and with none the leaves start at the set-up. */
    async chooseStarts(input: GrowInput, chosen?: unknown): Promise<(LeafStart | null)[]> {
      const { tree, count } = input;
      const { places } = await survey(input);
      if (places.length === 0) return Array.from({ length: count }, () => null);
      const best =
        typeof tree.branchAt === 'object' ? asChosen(chosen, places, pointsFor(input)) : ranked(input, places);
      return Array.from({ length: count }, (_, at) => best[Math.floor(at / tree.fanOut) % best.length]?.start ?? null);
    },
  };
}
