/** What the workflows of RL, their activities and the API say to each other. Workflows load this, so it has no schemas. */
import type { Placed } from '../sandbox/host-calls.js';
import type { Durability, SnapshotRef } from '../fleet/machine.js';
import type { Egress } from '../sandbox/network.js';
import type { Enrolment, Pacing } from '../sandbox/sandbox.js';
import type { SandboxOrigin } from '../sandbox/start.js';
import type { Team } from '../teams/names.js';
import type { Sealed } from '../templates/template.js';
import type { Decision } from './decision.js';
import type {
  Advanced,
  EpisodeOptions,
  EpisodeView,
  Grade,
  Observation,
  Outcome,
  Reset,
  StepResult,
} from './episode.js';
import type { AgentInstall, AgentRefusal } from './agent-messages.js';
import type { ActionSource, ModelTurn } from './policy-messages.js';
import type { ChatPolicy, Policy } from './policy.js';

export type * from './agent-messages.js';
export type * from './policy-messages.js';
export type * from './rollout-messages.js';

/** In the metadata of the sandboxes of episodes. The role is `setup`, `agent`, `verifier` or `inspection`. */
export const metadataKeys = {
  episode: 'coppice.episodeId',
  rollout: 'coppice.rolloutId',
  role: 'coppice.role',
} as const;

export const trajectoryPath = (episodeId: string): string => `/coppice/v1/episodes/${episodeId}/trajectory`;

/** Of the hold that has a finished leaf's checkpoints, until its tree is whole. */
export const leafHoldId = (episodeId: string): string => `${episodeId}-leaf`;

/** From step `from` on, the steps are those that this episode took in this generation. */
export interface Segment {
  readonly episodeId: string;
  readonly generation: number;
  readonly from: number;
  /** Random, so that a workflow id that is used again finds no steps of its first use. */
  readonly nonce: string;
}

/** A trajectory, by reference. Branches share their ancestors' steps. */
export interface Path {
  readonly segments: readonly Segment[];
  readonly length: number;
}

export interface Position {
  readonly generation: number;
  readonly nextIndex: number;
}

export interface EnvironmentPlan extends SandboxOrigin {
  readonly egress?: Egress;
  /** The longest that its set-up and health check can take. */
  readonly setupMs: number;
}

/** All that a workflow needs of a task. Commands and files stay in the store. */
export interface TaskPlan {
  readonly taskId: string;
  readonly team?: Team;
  readonly enrolment?: Enrolment;
  readonly hasPrivatePorts?: boolean;
  readonly headerRules?: Sealed;
  readonly name: string;
  readonly environment: EnvironmentPlan;
  readonly agent: {
    readonly egress?: Egress;
    readonly timeoutMs?: number;
    readonly install?: AgentInstall;
    /** Its policy offers the model the tools of MCP servers. */
    readonly callsTools?: boolean;
  };
  readonly verifier: {
    readonly egress?: Egress;
    readonly timeoutMs: number;
    readonly collectMs: number;
    readonly environment?: EnvironmentPlan;
  };
  readonly pacing: Pacing;
  /** It has MCP servers or skills. */
  readonly needsSurvey?: boolean;
  /** The policy `chat` asks its model from the sandbox's host. */
  readonly chatsOnHost?: boolean;
  readonly subtasks?: readonly SubtaskPlan[];
  readonly rewardStrategy?: 'mean' | 'final';
  /** The one whose `agent` and `verifier` the plan has, counted from 0. */
  readonly subtask?: number;
}

export interface SubtaskPlan extends Pick<TaskPlan, 'name' | 'agent' | 'verifier'> {
  readonly setupMs: number;
  readonly minRewards?: Readonly<Record<string, number>>;
}

/** A guest between two steps. */
export interface EpisodeCheckpoint {
  readonly step: number;
  readonly snapshot: SnapshotRef;
  /** Whose it is, so that sandboxes made from it take their place in the fork tree. */
  readonly sandboxId: string;
  readonly rootId: string;
  readonly agentMs: number;
  readonly storedBytes: number;
  /** Set if a rollout's policy had taken its last turn. */
  readonly ending?: Outcome;
  /** The one that was under way. By default, the first. */
  readonly subtask?: number;
  /** Only that of the set-up has it. */
  readonly briefingId?: string;
}

/** A task that has been set up, for all the episodes of a group. */
export interface Prepared {
  readonly plan: TaskPlan;
  readonly checkpoint: EpisodeCheckpoint;
  readonly setupMs: number;
  /** In place of the set-up's one, a finished leaf of a tree has all of its own. */
  readonly checkpoints?: readonly EpisodeCheckpoint[];
}

/** An episode after so many steps. */
export interface BranchPoint {
  readonly episode: string;
  readonly step: number;
}

/** What `describe` shows, and what the store keeps once the episode is over. */
export interface EpisodeRecord {
  readonly view: EpisodeView;
  readonly segments: readonly Segment[];
  /** The policy's type, and its model. An agent in the guest also has its exit, once it has ended. */
  readonly agent: { readonly name: string; readonly model?: string; readonly exit?: Observation };
  /** The store's name for the system prompt. */
  readonly promptId?: string;
  /** And for what the set-up's survey found. */
  readonly briefingId?: string;
}

