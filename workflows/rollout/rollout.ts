import { condition, patched, setCurrentDetails, upsertMemo, workflowInfo } from '@temporalio/workflow';
import type { FinishedGroup, GroupUnderWay, Published } from '../../domain/rl/rollout-messages.js';
import { type Rewards, withEveryCounter, withPublished } from '../../domain/rl/rollout-view.js';
import type { RolloutPlan, RolloutView } from '../../domain/rl/rollout.js';
import { Schedule, type ScheduleState } from '../../domain/rl/schedule.js';
import type { Numbering } from '../../domain/rl/windows.js';
import { dayMs } from '../../domain/templates/limits.js';
import { rlControl } from '../shared/activity-options.js';
import { isRunTooLong } from '../shared/runs.js';
import { Children } from './children.js';
import type { DesiredState, Inbox } from './inbox.js';
import type { WindowsState } from './windows.js';

/** An episode's input can be 200 KiB, and one workflow task may carry 4 MiB. */
const startsPerTask = 16;
export const groupsPerCall = 32;
/** How soon a child is missed that ended without a word, as a terminated one does. */
export const auditEveryMs = 60_000;

/** What a run hands to the next, besides the plan. Results are not here: they go from the episodes to the store. */
export interface Carried {
  readonly view: RolloutView;
  readonly schedule?: ScheduleState;
  /** In place of a schedule. */
  readonly windows?: WindowsState;
  /** What its children were last told. */
  readonly told: DesiredState;
  readonly toldWeights?: string;
  readonly rewards: Rewards;
  /** When the recipes of its builds were last saved from expiring. */
  readonly recipesKeptAt?: number;
  /** A busy rollout's runs are shorter than the time between audits. */
  readonly auditAt?: number;
}

export const firstCarried = (view: RolloutView, schedule?: ScheduleState): Carried => ({
  view,
  schedule,
  told: 'running',
  rewards: { sum: 0, count: 0 },
});

/** What makes the loop that of a window, whose rollout publishes for it. */
export interface AsWindow {
  readonly numbering: Numbering;
  readonly groupsPerCall: number;
  publish(groups: readonly FinishedGroup[]): Promise<readonly Published[]>;
  /** Fails if that has been terminated. */
  requireRollout(): Promise<void>;
}

export const shownView = (): RolloutView | undefined => workflowInfo().memo?.view as RolloutView | undefined;

/** A rollout's loop: it hears its children's reports, starts what the schedule allows, and publishes finished groups. */
export class Rollout {
  readonly #schedule: Schedule;
  readonly #children: Children;
  readonly #rewards: Carried['rewards'];
  #view: RolloutView;
  #childrenWereTold: DesiredState;
  #toldWeights: string | undefined;
  #recipesKeptAt: number;
  #auditAt: number;
  /** Those that were under way when the publishing in progress began. */
  #beforePublishing: readonly GroupUnderWay[] | undefined;
  #starting: Promise<unknown> = Promise.resolve();

  constructor(
    readonly plan: RolloutPlan,
    carried: Carried,
    private readonly inbox: Inbox,
    private readonly window?: AsWindow,
  ) {
    const { rolloutId } = carried.view;
    this.#schedule = new Schedule(rolloutId, { ...plan, numbering: window?.numbering }, carried.schedule);
    this.#children = new Children(rolloutId, plan, this.#schedule, inbox);
    this.#view = withEveryCounter(carried.view);
    this.#childrenWereTold = carried.told;
    this.#toldWeights = carried.toldWeights;
    this.#rewards = carried.rewards;
    this.#recipesKeptAt = carried.recipesKeptAt ?? Date.now();
    this.#auditAt = carried.auditAt ?? Date.now() + auditEveryMs;
  }

  get view(): RolloutView {
    return this.#view;
  }

  get carried(): Carried {
    return {
      view: this.#view,
      schedule: this.#schedule.state,
      told: this.#childrenWereTold,
      toldWeights: this.#toldWeights,
      rewards: this.#rewards,
      recipesKeptAt: this.#recipesKeptAt,
      auditAt: this.#auditAt,
    };
  }

  get underWay(): readonly GroupUnderWay[] {
    return this.#beforePublishing ?? this.#schedule.underWay;
  }

