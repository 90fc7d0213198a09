import { CancellationScope, condition, log, patched, upsertMemo, workflowInfo } from '@temporalio/workflow';
import { Mutex } from 'async-mutex';
import { CoppiceError, hasType, problemOf } from '../../domain/errors.js';
import type { Durability } from '../../domain/fleet/machine.js';
import type { Grade, Outcome } from '../../domain/rl/episode.js';
import { shortMessage } from '../../domain/rl/excerpts.js';
import { rlLimits } from '../../domain/rl/limits.js';
import {
  type ActionSource,
  type EpisodeCheckpoint,
  type EpisodeState,
  metadataKeys,
  type StepDone,
} from '../../domain/rl/messages.js';
import { agentErrorOf, gradeOf, withFinalGrade } from '../../domain/rl/outcomes.js';
import { Hosts } from '../shared/host-calls.js';
import { newOperationId } from '../sandbox/operations.js';
import { control } from '../shared/rl-activities.js';
import { Blame } from './blame.js';
import { blamesAgents, EpisodeSandbox, SandboxLost, isFall, maxFalls, type Owner } from './episode-sandbox.js';
import { EpisodeLedger, nowInIso, stateAt } from './ledger.js';
import { type Finding, gradeCheckpoint, setUpTask } from './phases.js';

const gradingAttempts = 3;
const choreRetryMs = 30_000;
/** The least time between two tries at pausing a sandbox that is in use. */
const inUseRetryMs = 2000;

/** One episode. Operations take turns; a close cuts short the one in progress; chores run between them. */
export class Episode {
  readonly ledger: EpisodeLedger;
  readonly #owner: Owner;
  readonly #mutex = new Mutex();
  #box: EpisodeSandbox | undefined;
  #current: CancellationScope | undefined;
  #ending: Promise<void> | undefined;
  #activeAt = Date.now();
  #choresWaitUntil = 0;
  #mayHaveResumed = false;
  #fatalGrade: Grade | undefined;

  constructor(state: EpisodeState) {
    this.ledger = new EpisodeLedger(state);
    const { episodeId, rolloutId, sandboxId } = state.view;
    const metadata = {
      [metadataKeys.episode]: episodeId,
      ...(rolloutId !== null && { [metadataKeys.rollout]: rolloutId }),
    };
    this.#owner = { plan: state.plan, metadata, lifetimeMs: 1000 * state.options.lifetimeSeconds + 3600_000 };
    this.#box = sandboxId === null ? undefined : new EpisodeSandbox(sandboxId, this.#owner);
  }

  get isEnding(): boolean {
    return this.#ending !== undefined;
  }

  get hasEnded(): boolean {
    return this.ledger.view.endedAt !== null;
  }

  get isBusy(): boolean {
    return this.#mutex.isLocked();
  }

  get mayHaveResumed(): boolean {
    return this.#mayHaveResumed;
  }

  /** Set once the agent has ended the episode by bringing its guest down. */
  get fatalGrade(): Grade | undefined {
    return this.#fatalGrade;
  }

  /** Somebody has resumed the sandbox through its id. */
  noteResume(): void {
    this.#mayHaveResumed = true;
  }

  requireOpen(): void {
    const { episodeId } = this.ledger.view;
    const reason = this.#fatalGrade?.error ?? this.ledger.view.reason;
    if (this.#ending) {
      throw new CoppiceError('WrongState', `Episode ${episodeId} has ended${reason ? `: ${reason}` : ''}`);
    }
  }

