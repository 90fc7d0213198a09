import { patched } from '@temporalio/workflow';
import { CoppiceError, problemOf } from '../../domain/errors.js';
import { episodeLifecycle } from '../../domain/rl/episode-states.js';
import type { Grade } from '../../domain/rl/episode.js';
import { shortMessage } from '../../domain/rl/excerpts.js';
import { keptUntilOf } from '../../domain/rl/keeping.js';
import { type EpisodeState, metadataKeys } from '../../domain/rl/messages.js';
import { withFinalGrade } from '../../domain/rl/outcomes.js';
import { subtaskIndexOf } from '../../domain/rl/subtasks.js';
import { rlControl } from '../shared/activity-options.js';
import { Entity } from '../shared/entity.js';
import { EpisodeSandbox, ownerAt, SandboxLost, type SandboxOwner } from './episode-sandbox.js';
import { EpisodeLedger, nowInIso } from './ledger.js';
import { goBackIfLost, startSandbox } from './recovery.js';

/** One episode, as its operations see it. It gives each its turn and a sandbox, and ends the episode. */
export class Episode {
  readonly entity: Entity;
  readonly ledger: EpisodeLedger;
  readonly #owner: SandboxOwner;
  /** The agent's. Absent while the episode is `starting`. */
  sandbox: EpisodeSandbox | undefined;
  /** Set once the agent has ended the episode by bringing its guest down. */
  fatalGrade: Grade | undefined;
  /** Somebody has resumed the sandbox through its id, and the chores have yet to look. */
  mayHaveResumed = false;
  /** Its host was taking turns by itself, and has not said how many. */
  mayHaveUncountedSteps = false;
  /** When a caller last used it, or was seen to use its sandbox. Its own chores do not count. */
  lastUsedAt = Date.now();
  #lastTurnAt = Date.now();

  constructor(state: EpisodeState) {
    const { episodeId, rolloutId, sandboxId } = state.view;
    const metadata = {
      [metadataKeys.episode]: episodeId,
      ...(rolloutId !== null && { [metadataKeys.rollout]: rolloutId }),
    };
    this.ledger = new EpisodeLedger(state);
    this.#owner = { plan: state.plan, metadata, lifetimeMs: 1000 * state.options.lifetimeSeconds + 3600_000 };
    this.sandbox = sandboxId === null ? undefined : new EpisodeSandbox(sandboxId, this.owner);
    this.entity = new Entity({
      refusal: () => {
        const reason = this.fatalGrade?.error ?? this.ledger.view.reason;
        return new CoppiceError('WrongState', `Episode ${episodeId} has ended${reason ? `: ${reason}` : ''}`);
      },
      // A call that a close cut short says so, in place of the cancellation.
      onFailure: (_error, wasCutShort) => {
        if (wasCutShort) this.entity.requireOpen();
      },
      afterTurn: () => {
        this.#lastTurnAt = Date.now();
      },
    });
  }

  get state(): EpisodeState {
    return this.ledger.state;
  }

  /** Its plan is that of the subtask under way. */
  get owner(): SandboxOwner {
    return ownerAt(this.#owner, subtaskIndexOf(this.ledger.view));
  }

  get hasEnded(): boolean {
    return this.ledger.view.endedAt !== null;
  }

  get lastTurnAt(): number {
    return this.#lastTurnAt;
  }

  noteResume(): void {
    this.mayHaveResumed = true;
    this.lastUsedAt = Date.now();
  }

  requireSandbox(): EpisodeSandbox {
    if (!this.sandbox) throw new SandboxLost('The episode has no sandbox');
    return this.sandbox;
  }

  /**
   * `work` finds the episode with a sandbox. If that turns out to be lost, the episode goes back, and the call fails.
   * A caller who names the generation that it knows is refused if the episode has gone back since.
   */
  operate<Value>(knownGeneration: number | undefined, work: () => Promise<Value>): Promise<Value> {
    return this.entity.takeTurn(async () => {
      if (!this.sandbox) await startSandbox(this);
      const { generation } = this.ledger.view;
      if (knownGeneration !== undefined && knownGeneration !== generation) {
        throw this.ledger.wrongPosition(`The episode is in generation ${generation}`);
      }
      return work().catch((error: unknown) => goBackIfLost(this, error));
    });
  }

  /** Any turn begins with that. */
  ensureSandbox(): Promise<void> {
    return this.operate(undefined, () => Promise.resolve());
  }

  /** Cuts short the operation in progress, kills the sandbox, and stores the episode's record and any checkpoints to keep. */
  end(event: 'close' | 'fail', reason: string | null, grade?: Grade): Promise<void> {
    return this.entity.end(async () => {
      await this.sandbox?.kill();
      const { ledger } = this;
      if (this.mayHaveUncountedSteps) {
        ledger.change({}, { nextIndex: await rlControl.countSteps(ledger.path).catch(() => ledger.view.nextIndex) });
      }
      const { view } = ledger;
      const unkept = withFinalGrade({
        ...view,
        state: episodeLifecycle.transitions[event].to,
        reason: reason && shortMessage(reason),
        timings: { ...view.timings, totalMs: Date.now() - Date.parse(view.createdAt) },
        endedAt: nowInIso(),
        grade: grade ?? view.grade,
        checkpoints: [],
      });
      const keptUntil = view.checkpoints.length > 0 ? keptUntilOf(ledger.state.options, unkept) : undefined;
      // The patch keeps a worker of an earlier release, which would keep nothing, from going on with this run.
      const isKept = keptUntil !== undefined && patched('keep-checkpoints');
      const ended = isKept ? { ...unkept, keptUntil, checkpoints: view.checkpoints } : unkept;
      try {
        if (isKept) {
          await rlControl.keepEpisode({ ...ledger.state, ending: ledger.state.ending ?? ledger.limit }, keptUntil);
        }
        await rlControl.recordEpisode({ ...ledger.record, view: ended });
        ledger.apply(event, isKept ? {} : { checkpoints: [] }, ended);
      } catch (error) {
        if (!patched('end-unrecorded')) throw error;
        const cause = shortMessage(`Its trajectory cannot be stored. ${problemOf(error).message}`);
        ledger.apply('fail', { checkpoints: [] }, withFinalGrade({ ...unkept, state: 'failed', reason: cause }));
      }
    });
  }
}
