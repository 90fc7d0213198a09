import {
  CancellationScope,
  ChildWorkflowCancellationType,
  condition,
  ContinueAsNew,
  defineSignal,
  defineUpdate,
  getExternalWorkflowHandle,
  makeContinueAsNewFunc,
  ParentClosePolicy,
  patched,
  setCurrentDetails,
  setHandler,
  startChild,
  upsertMemo,
  workflowInfo,
} from '@temporalio/workflow';
import { ignore } from '../../domain/async.js';
import { dayMs } from '../../domain/templates/limits.js';
import { problemOf } from '../../domain/errors.js';
import type { BuildJob } from '../../domain/rl/build-queue.js';
import { shortMessage } from '../../domain/rl/excerpts.js';
import type { BuildTaskInput, EpisodeInput, Report } from '../../domain/rl/messages.js';
import { firstRolloutView, withEveryCounter } from '../../domain/rl/rollout-view.js';
import type { RolloutPlan, RolloutView } from '../../domain/rl/rollout.js';
import { firstSchedule, type Job, Schedule, type ScheduleState } from '../../domain/rl/schedule.js';
import { toFailure } from '../shared/failures.js';
import { control } from '../shared/rl-activities.js';
import type { PrepareInput } from '../episode/workflow.js';
import { nowInIso } from '../episode/ledger.js';
import { idInWorkflowId, isRunTooLong } from '../shared/runs.js';

/** An episode's input can be 200 KiB, and one workflow task may carry 4 MiB. */
const startsPerTask = 16;
const groupsPerCall = 32;
/** How soon a child is missed that ended without a word, as a terminated one does. */
const auditEveryMs = 60_000;

const endsWithCause = (): boolean => patched('end-with-cause');

type DesiredState = 'running' | 'paused' | 'cancelling';

interface Carried {
  readonly view: RolloutView;
  readonly schedule?: ScheduleState;
  /** What its children were last told. */
  readonly told: DesiredState;
  readonly rewards: { sum: number; count: number };
  /** When the recipes of its builds were last saved from expiring. */
  readonly recipesKeptAt?: number;
  /** A busy rollout's runs are shorter than the time between audits. */
  readonly auditAt?: number;
}

export type RolloutInput = RolloutPlan & { readonly carried?: Carried };

class Rollout {
  readonly #schedule: Schedule;
  readonly #rewards: Carried['rewards'];
  #view: RolloutView;
  #told: DesiredState;
  #recipesKeptAt: number;
  #auditAt: number;
  #starting: Promise<unknown> = Promise.resolve();

