/** What a rollout hears from callers and from its children, and hands to its activities. */
import type { BuildInput, BuildRef } from '../templates/build.js';

/** The updates of a `rollout` workflow. Each takes nothing and returns nothing. */
export const rolloutUpdates = ['pause', 'resume', 'cancel'] as const;
export type RolloutUpdateName = (typeof rolloutUpdates)[number];

export interface RolloutSignals {
  report: Report;
}

/** A group's episodes, as they are handed over to be published. */
export interface FinishedGroup {
  readonly group: number;
  readonly taskId: string;
  readonly preparedId: string;
  readonly members: readonly { readonly member: number; readonly episodeId: string; readonly attempts: number }[];
  /** Why it could not be set up. */
  readonly error?: string;
  readonly failedBuild?: BuildRef;
}

/** Sent by a rollout's children as they end. */
export interface Report {
  readonly workflowId: string;
  readonly error?: string;
  readonly mayRetry?: boolean;
  /** Its record has the cause, which may hold secrets and so stays out of histories. */
  readonly failedBuild?: BuildRef;
}

export interface PrepareInput {
  readonly rolloutId: string;
  readonly taskId: string;
  readonly preparedId: string;
}

export interface BuildTaskInput {
  readonly rolloutId: string;
  readonly taskId: string;
  readonly attempt: number;
}

/** What to do next about a task's templates. */
export type BuildTurn =
  | { readonly state: 'built' }
  /** Somebody else is building one of them. */
  | { readonly state: 'busy' }
  | { readonly state: 'failed'; readonly build: BuildRef }
  | { readonly state: 'claimed'; readonly input: BuildInput; readonly timeoutSeconds: number };