/** What a run hands to the next, and a parent to its branches. */
export interface EpisodeState extends EpisodeRecord {
  readonly plan: TaskPlan;
  readonly options: EpisodeOptions;
  readonly checkpoints: readonly EpisodeCheckpoint[];
  readonly storedBytes: number;
  readonly policy?: Policy;
  /** Of its agent's calls since its last step: how many were refused, and the last of them. */
  readonly refused?: AgentRefusal & { readonly count: number };
  /** Its rollout is paused, so its policy waits. */
  readonly isHeld?: boolean;
  /** How often its guest has gone down or hung by itself. Going back does not lower it. */
  readonly falls?: number;
  /** How the policy ended, once it has. */
  readonly ending?: Outcome;
}

export interface EpisodeInput {
  /** The secrets of its `policy` are sealed. */
  readonly reset: Reset;
  readonly rollout?: {
    readonly rolloutId: string;
    readonly policy: Policy;
    readonly preparedId: string;
    /** It is a leaf of a tree, so its checkpoints outlive it. With no `from`, it starts at the set-up. */
    readonly leaf?: { readonly from?: BranchPoint };
  };
  readonly state?: EpisodeState;
}

export interface StepUpdate extends Decision {
  readonly index: number;
  readonly generation?: number;
  readonly timeoutSeconds?: number;
  /** The API's, in place of a large action. */
  readonly actionId?: string;
}

interface Guarded {
  readonly generation?: number;
}

/** The updates of an `episode` workflow, by name. */
export interface EpisodeUpdates {
  /** Waits until the task is set up. */
  started: { request: undefined; result: EpisodeView & { instruction: string } };
  step: { request: StepUpdate; result: StepAnswer };
  checkpoint: { request: Guarded & { wait?: Durability }; result: EpisodeView };
  /** The branches' ids are made from `key`, so a repeat makes no more of them. Returns the ids. */
  branch: {
    request: Guarded & { count?: number; step?: number; fromCheckpoint?: boolean; key?: string };
    result: string[];
  };
  grade: { request: Guarded & { step?: number }; result: Grade };
  advance: { request: Guarded & { subtask: number }; result: Advanced };
  close: { request: undefined; result: EpisodeView };
}

export type EpisodeUpdateName = keyof EpisodeUpdates;

export interface EpisodeSignals {
  /** From its rollout: whether to wait before the policy's next turn. */
  hold: boolean;
  /** From its rollout: the version of the model's weights from now on. */
  weights: string;
  /** From its sandbox: somebody else has resumed it. */
  sandboxResumed: undefined;
}

export type Phase = 'agent' | 'verifier';

export interface TaskCall extends Placed {
  readonly taskId: string;
  /** Whose environment the sandbox has. */
  readonly phase: Phase;
  readonly subtask?: number;
  /** After this long the call returns nothing, and the work goes on. A repeat joins it. */
  readonly waitMs: number;
}

export interface StepCall extends TaskCall {
  readonly path: Path;
  readonly source: ActionSource;
  readonly startedAt: number;
  readonly timeoutMs: number;
  /** What is left of the agent's time, for all of the step's commands. */
  readonly budgetMs: number;
  readonly outputBytes: number;
  /** The id of the episode, if it wants a checkpoint after this step. */
  readonly checkpointFor?: string;
  /** Whoever wants the command and the output can read the store. */
  readonly byReference?: boolean;
}

/** The second argument of the update `step`. */
export type StepWishes = Pick<StepCall, 'byReference'>;

/** With a `turnId` it lacks its command and its output, which that step in the store has. */
export type StepAnswer = StepResult & { readonly turnId?: string };

export interface StepDone {
  /** Of its last command. */
  readonly result: StepAnswer;
  readonly hasCalls: boolean;
  readonly durationMs: number;
  readonly storedBytes: number;
  /** The guest after this step. Absent unless it was asked for and could be taken. */
  readonly snapshot?: SnapshotRef;
}

/** Asks a host to take turns of the policy `chat`, from the record's next index on. */
export interface TurnsCall extends TaskCall, Pick<StepCall, 'timeoutMs' | 'budgetMs' | 'outputBytes' | 'startedAt'> {
  /** The same in each repeat of the call. */
  readonly tryId: string;
  readonly policy: ChatPolicy;
  readonly record: EpisodeRecord;
  /** It ends with a checkpoint, at an index that is a multiple of this. 0 means never. */
  readonly checkpointEvery: number;
  /** It asks the model nothing more once it has reached any of these. */
  readonly stop: { readonly index: number; readonly storedBytes: number; readonly afterMs: number };
}

export interface TurnsDone extends Pick<StepDone, 'durationMs' | 'storedBytes' | 'snapshot'> {
  readonly steps: number;
  /** A turn that has not been acted on, since it ends the episode or has a warning. */
  readonly next?: ModelTurn;
  /** The model gave this host no answer. */
  readonly isUnanswered?: boolean;
}

export type VerifierResult = Pick<Grade, 'reward' | 'rewards' | 'error' | 'warning' | 'output' | 'outputId'>;

/** What grading a task's untouched set-up gives: a reward, a map without one, nothing, or a guest that goes down. */
export type Baseline = 'reward' | 'map' | 'nothing' | 'fall';