  constructor(
    readonly plan: RolloutPlan,
    carried: Carried,
    private readonly inbox: { wish: DesiredState; readonly reports: Report[] },
  ) {
    this.#schedule = new Schedule(carried.view.rolloutId, plan, carried.schedule);
    this.#view = withEveryCounter(carried.view);
    this.#told = carried.told;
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
      told: this.#told,
      rewards: this.#rewards,
      recipesKeptAt: this.#recipesKeptAt,
      auditAt: this.#auditAt,
    };
  }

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
      building: change.endedAt ? 0 : this.#schedule.builds.unbuilt.reduce((sum, groups) => sum + groups.length, 0),
    };
    const view = { ...this.#view, state: this.inbox.wish, ...change, progress };
    const shown = workflowInfo().memo?.view as RolloutView | undefined;
    if (shown && JSON.stringify(view) === JSON.stringify(withEveryCounter(shown))) return;
    upsertMemo({ view: (this.#view = view) });
    setCurrentDetails(`**${view.state}**: ${progress.finished} of ${progress.total} episodes`);
  }

  #start({ workflowId, group, member }: Job): Promise<void> {
    const { rolloutId } = this.#view;
    const taskId = this.plan.tasks[group] ?? '';
    const preparedId = this.#schedule.preparedId(group);
    const input: PrepareInput | EpisodeInput =
      member === undefined
        ? { rolloutId, taskId, preparedId }
        : {
            reset: { ...this.plan.episode, task: taskId },
            rollout: { rolloutId, policy: this.plan.policy, preparedId },
          };
    return member === undefined
      ? this.#startChild('prepareTask', workflowId, input, `Set-up of group ${group}`)
      : this.#startChild('episode', workflowId, input, `Episode ${member} of group ${group}`);
  }

  #startBuilds({ workflowId, groups: [group = 0], attempt }: BuildJob): Promise<void> {
    const input: BuildTaskInput = { rolloutId: this.#view.rolloutId, taskId: this.plan.tasks[group] ?? '', attempt };
    return this.#startChild('buildTask', workflowId, input, `Builds of group ${group}`);
  }

  async #startChild(type: string, workflowId: string, input: object, staticSummary: string): Promise<void> {
    await startChild<(input: unknown) => Promise<void>>(type, {
      workflowId,
      args: [input],
      staticSummary,
      workflowTaskTimeout: workflowInfo().taskTimeoutMs,
      parentClosePolicy: ParentClosePolicy.ABANDON,
      cancellationType: ChildWorkflowCancellationType.ABANDON,
    }).catch((error: unknown) =>
      this.inbox.reports.push({ workflowId, error: problemOf(error).message, mayRetry: true }),
    );
  }

  async #tell(wish: DesiredState): Promise<void> {
    this.#told = wish;
    const telling = this.#schedule.children.map(async ({ workflowId, member }) => {
      const child = getExternalWorkflowHandle(workflowId);
      if (wish === 'cancelling') await child.cancel();
      else if (member !== undefined) await child.signal('hold', wish === 'paused');
    });
    // One that has just ended cannot be told.
    await Promise.all(telling.map((told) => told.catch(ignore)));
  }

  /** Returns whether there was anything to publish. */
  async #publish(evenIfShort: boolean): Promise<boolean> {
    const groups = this.#schedule.takeFinished(groupsPerCall, evenIfShort);
    if (groups.length === 0) return false;
    const results = await control.publishGroups(this.#view.rolloutId, this.#view.progress.groupsFinished, groups);
    const { progress } = this.#view;
    const outcomes = { ...progress.outcomes };
    for (const { outcome, reward } of results) {
      outcomes[outcome]++;
      this.#rewards.sum += reward ?? 0;
      this.#rewards.count += Number(reward !== null);
    }
    const { sum, count } = this.#rewards;
    const counts = {
      finished: progress.finished + results.length,
      groupsFinished: progress.groupsFinished + groups.length,
    };
    this.show({ progress: { ...progress, ...counts, outcomes, meanReward: count > 0 ? sum / count : null } });
    return true;
  }

  async #audit(): Promise<void> {
    const closed = await control.findClosed(this.#schedule.children.map(({ workflowId }) => workflowId));
    // A child reports before it closes, so its own report, if it made one, is ahead of this.
    for (const workflowId of closed) {
      this.inbox.reports.push({ workflowId, error: 'Its workflow was terminated', mayRetry: true });
    }
    this.#auditAt = Date.now() + auditEveryMs;
    await this.#keepRecipes();
  }

  /** A large or paused rollout outlasts the time for which unused recipes and uploads are kept. */
  async #keepRecipes(): Promise<void> {
    const { unbuilt } = this.#schedule.builds;
    if (unbuilt.length === 0 || Date.now() - this.#recipesKeptAt < dayMs) return;
    await control.keepRecipes(unbuilt.map(([group = 0]) => this.plan.tasks[group] ?? ''));
    this.#recipesKeptAt = Date.now();
  }

  /** Its children would run on with nobody to hear them. Each frees its own sandboxes once it is cancelled. */
  async abandon(ending: Pick<RolloutView, 'state' | 'error' | 'endedAt'>): Promise<void> {
    await this.#starting;
    await this.#tell('cancelling');
    this.show(ending);
  }

  /** Returns whether the rollout is over, and not merely this run. */
  async run(): Promise<boolean> {
    const { inbox } = this;
    const schedule = this.#schedule;
    for (;;) {
      for (const report of inbox.reports.splice(0)) schedule.note(report, this.#told === 'cancelling');
      const isStopped = this.#told === 'cancelling' && schedule.children.length === 0;
      if (isRunTooLong()) return false;
      if (inbox.wish !== this.#told) {
        await this.#tell(inbox.wish);
        continue;
      }
      if (Date.now() >= this.#auditAt && patched('audit-when-busy')) {
        await this.#audit();
        continue;
      }
      const jobs = inbox.wish === 'running' ? schedule.take(startsPerTask) : [];
      const builds = inbox.wish === 'running' ? schedule.builds.take(startsPerTask) : [];
      this.show();
      const publishing = this.#publish(isStopped);
      const starts = [...jobs.map((job) => this.#start(job)), ...builds.map((job) => this.#startBuilds(job))];
      this.#starting = Promise.allSettled(starts);
      const [hasPublished] = await Promise.all([publishing, ...starts]);
      if (hasPublished || jobs.length > 0 || builds.length > 0) continue;
      if (isStopped || schedule.isFinished) return true;
      const hasNews = (): boolean => inbox.reports.length > 0 || inbox.wish !== this.#told;
      if (!hasNews() && !(await condition(hasNews, Math.max(1, this.#auditAt - Date.now())))) await this.#audit();
    }
  }
}

async function begin(rolloutId: string, given: unknown): Promise<{ plan: RolloutPlan; carried: Carried }> {
  const { unbuilt = [], ...plan } = await control.checkRollout(given);
  const schedule = firstSchedule(plan.tasks.length, unbuilt.length > 0 && patched('deferred-builds') ? unbuilt : []);
  const view = firstRolloutView(rolloutId, plan);
  return { plan, carried: { view, schedule, told: 'running', rewards: { sum: 0, count: 0 } } };
}

/** Tasks × group size episodes, a bounded number at a time. Its id must be `rollout-` and then letters and digits. */
export function rollout(input: RolloutInput): Promise<RolloutView> {
  // Spread, since a caller may have sent nothing.
  const { carried, ...given } = { ...input };
  const inbox = { wish: (carried?.view.state ?? 'running') as DesiredState, reports: [] as Report[] };
  let entity: Rollout | undefined;
  const wish = (next: DesiredState) => (): void => {
    if (inbox.wish !== 'cancelling') inbox.wish = next;
    if (!entity?.view.endedAt) entity?.show();
  };
  setHandler(defineUpdate('pause'), wish('paused'));
  setHandler(defineUpdate('resume'), wish('running'));
  setHandler(defineUpdate('cancel'), wish('cancelling'));
  setHandler(defineSignal<[Report]>('report'), (report) => void inbox.reports.push(report));
  CancellationScope.current().cancelRequested.catch(wish('cancelling'));

  async function live(rolloutId: string): Promise<RolloutView> {
    const first = carried ? { plan: given, carried } : await begin(rolloutId, given);
    entity = new Rollout(first.plan, first.carried, inbox);
    if (!carried) await control.recordRollout(entity.view);
    const isOver = await entity.run();
    entity.show();
    if (!isOver) {
      return makeContinueAsNewFunc<typeof rollout>({ memo: workflowInfo().memo })({
        ...entity.plan,
        carried: entity.carried,
      });
    }
    const { finished, total } = entity.view.progress;
    entity.show({ state: finished === total ? 'completed' : 'cancelled', endedAt: nowInIso() });
    await (endsWithCause() ? control.recordRolloutEnd(entity.view) : control.recordRollout(entity.view));
    return entity.view;
  }

  async function fail(rolloutId: string, cause: unknown): Promise<void> {
    const ending = { state: 'failed', error: shortMessage(problemOf(cause).message), endedAt: nowInIso() } as const;
    if (entity) {
      await entity.abandon(ending);
      return control.recordRolloutEnd(entity.view);
    }
    // The API shows and lists a rollout before its workflow has looked at the tasks.
    const shown = workflowInfo().memo?.view as RolloutView | undefined;
    if (!shown) return;
    const view = { ...shown, ...ending, rolloutId };
    upsertMemo({ view });
    await control.recordRolloutEnd(view);
  }

  return CancellationScope.nonCancellable(async () => {
    let rolloutId: string | undefined;
    try {
      rolloutId = idInWorkflowId('rollout');
      return await live(rolloutId);
    } catch (error) {
      if (error instanceof ContinueAsNew) throw error;
      if (rolloutId !== undefined && endsWithCause()) await fail(rolloutId, error);
      throw toFailure(error);
    }
  });
}
