import {
  condition,
  getExternalWorkflowHandle,
  setCurrentDetails,
  setHandler,
  startChild,
  upsertMemo,
  workflowInfo,
} from '@temporalio/workflow';
import { ignore } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import type { RolloutUpdateName, WindowCounters, WindowNews } from '../../domain/rl/rollout-messages.js';
import { withPublished } from '../../domain/rl/rollout-view.js';
import type { RolloutPlan, RolloutView } from '../../domain/rl/rollout.js';
import { lanesOf, type RolloutSize, windowOf } from '../../domain/rl/windows.js';
import { dayMs } from '../../domain/templates/limits.js';
import { windowWorkflowId } from '../../domain/temporal/names.js';
import { rlControl } from '../shared/activity-options.js';
import { ignoreIfAlreadyStarted, outlivesParent } from '../shared/children.js';
import { isRunTooLong } from '../shared/runs.js';
import { orderSignal, publishedSignal, windowNewsSignal } from '../shared/signals.js';
import type { DesiredState, Inbox } from './inbox.js';
import { auditEveryMs, type Carried } from './rollout.js';
import type { rolloutWindow } from './window.js';

export interface WindowsState {
  /** Not started yet, each the next of its lane. */
  readonly waiting: number[];
  readonly open: Record<number, WindowCounters>;
  /** At most one for each window. */
  readonly unpublished: WindowNews[];
  /** By window, how many groups it has handed up. Temporal may deliver a signal to two runs. */
  readonly heard: Record<number, number>;
  retriesOfEnded: number;
}

const noCounters: WindowCounters = { running: 0, settingUp: 0, awaitingGroup: 0, building: 0, retries: 0 };
const updateFor: Record<DesiredState, RolloutUpdateName> = { running: 'resume', paused: 'pause', cancelling: 'cancel' };

/** Keeps what the tasks of a rollout's later windows need from expiring. */
export const keepRecipes = (rolloutId: string): Promise<void> => rlControl.keepRecipesOf(rolloutId);

/** The loop of a rollout that is cut into windows. It starts them, passes orders on, and publishes their groups in one order. */
export class Windows {
  /** Its windows have them. */
  readonly underWay = [];
  readonly #size: RolloutSize;
  readonly #state: WindowsState;
  readonly #rewards: Carried['rewards'];
  #view: RolloutView;
  #told: { readonly desired: DesiredState; readonly weights?: string };
  #auditAt: number;
  #recipesKeptAt: number;

