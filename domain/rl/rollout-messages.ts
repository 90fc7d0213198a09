/** What a rollout hears from callers and from its children, and hands to its activities. */
import type { BuildInput, BuildRef } from '../templates/build.js';
import type { AgentInstall } from './agent-messages.js';
import type { Outcome } from './episode.js';
import type { Tree, TreeNode } from './tree.js';
import type { RolloutView } from './rollout.js';

/** The updates of a `rollout` workflow. Only `resume` takes anything, and none returns anything. */
export const rolloutUpdates = ['pause', 'resume', 'cancel'] as const;
export type RolloutUpdateName = (typeof rolloutUpdates)[number];

export interface RolloutSignals {
  report: Report;
  warn: string;
  /** From a window. It sends no more groups until these are `published`. */
  windowNews: WindowNews;
}

export interface WindowSignals {
  /** What its rollout has last been asked. */
  order: { readonly update: RolloutUpdateName; readonly weightsVersion?: string };
  published: { readonly groupsBefore: number; readonly results: readonly Published[] };
}

/** Of an episode whose group has been. */
export interface Published {
  readonly outcome: Outcome;
  readonly reward: number | null;
}

export type WindowCounters = Required<
  Pick<RolloutView['progress'], 'running' | 'settingUp' | 'awaitingGroup' | 'building' | 'retries'>
>;

export interface WindowNews {
  readonly window: number;
  readonly counters: WindowCounters;
  /** How many of its groups have been published. */
  readonly groupsBefore: number;
  readonly groups?: readonly FinishedGroup[];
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
  readonly isTree?: boolean;
}

/** A group that has begun and has not been published. The query `underWay` gives them. */
export interface GroupUnderWay {
  readonly group: number;
  readonly taskId: string;
  /** By member, how many have begun. */
  readonly attempts: readonly number[];
  /** These two are members. Any other that has begun is running, unless it was cancelled. */
  readonly ended: readonly number[];
  readonly waiting: readonly number[];
}

/** Where a leaf starts: a member of its group, and how many of that one's steps it inherits. Short, since runs carry it. */
export type LeafStart = readonly [member: number, step: number];

/** Sent by a rollout's children as they end. */
export interface Report {
  readonly workflowId: string;
  readonly error?: string;
  readonly mayRetry?: boolean;
  /** Its record has the cause, which may hold secrets and so stays out of histories. */
  readonly failedBuild?: BuildRef;
  /** From `growTree`: one for each new leaf. Null stands for the set-up. */
  readonly starts?: readonly (LeafStart | null)[];
}

export interface PrepareInput {
  readonly rolloutId: string;
  readonly taskId: string;
  readonly preparedId: string;
  readonly install?: AgentInstall;
  readonly callsTools?: boolean;
}

export interface GrowInput {
  readonly rolloutId: string;
  readonly group: number;
  readonly tree: Tree;
  /** The leaves so far, by member. */
  readonly episodeIds: readonly string[];
  /** How many to add. */
  readonly count: number;
}

/** A place at which a leaf could start. */
export interface Candidate extends TreeNode {
  /** For each token of the turns that were sampled there. Null if they have no logprobs. */
  readonly entropy: number | null;
  /** How many turns were. */
  readonly samples: number;
}

/** The argument of a user's activity that says where a tree branches. It returns from one to `count` of the candidates. */
export interface BranchQuestion {
  readonly task: string;
  readonly group: number;
  readonly count: number;
  readonly leaves: readonly {
    readonly episode: string;
    readonly outcome: Outcome | null;
    readonly reward: number | null;
    readonly steps: number;
  }[];
  readonly candidates: readonly Candidate[];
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
