import { setCurrentDetails, upsertMemo } from '@temporalio/workflow';
import type { Opened } from '../../activities/rl/episodes.js';
import { CoppiceError } from '../../domain/errors.js';
import { type EpisodeEvent, episodeLifecycle } from '../../domain/rl/episode-states.js';
import type { EpisodeView, Outcome, Timings } from '../../domain/rl/episode.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type {
  EpisodeCheckpoint,
  EpisodeInput,
  EpisodeRecord,
  EpisodeState,
  Path,
  Segment,
} from '../../domain/rl/messages.js';
import { describePolicy, followsPolicy, modelOf } from '../../domain/rl/policy-facts.js';
import { planAt, presentStartOf, subtaskIndexOf, subtasksUpTo } from '../../domain/rl/subtasks.js';
import { stateAfter } from '../shared/events.js';
import { newId } from '../shared/ids.js';

export const nowInIso = (): string => new Date().toISOString();

export function firstState(
  episodeId: string,
  { rollout }: EpisodeInput,
  { plan, options, prepared, promptId, policy = rollout?.policy, parent }: Opened,
): EpisodeState {
  const view: EpisodeView = {
    episodeId,
    ...(plan.team !== undefined && { team: plan.team }),
    rootId: episodeId,
    task: plan.name,
    taskId: plan.taskId,
    rolloutId: rollout?.rolloutId ?? null,
    policy: policy && describePolicy(policy),
    state: 'starting',
    sandboxId: null,
    parent: null,
    generation: 0,
    nextIndex: 0,
    checkpoints: [],
    subtasks: plan.subtasks?.slice(0, 1).map(({ name }) => ({ name, fromStep: 0, fromAgentMs: 0, grade: null })),
    grade: null,
    reason: null,
    createdAt: nowInIso(),
    endedAt: null,
    timings: { setupMs: prepared?.setupMs ?? 0, agentMs: 0, gradeMs: 0, totalMs: 0 },
  };
  const state: EpisodeState = {
    view,
    plan,
    options,
    policy,
    promptId,
    storedBytes: 0,
    agent: { name: policy?.type ?? 'external', model: modelOf(policy) },
    segments: [{ episodeId, generation: 0, from: 0, nonce: newId() }],
    checkpoints: prepared ? [prepared.checkpoint] : [],
  };
  if (!parent) return state;

  const { record, checkpoints } = parent;
  const from = checkpoints.at(-1);
  const lineage = { rootId: record.view.rootId, parent: { episodeId: record.view.episodeId, step: from?.step ?? 0 } };
  const inherited = {
    ...state,
    segments: record.segments,
    checkpoints,
    view: { ...view, ...lineage, subtasks: record.view.subtasks },
  };
  return stateAt(inherited, from, { episodeId, generation: 0 });
}

/** The state as it was at a checkpoint, with the steps from there on left to `successor`. */
export function stateAt(
  state: EpisodeState,
  checkpoint: EpisodeCheckpoint | undefined,
  successor: Pick<Segment, 'episodeId' | 'generation'>,
): EpisodeState {
  const { step = 0, agentMs = 0, storedBytes = 0 } = checkpoint ?? {};
  const { view } = state;
  const subtasks = subtasksUpTo(view.subtasks, checkpoint?.subtask);
  return {
    ...state,
    view: {
      ...view,
      ...successor,
      state: 'starting',
      sandboxId: null,
      nextIndex: step,
      timings: { ...view.timings, agentMs },
      grade: view.grade && view.grade.step <= step && subtasks?.length === view.subtasks?.length ? view.grade : null,
      subtasks,
    },
    segments: [...state.segments.filter(({ from }) => from < step), { ...successor, from: step, nonce: newId() }],
    checkpoints: state.checkpoints.slice(0, checkpoint ? state.checkpoints.indexOf(checkpoint) + 1 : 0),
    storedBytes,
    ending: undefined,
    refused: undefined,
    agent: checkpoint?.ending ? state.agent : { ...state.agent, exit: undefined },
  };
}

type StateChange = Partial<Omit<EpisodeState, 'view'>>;
type ViewChange = Partial<Omit<EpisodeView, 'state'>>;

/** All that one episode's workflow knows. Each change shows at once in its memo. */
export class EpisodeLedger {
  #state: EpisodeState;
  #shown = '';

  constructor(state: EpisodeState) {
    this.#state = state;
    this.change({});
  }

  get state(): EpisodeState {
    return this.#state;
  }

  get view(): EpisodeView {
    return this.#state.view;
  }

  get record(): EpisodeRecord {
    const { view, segments, agent, promptId, briefingId } = this.#state;
    return { view, segments, agent, promptId, briefingId };
  }

  get path(): Path {
    return { segments: this.#state.segments, length: this.view.nextIndex };
  }

  /** What is left of the agent's time: that of its commands, and of its thinking if it has a policy. */
  get budgetMs(): number {
    const { view } = this;
    const { timeoutMs = 1000 * rlLimits.seconds } = planAt(this.#state.plan, subtaskIndexOf(view)).agent;
    return timeoutMs - (view.timings.agentMs - presentStartOf(view).fromAgentMs);
  }

  /** The option counts anew in each subtask. */
  get maxSteps(): number {
    const { maxSteps = followsPolicy(this.view) ? 100 : rlLimits.steps } = this.#state.options;
    return Math.min(rlLimits.steps, presentStartOf(this.view).fromStep + maxSteps);
  }

  /** Why no further step may be taken, if none may. */
  get limit(): Outcome | undefined {
    const { storedBytes, view } = this.#state;
    if (this.budgetMs <= 0) return 'agent_timeout';
    return view.nextIndex >= this.maxSteps || storedBytes >= rlLimits.trajectoryBytes ? 'truncated' : undefined;
  }

  /** How often its guest has gone down or hung by itself. */
  get falls(): number {
    return this.#state.falls ?? 0;
  }

  /** For a caller who is not where the episode is. */
  wrongPosition(cause: string): CoppiceError {
    const { generation, nextIndex } = this.view;
    return new CoppiceError('WrongPosition', `${cause}. Go on from index ${nextIndex} in generation ${generation}`);
  }

  /** Changes anything but the view's `state`. */
  change(change: StateChange, viewChange: ViewChange = {}): void {
    this.#publish(change, viewChange);
  }

  /** Makes one of the transitions in domain/rl/episode-states.ts. */
  apply(event: EpisodeEvent, change: StateChange = {}, viewChange: ViewChange = {}): void {
    this.#publish(change, { ...viewChange, state: stateAfter(episodeLifecycle, event, this.view.state) });
  }

  #publish(change: StateChange, viewChange: Partial<EpisodeView>): void {
    const state = { ...this.#state, ...change };
    const checkpoints = [...new Set(state.checkpoints.map(({ step }) => step))];
    this.#state = { ...state, view: { ...state.view, ...viewChange, checkpoints } };
    const { view, ...rest } = this.record;
    // The rest of the record seldom changes, and can be large.
    const lasting = JSON.stringify(rest);
    upsertMemo({ view, ...(lasting !== this.#shown && { lasting: rest }) });
    this.#shown = lasting;
    setCurrentDetails(`**${view.state}** after ${view.nextIndex} step(s), generation ${view.generation}`);
  }

  /** The timings with some time added to one of them. */
  spent(name: keyof Timings, ms: number): Pick<EpisodeView, 'timings'> {
    return { timings: { ...this.view.timings, [name]: this.view.timings[name] + ms } };
  }
}