  /** The plan lacks its tasks, which are in the store. */
  constructor(
    readonly plan: RolloutPlan,
    carried: Carried,
    private readonly inbox: Inbox,
  ) {
    this.#view = carried.view;
    this.#size = { ...plan, taskCount: carried.view.taskCount };
    const lanes = [...Array(lanesOf(this.#size)).keys()];
    this.#state = carried.windows ?? { waiting: lanes, open: {}, unpublished: [], heard: {}, retriesOfEnded: 0 };
    this.#rewards = carried.rewards;
    this.#told = { desired: carried.told, weights: carried.toldWeights };
    this.#auditAt = carried.auditAt ?? Date.now() + auditEveryMs;
    this.#recipesKeptAt = carried.recipesKeptAt ?? 0;
    setHandler(windowNewsSignal, (news) => {
      if (news.window in this.#state.open) this.#state.open[news.window] = news.counters;
      const { heard, unpublished } = this.#state;
      if (news.groups && news.groupsBefore === (heard[news.window] ?? 0)) {
        heard[news.window] = news.groupsBefore + news.groups.length;
        unpublished.push(news);
      } else if (!this.#view.endedAt) this.show();
    });
  }

  get view(): RolloutView {
    return this.#view;
  }

  get carried(): Carried {
    const { desired: told, weights: toldWeights } = this.#told;
    const times = { auditAt: this.#auditAt, recipesKeptAt: this.#recipesKeptAt };
    return { view: this.#view, windows: this.#state, told, toldWeights, rewards: this.#rewards, ...times };
  }

  get #open(): number[] {
    return Object.keys(this.#state.open).map(Number);
  }

  get openIds(): string[] {
    return this.#open.map((window) => this.#idOf(window));
  }

  #idOf(window: number): string {
    return windowWorkflowId(this.#view.rolloutId, window);
  }

  get #hasNewOrder(): boolean {
    return this.inbox.desired !== this.#told.desired || this.inbox.weightsVersion !== this.#told.weights;
  }

  async run(): Promise<'over' | 'run too long'> {
    const { inbox } = this;
    const { waiting, unpublished } = this.#state;
    for (;;) {
      for (const { workflowId, error } of inbox.takeReports()) this.#noteEnd(workflowId, error);
      this.show();
      if (isRunTooLong('rollout')) return 'run too long';
      if (this.#hasNewOrder) await this.#tell(inbox.desired);
      else if (Date.now() >= this.#auditAt) await this.#audit();
      else if (inbox.desired === 'running' && waiting.length > 0) await this.#startWaiting();
      else if (unpublished.length > 0) await this.#publish();
      else if (this.#open.length === 0 && (waiting.length === 0 || inbox.desired === 'cancelling')) return this.#end();
      else {
        const hasNews = (): boolean =>
          inbox.hasReports || unpublished.length > 0 || this.#hasNewOrder || isRunTooLong('rollout');
        await condition(hasNews, Math.max(1, this.#auditAt - Date.now()));
      }
    }
  }

  #end(): 'over' {
    const { finished, total } = this.#view.progress;
    if (finished === total || this.inbox.desired === 'cancelling') return 'over';
    throw new CoppiceError('WrongState', 'One of its windows was cancelled');
  }

  #noteEnd(workflowId: string, error: string | undefined): void {
    const window = this.#open.find((each) => this.#idOf(each) === workflowId);
    if (window === undefined) return;
    this.#state.retriesOfEnded += this.#state.open[window]?.retries ?? 0;
    Reflect.deleteProperty(this.#state.open, window);
    if (error !== undefined) throw new CoppiceError('WrongState', `${workflowId} failed: ${error}`);
    const next = window + lanesOf(this.#size);
    if (windowOf(this.#size, next)) this.#state.waiting.push(next);
  }

  show(change: Partial<RolloutView> = {}): void {
    const open = Object.values(this.#state.open);
    const sum = (name: keyof WindowCounters): number => open.reduce((total, counters) => total + counters[name], 0);
    const live = change.endedAt
      ? noCounters
      : {
          running: sum('running'),
          settingUp: sum('settingUp'),
          awaitingGroup: sum('awaitingGroup'),
          building: sum('building'),
        };
    const progress = {
      ...this.#view.progress,
      ...change.progress,
      ...live,
      retries: this.#state.retriesOfEnded + sum('retries'),
    };
    const { desired: state, weightsVersion = this.#view.weightsVersion, warning } = this.inbox;
    const view = { ...this.#view, state, weightsVersion, warning, ...change, progress };
    if (workflowInfo().memo?.view && JSON.stringify(view) === JSON.stringify(this.#view)) return;
    this.#view = view;
    upsertMemo({ view });
    setCurrentDetails(
      `**${view.state}**: ${progress.finished} of ${progress.total} episodes, in ${open.length} window(s)`,
    );
  }

  async abandon(ending: Pick<RolloutView, 'state' | 'error' | 'endedAt'>): Promise<void> {
    await this.#tell('cancelling');
    this.show(ending);
  }

  async #tell(desired: DesiredState): Promise<void> {
    const { weightsVersion } = this.inbox;
    this.#told = { desired, weights: weightsVersion };
    const order = { update: updateFor[desired], weightsVersion };
    // One that has just ended cannot be told.
    await Promise.all(this.openIds.map((id) => getExternalWorkflowHandle(id).signal(orderSignal, order).catch(ignore)));
  }

  async #startWaiting(): Promise<void> {
    const starts = this.#state.waiting.splice(0).map((window) => {
      this.#state.open[window] = noCounters;
      return startChild<typeof rolloutWindow>('rolloutWindow', {
        ...outlivesParent,
        workflowId: this.#idOf(window),
        args: [{ rolloutId: this.#view.rolloutId, window, weightsVersion: this.#told.weights }],
        workflowTaskTimeout: workflowInfo().taskTimeoutMs,
      });
    });
    await Promise.all(starts);
  }

  async #publish(): Promise<void> {
    const batches = this.#state.unpublished.splice(0);
    const groups = batches.flatMap((batch) => batch.groups ?? []);
    const results = await rlControl.publishGroups(this.#view.rolloutId, this.#view.progress.groupsFinished, groups);
    this.show({ progress: withPublished(this.#view.progress, this.#rewards, groups.length, results) });
    const answers = batches.map(({ window, groupsBefore, groups: own = [] }) => {
      const count = own.reduce((sum, { members }) => sum + members.length, 0);
      return getExternalWorkflowHandle(this.#idOf(window))
        .signal(publishedSignal, { groupsBefore, results: results.splice(0, count) })
        .catch(ignore);
    });
    await Promise.all(answers);
  }

  async #audit(): Promise<void> {
    // A window reports before it closes, so its own report, if it made one, is ahead of this.
    for (const workflowId of await rlControl.findClosed(this.openIds)) {
      this.inbox.addReport({ workflowId, error: 'Its workflow was terminated' });
    }
    this.#auditAt = Date.now() + auditEveryMs;
    // A window keeps its own recipes, once it has begun.
    const isBehind = (window: number): boolean => windowOf(this.#size, window + lanesOf(this.#size)) !== undefined;
    const hasLaterWindows = this.#state.waiting.length > 0 || this.#open.some(isBehind);
    if (!hasLaterWindows || Date.now() - this.#recipesKeptAt < dayMs) return;
    // It reads every task, which must not hold the loop up, nor begin anew with each run.
    await startChild<typeof keepRecipes>('keepRecipes', {
      ...outlivesParent,
      workflowId: `recipes-${this.#view.rolloutId}`,
      args: [this.#view.rolloutId],
    }).catch(ignoreIfAlreadyStarted);
    this.#recipesKeptAt = Date.now();
  }
}
