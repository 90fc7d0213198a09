/**
 * A rollout that is too large for one workflow is cut into windows, each a workflow with a share of its tasks and of its
 * concurrency. Tasks are dealt out in turn to the windows that run side by side, so they begin in about their order. A
 * window that ends is followed by the next of its lane.
 */
import { rlLimits } from './limits.js';

export interface RolloutSize {
  readonly taskCount: number;
  readonly concurrency: number;
  readonly buildConcurrency: number;
}

/** A window's nth task has the place `first + n * stride` in its rollout. */
export interface Numbering {
  readonly first: number;
  readonly stride: number;
}

const { perWorkflow: most, tasksPerWindow } = rlLimits;

export const numberOf = (at: number, numbering?: Numbering): number =>
  numbering ? numbering.first + at * numbering.stride : at;

export const needsWindows = ({ taskCount, concurrency, buildConcurrency }: RolloutSize): boolean =>
  taskCount > most.tasks || concurrency > most.concurrency || buildConcurrency > most.buildConcurrency;

/** How many windows run at once. Window `n` is followed by `n + lanes`. */
export function lanesOf({ taskCount, concurrency, buildConcurrency }: RolloutSize): number {
  const wanted = Math.ceil(Math.max(concurrency / most.concurrency, buildConcurrency / most.buildConcurrency));
  return Math.min(wanted, taskCount, concurrency);
}

/** Nothing if the rollout has no such window. Each may run one build, even where that is more than its share. */
export function windowOf(
  size: RolloutSize,
  window: number,
): (RolloutSize & { readonly numbering: Numbering }) | undefined {
  const lanes = lanesOf(size);
  const lane = window % lanes;
  const first = (window - lane) * tasksPerWindow + lane;
  if (first >= size.taskCount) return undefined;
  const shareOf = (total: number, limit: number): number =>
    Math.min(limit, Math.max(1, Math.floor(total / lanes) + Number(lane < total % lanes)));
  return {
    numbering: { first, stride: lanes },
    taskCount: Math.min(tasksPerWindow, Math.ceil((size.taskCount - first) / lanes)),
    concurrency: shareOf(size.concurrency, most.concurrency),
    buildConcurrency: shareOf(size.buildConcurrency, most.buildConcurrency),
  };
}