  /** `work` finds the episode with a sandbox. If that turns out to be lost, the episode goes back, and the call fails. */
  operate<Value>(generation: number | undefined, work: () => Promise<Value>): Promise<Value> {
    return this.#mutex.runExclusive(async () => {
      this.requireOpen();
      this.#current = new CancellationScope();
      try {
        return await this.#current.run(async () => {
          if (!this.#box) await this.#restore();
          const current = this.ledger.view.generation;
          if ((generation ?? current) !== current) throw this.wrongPosition(`The episode is in generation ${current}`);
          return work().catch(this.#goBackIfLost.bind(this));
        });
      } catch (error) {
        if (this.#current.consideredCancelled) this.requireOpen();
        throw error;
      } finally {
        this.#current = undefined;
        this.#activeAt = Date.now();
      }
    });
  }

  wrongPosition(cause: string): CoppiceError {
    const { generation, nextIndex } = this.ledger.view;
    return new CoppiceError('WrongPosition', `${cause}. Go on from index ${nextIndex} in generation ${generation}`);
  }

  async #goBackIfLost(error: unknown): Promise<never> {
    if (!(error instanceof SandboxLost)) throw error;
    await this.#box?.kill();
    this.#box = undefined;
    if (isFall(error)) await this.#countFall(error.message);
    this.#rewind(this.ledger.state.checkpoints.at(-1), error.message);
    await this.#restore();
    throw this.wrongPosition(`The sandbox was lost. ${error.message}`);
  }

  get #blame(): Blame {
    return new Blame(this.#owner, this.ledger.state.checkpoints[0]);
  }

  get #falls(): number {
    return this.ledger.state.falls ?? 0;
  }

  /** The last fall ends the episode where it is, with the steps that led to it. It closes, so no rollout tries it again. */
  async #countFall(cause: string): Promise<void> {
    const { ledger: journal } = this;
    journal.set({ falls: this.#falls + 1 });
    if (this.#falls < maxFalls) return;
    const { nextIndex } = journal.view;
    let reason = `Its guest went down ${maxFalls} times. ${cause}`;
    try {
      if (nextIndex > 0 && (await this.#blame.brokeGuest())) {
        this.#fatalGrade = agentErrorOf(nextIndex, { error: reason }, journal.state.options.agentErrorReward);
      } else reason = `The task's guest goes down with no agent in it. ${cause}`;
    } catch (error) {
      if (CancellationScope.current().consideredCancelled) throw error;
      reason += ` Whose fault that is cannot be told. ${problemOf(error).message}`;
    }
    void (this.#fatalGrade ? this.end('closed', null, this.#fatalGrade) : this.end('failed', reason));
    throw new CoppiceError('VmFailed', reason);
  }

  #rewind(checkpoint: EpisodeCheckpoint | undefined, cause: string, isNewLoss = true): void {
    const { episodeId, generation } = this.ledger.view;
    if (isNewLoss && generation >= rlLimits.recoveries) {
      const reason = `Its sandbox was lost ${generation + 1} times. ${cause}`;
      void this.end('failed', reason);
      throw new CoppiceError('VmFailed', reason);
    }
    log.warn('an episode goes back', { episodeId, step: checkpoint?.step ?? 0, cause });
    this.ledger.set({
      ...stateAt(this.ledger.state, checkpoint, { episodeId, generation: generation + Number(isNewLoss) }),
      ending: checkpoint?.ending && patched('keep-ending') ? checkpoint.ending : undefined,
    });
  }

  /** Starts a sandbox from the newest checkpoint that still exists, or from a new set-up if none does. */
  async #restore(): Promise<void> {
    const { plan } = this.#owner;
    // Nobody has seen a step of this generation yet, so going further back needs no other.
    for (let setUps = 0; !this.#box;) {
      const box = new EpisodeSandbox(newOperationId(), this.#owner);
      let from = this.ledger.state.checkpoints.at(-1);
      try {
        if (!from) {
          const startedAt = Date.now();
          setUps++;
          from = await setUpTask(this.#owner);
          this.ledger.set({ checkpoints: [from] }, this.ledger.spent('setupMs', Date.now() - startedAt));
        }
        await this.#hold();
        await box.start({ role: 'agent', image: plan.environment.image, from, egress: plan.agent.egress });
        this.#box = box;
        this.ledger.set({}, { state: 'running', sandboxId: box.sandboxId });
      } catch (error) {
        await box.kill();
        if (from && isFall(error)) {
          // Going further back would drop the step that did it.
          await this.#countFall(error.message);
          continue;
        }
        if (!(error instanceof SandboxLost || hasType(error, 'Corrupt')) || setUps >= gradingAttempts) throw error;
        const { checkpoints } = this.ledger.state;
        const earlier = checkpoints.at(-2);
        // A branch that cannot start where it was asked to must say so, as a recovery does.
        const isNews = this.ledger.view.generation === 0 && (earlier?.step ?? 0) < (from?.step ?? 0);
        this.#rewind(earlier, problemOf(error).message, isNews);
      }
    }
  }

  get #running(): EpisodeSandbox {
    if (!this.#box) throw new SandboxLost('The episode has no sandbox');
    return this.#box;
  }

  #hold(): Promise<void> {
    const snapshotIds = this.ledger.state.checkpoints.map(({ snapshot }) => snapshot.snapshotId);
    return control.holdSnapshots(this.ledger.view.episodeId, workflowInfo().workflowId, snapshotIds);
  }

  async step(source: ActionSource, timeoutSeconds?: number): Promise<StepDone> {
    const { ledger: journal } = this;
    const { path, budgetMs } = journal;
    const { stepTimeoutSeconds, outputBytes } = journal.state.options;
    const timeoutMs = Math.min(budgetMs, 1000 * (timeoutSeconds ?? stepTimeoutSeconds));
    const limitMs = Math.min(budgetMs, timeoutMs * ('decision' in source ? 1 : rlLimits.commandsPerStep));
    // The API waits for a step that is under way, and does not send it again.
    upsertMemo({ stepping: true });
    try {
      await this.#running.wake();
      const step = { path, source, timeoutMs, budgetMs, outputBytes, startedAt: Date.now() };
      if (journal.view.state === 'paused') journal.set({}, { state: 'running' });
      const done = await this.#running
        .call(`Step ${path.length}`, 'agent', limitMs, (host, call) => host.runStep({ ...call, ...step }))
        .catch((error: unknown) => this.#keepStepIfFatal(source, error));
      const storedBytes = journal.state.storedBytes + done.storedBytes;
      journal.set({ storedBytes }, { nextIndex: path.length + 1, ...journal.spent('agentMs', done.durationMs) });
      return done;
    } finally {
      upsertMemo({ stepping: null });
    }
  }

  async #keepStepIfFatal(source: ActionSource, error: unknown): Promise<never> {
    const { path, view } = this.ledger;
    if (isFall(error) && this.#falls + 1 >= maxFalls) {
      await control.recordFatalStep(view.taskId, path, source);
      this.ledger.set({}, { nextIndex: path.length + 1 });
    }
    throw error;
  }

  /** A sandbox that the episode paused can be resumed, changed, and even paused again, through its id. */
  async #catchUpWithSandbox(): Promise<void> {
    const { view, checkpoints } = this.ledger.state;
    const last = checkpoints.at(-1);
    if (view.state !== 'paused' || !last || !patched('catch-up')) return;
    if (await control.isPausedAt(this.#running.sandboxId, last.snapshot.snapshotId)) return;
    await this.#running.wake();
    this.ledger.set({}, { state: 'running' });
  }

  /** A sandbox that has stayed paused has not changed since its last. */
  async checkpoint(how: 'pause' | 'checkpoint', requireIdleMs?: number): Promise<EpisodeCheckpoint> {
    if (this.ledger.view.state === 'paused') await this.#catchUpWithSandbox();
    const { checkpoints, storedBytes, ending, view } = this.ledger.state;
    const last = checkpoints.at(-1);
    if (view.state === 'paused' && last) return last;
    const { sandboxId } = this.#running;
    const snapshot = await this.#running.keep(how, requireIdleMs);
    const rootId = last?.rootId ?? sandboxId;
    const { agentMs } = view.timings;
    const taken = { step: view.nextIndex, snapshot, sandboxId, rootId, agentMs, storedBytes, ending };
    // The first stays, so that the set-up never has to run again.
    const kept = [...checkpoints.slice(0, 1), ...checkpoints.slice(1).slice(2 - rlLimits.checkpoints), taken];
    this.ledger.set({ checkpoints: kept }, { state: how === 'pause' ? 'paused' : view.state });
    await this.#hold();
    return taken;
  }

  async awaitLevel({ snapshot: { snapshotId, hostId } }: EpisodeCheckpoint, level: Durability): Promise<void> {
    if (level === 'held') return;
    const hosts = new Hosts(this.#owner.plan.pacing.timeScale);
    await hosts.call({ hostId }, `Wait until ${level}`, (host) => host.awaitSnapshot({ snapshotId, level }));
  }

  async #gradeOf(step: number, ending: Outcome, finding: Finding): Promise<Grade> {
    const { verdict } = finding;
    const { view, options } = this.ledger.state;
    // A caller who drives the episode may have acted through the sandbox's id.
    const mayHaveActed = step > 0 || view.rolloutId === null;
    const isAgents =
      verdict.reward === null && mayHaveActed && blamesAgents() && (await this.#blame.brokeGrading(finding));
    return isAgents ? agentErrorOf(step, verdict, options.agentErrorReward) : gradeOf(step, ending, verdict);
  }

  /** `how` says whether the agent's sandbox runs on meanwhile. */
  async grade(ending: Outcome, how: 'pause' | 'checkpoint'): Promise<Grade> {
    const startedAt = Date.now();
    for (let attempt = 1; ; attempt++) {
      const from = await this.checkpoint(how);
      try {
        const grade = await this.#gradeOf(from.step, ending, await gradeCheckpoint(this.#owner, from));
        this.ledger.set({}, { grade, ...this.ledger.spent('gradeMs', Date.now() - startedAt) });
        return grade;
      } catch (error) {
        if (!(error instanceof SandboxLost)) throw error;
        if (attempt === gradingAttempts) {
          throw new CoppiceError('VmFailed', `The verifier's sandbox was lost ${attempt} times. ${error.message}`);
        }
        // This fails if the agent's sandbox went with it.
        await this.#running.wake();
        this.ledger.set({}, { state: 'running' });
      }
    }
  }

  end(state: 'closed' | 'failed', reason: string | null, grade?: Grade): Promise<void> {
    this.#current?.cancel();
    return (this.#ending ??= CancellationScope.nonCancellable(() =>
      this.#mutex.runExclusive(async () => {
        await this.#box?.kill();
        const { view } = this.ledger;
        const timings = { ...view.timings, totalMs: Date.now() - Date.parse(view.createdAt) };
        const ended = withFinalGrade({
          ...view,
          state,
          reason: reason && shortMessage(reason),
          timings,
          endedAt: nowInIso(),
          grade: grade ?? view.grade,
          checkpoints: [],
        });
        try {
          await control.recordEpisode({ ...this.ledger.record, view: ended });
          this.ledger.set({ checkpoints: [] }, ended);
        } catch (error) {
          if (!patched('end-unrecorded')) throw error;
          const cause = shortMessage(`Its trajectory cannot be stored. ${problemOf(error).message}`);
          this.ledger.set({ checkpoints: [] }, withFinalGrade({ ...ended, state: 'failed', reason: cause }));
        }
      }),
    ));
  }

  #nextChore(): { at: number; what: 'expire' | 'catch up' | 'pause' | 'checkpoint' } {
    const { options, view, checkpoints } = this.ledger.state;
    const expiry = { at: Date.parse(view.createdAt) + 1000 * options.lifetimeSeconds, what: 'expire' } as const;
    const last = checkpoints.at(-1);
    if (this.#mayHaveResumed && !this.isBusy) return { at: 0, what: 'catch up' };
    if (view.state !== 'running' || this.isBusy || !last) return expiry;
    const after = (since: number, seconds: number): number =>
      seconds > 0 ? Math.max(this.#choresWaitUntil, since + 1000 * seconds) : Infinity;
    const chores = [
      expiry,
      { at: after(this.#activeAt, options.idleSeconds), what: 'pause' },
      {
        at: last.step < view.nextIndex ? after(last.snapshot.takenAt, options.checkpointSeconds) : Infinity,
        what: 'checkpoint',
      },
    ] as const;
    return chores.reduce((first, chore) => (chore.at < first.at ? chore : first));
  }

  /** Takes the periodic checkpoint if it is due. For a caller that has its turn, and would leave no gap for it. */
  async checkpointIfDue(): Promise<void> {
    const { options, checkpoints, view } = this.ledger.state;
    const last = checkpoints.at(-1);
    const isDue =
      options.checkpointSeconds > 0 && Date.now() - (last?.snapshot.takenAt ?? 0) >= 1000 * options.checkpointSeconds;
    if (!isDue || last?.step === view.nextIndex) return;
    await this.checkpoint('checkpoint').catch((error: unknown) => {
      if (!hasType(error, 'NoDiskSpace')) throw error;
    });
  }

  async #doChore(what: 'catch up' | 'pause' | 'checkpoint'): Promise<void> {
    if (what === 'catch up') return this.#catchUpWithSandbox();
    await this.checkpoint(what, what === 'pause' ? 1000 * this.ledger.state.options.idleSeconds : undefined);
  }

  /** Pauses the sandbox when it is idle, takes checkpoints, and ends the episode at its time. */
  async doChores(shouldStop: () => boolean): Promise<void> {
    while (!shouldStop()) {
      const { at, what } = this.#nextChore();
      const hasChanged = (): boolean => shouldStop() || (!this.isBusy && this.#nextChore().at !== at);
      if (this.isEnding) await condition(shouldStop);
      else if (at > Date.now()) await condition(hasChanged, Math.ceil(at - Date.now()));
      else if (what === 'expire') {
        await this.end('failed', `It outlived its ${this.ledger.state.options.lifetimeSeconds} s`);
      } else {
        this.#mayHaveResumed = false;
        await this.operate(undefined, () => this.#doChore(what)).catch((error: unknown) => {
          if (CancellationScope.current().consideredCancelled) throw error;
          const isInUse = hasType(error, 'WrongState');
          if (!isInUse) log.warn('a chore failed and will be tried again', { ...problemOf(error) });
          this.#choresWaitUntil = Date.now() + (isInUse ? inUseRetryMs : choreRetryMs);
        });
      }
    }
  }
}