  get #hasNewWeights(): boolean {
    const { weightsVersion } = this.inbox;
    return weightsVersion !== undefined && weightsVersion !== this.#toldWeights;
  }

  async run(): Promise<'over' | 'run too long'> {
    const { inbox } = this;
    const schedule = this.#schedule;
    for (;;) {
      const isCancelling = this.#childrenWereTold === 'cancelling';
      for (const report of inbox.takeReports()) schedule.note(report, isCancelling);
      const isStopped = isCancelling && schedule.children.length === 0;
      if (isRunTooLong('rollout')) return 'run too long';
      // Ahead of the resume that brought it, so that no turn is recorded with the version before.
      if (inbox.weightsVersion !== undefined && this.#hasNewWeights) {
        this.#toldWeights = inbox.weightsVersion;
        await this.#children.tellWeights(inbox.weightsVersion);
        continue;
      }
      if (inbox.desired !== this.#childrenWereTold) {
        await this.#tell(inbox.desired);
        continue;
      }
      if (Date.now() >= this.#auditAt && patched('audit-when-busy')) {
        await this.#audit();
        continue;
      }

      const jobs = inbox.desired === 'running' ? schedule.take(startsPerTask) : [];
      const builds = inbox.desired === 'running' ? schedule.builds.take(startsPerTask) : [];
      this.show();
      const publishing = this.#publish(isStopped);
      const starts = [
        ...jobs.map((job) => this.#children.startJob(job)),
        ...builds.map((job) => this.#children.startBuilds(job)),
      ];
      this.#starting = Promise.allSettled(starts);
      const [hasPublished] = await Promise.all([publishing, ...starts]);
      if (hasPublished || starts.length > 0) continue;
      if (isStopped || schedule.isFinished) return 'over';

      const hasNews = (): boolean =>
        inbox.hasReports || this.#hasNewWeights || inbox.desired !== this.#childrenWereTold;
      if (hasNews()) continue;
      const hasHeard = await condition(hasNews, Math.max(1, this.#auditAt - Date.now()));
      if (!hasHeard) await this.#audit();
    }
  }

  /** Brings the view up to date, and puts it in the memo if it has changed. */
  show(change: Partial<RolloutView> = {}): void {
    const { retries } = this.#schedule.state;
    const running = change.endedAt ? [] : this.#schedule.state.running;
    const settingUp = running.filter(({ member }) => member === undefined).length;
    const progress = {
      ...this.#view.progress,
      ...change.progress,
      retries,
      settingUp,
      running: running.length - settingUp,
      awaitingGroup: this.#countAwaiting(change),
      building: change.endedAt ? 0 : this.#schedule.builds.unbuilt.reduce((sum, groups) => sum + groups.length, 0),
    };
    const { desired: state, weightsVersion = this.#view.weightsVersion, warning } = this.inbox;
    const view = { ...this.#view, state, weightsVersion, warning, ...change, progress };
    const shown = shownView();
    if (shown && JSON.stringify(view) === JSON.stringify(withEveryCounter(shown))) return;
    this.#view = view;
    upsertMemo({ view });
    setCurrentDetails(`**${view.state}**: ${progress.finished} of ${progress.total} episodes`);
  }

  /** Absent in a run of an earlier release, which showed no change when one episode took another's place. */
  #countAwaiting({ endedAt }: Partial<RolloutView>): number | undefined {
    if (!patched('count-each-episode')) return undefined;
    return endedAt ? 0 : this.underWay.reduce((sum, { ended }) => sum + ended.length, 0);
  }

  /** Its children would run on with nobody to hear them. Each frees its own sandboxes once it is cancelled. */
  async abandon(ending: Pick<RolloutView, 'state' | 'error' | 'endedAt'>): Promise<void> {
    await this.#starting;
    await this.#tell('cancelling');
    this.show(ending);
  }

  #tell(desired: DesiredState): Promise<void> {
    this.#childrenWereTold = desired;
    return this.#children.tell(desired);
  }

  /** Returns whether there was anything to publish. */
  async #publish(evenIfShort: boolean): Promise<boolean> {
    const before = this.#schedule.underWay;
    const groups = this.#schedule.takeFinished(this.window?.groupsPerCall ?? groupsPerCall, evenIfShort);
    if (groups.length === 0) return false;
    this.#beforePublishing = before;
    const { rolloutId, progress } = this.#view;
    const results = await (this.window?.publish(groups) ??
      rlControl.publishGroups(rolloutId, progress.groupsFinished, groups));
    this.#beforePublishing = undefined;
    this.show({ progress: withPublished(this.#view.progress, this.#rewards, groups.length, results) });
    return true;
  }

  async #audit(): Promise<void> {
    // A child reports before it closes, so its own report, if it made one, is ahead of this.
    for (const workflowId of await this.#children.findClosed()) {
      this.inbox.addReport({ workflowId, error: 'Its workflow was terminated', mayRetry: true });
    }
    if (this.window) await this.window.requireRollout();
    this.#auditAt = Date.now() + auditEveryMs;
    await this.#keepRecipes();
  }

  /** A large or paused rollout outlasts the time for which unused recipes and uploads are kept. */
  async #keepRecipes(): Promise<void> {
    const { unbuilt } = this.#schedule.builds;
    if (unbuilt.length === 0 || Date.now() - this.#recipesKeptAt < dayMs) return;
    await rlControl.keepRecipes(unbuilt.map(([group = 0]) => this.plan.tasks[group] ?? ''));
    this.#recipesKeptAt = Date.now();
  }
}
