/** The shape of a group's tree, from the paths of its leaves. Two leaves share a step only if it is one record. */
import { mean } from '../mean.js';
import type { BranchPoint, Path, Segment } from './messages.js';
import type { TreeNode } from './tree.js';

export interface Leaf {
  readonly episode: string;
  readonly path: Path;
  readonly reward: number | null;
}

/** The segment that holds step `index`. */
export const segmentOf = ({ segments }: Path, index: number): Segment | undefined =>
  segments.findLast(({ from }) => from <= index);

/** Whether both have the same first `count` steps. The last of those implies the rest. */
export function shareSteps(a: Path, b: Path, count: number): boolean {
  if (count > a.length || count > b.length) return false;
  const [first, second] = [a, b].map((path) => segmentOf(path, count - 1));
  return first?.episodeId === second?.episodeId && first?.nonce === second?.nonce;
}

/** A new generation of the same episode is no ancestor. */
export function lineageOf({ segments }: Path): BranchPoint[] {
  return segments.flatMap(({ episodeId }, at) => {
    const next = segments[at + 1];
    return next && next.episodeId !== episodeId ? { episode: episodeId, step: next.from } : [];
  });
}

/** The place after `step` steps of that path. It is named after the episode that took the last of them. */
export function nodeAt(leaves: readonly Leaf[], path: Path, step: number): TreeNode {
  const below = leaves.filter((leaf) => shareSteps(leaf.path, path, step));
  return {
    episode: segmentOf(path, step - 1)?.episodeId ?? '',
    step,
    leaves: below.length,
    meanReward: mean(below.map(({ reward }) => reward)),
  };
}

/** Paths can part only where a segment of either begins, or where one ends. */
function sharedLength(a: Path, b: Path): number {
  const places = [...a.segments, ...b.segments].map(({ from }) => from);
  return Math.max(0, ...[...places, a.length, b.length].filter((step) => step > 0 && shareSteps(a, b, step)));
}

/** Each place after the set-up at which another leaf parts from this one, earliest first. */
export function nodesOf(leaves: readonly Leaf[], { episode, path }: Leaf): TreeNode[] {
  const steps = leaves.filter((other) => other.episode !== episode).map((other) => sharedLength(other.path, path));
  return [...new Set(steps)]
    .filter((step) => step > 0)
    .sort((a, b) => a - b)
    .map((step) => nodeAt(leaves, path, step));
}
