/** One window of a large rollout (domain/rl/windows.ts). It runs a rollout's loop on its share, and hands finished groups up. */
import {
  CancellationScope,
  condition,
  ContinueAsNew,
  defineQuery,
  getExternalWorkflowHandle,
  makeContinueAsNewFunc,
  setHandler,
  sleep,
  workflowInfo,
} from '@temporalio/workflow';
import { ignore } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import type { FinishedGroup, GroupUnderWay, Published, WindowCounters } from '../../domain/rl/rollout-messages.js';
import { firstRolloutView } from '../../domain/rl/rollout-view.js';
import type { RolloutPlan } from '../../domain/rl/rollout.js';
import { firstSchedule } from '../../domain/rl/schedule.js';
import type { Numbering } from '../../domain/rl/windows.js';
import { rolloutWorkflowId } from '../../domain/temporal/names.js';
import { nowInIso } from '../episode/ledger.js';
import { rlControl } from '../shared/activity-options.js';
import { reasonOf, toFailure } from '../shared/failures.js';
import { orderSignal, publishedSignal, reportSignal, reportToRollout, windowNewsSignal } from '../shared/signals.js';
import { Inbox } from './inbox.js';
import { auditEveryMs, type Carried, firstCarried, groupsPerCall, Rollout } from './rollout.js';

/** Its rollout may have to carry one call's groups of every window into its next run. */
const episodesPerCall = 256;
const newsEveryMs = 2000;

interface Share {
  readonly plan: RolloutPlan;
  readonly numbering: Numbering;
  readonly carried: Carried;
}

export interface WindowInput {
  readonly rolloutId: string;
  readonly window: number;
  readonly weightsVersion?: string;
  /** Of any run but the first. */
  readonly share?: Share;
}

/** A window's line to its rollout. */
class Uplink {
  #published: readonly Published[] | undefined;
  #told = '';
  self: Rollout | undefined;

  constructor(private readonly input: WindowInput) {
    setHandler(publishedSignal, ({ groupsBefore, results }) => {
      if (groupsBefore === this.#groupsBefore) this.#published = results;
    });
  }

  get #groupsBefore(): number | undefined {
    return this.self?.view.progress.groupsFinished;
  }

  get #counters(): WindowCounters {
    const { running = 0, settingUp = 0, awaitingGroup = 0, building = 0, retries = 0 } = this.self?.view.progress ?? {};
    return { running, settingUp, awaitingGroup, building, retries };
  }

  tell(groups?: readonly FinishedGroup[]): Promise<void> {
    const { rolloutId, window } = this.input;
    const counters = this.#counters;
    this.#told = JSON.stringify(counters);
    return getExternalWorkflowHandle(rolloutWorkflowId(rolloutId)).signal(windowNewsSignal, {
      window,
      counters,
      groupsBefore: this.#groupsBefore ?? 0,
      groups,
    });
  }

  async keepTelling(): Promise<never> {
    for (;;) {
      await condition(() => JSON.stringify(this.#counters) !== this.#told);
      await this.tell();
      await sleep(newsEveryMs);
    }
  }

  async publish(groups: readonly FinishedGroup[]): Promise<readonly Published[]> {
    await this.tell(groups);
    while (!(await condition(() => this.#published !== undefined, auditEveryMs))) await this.requireRollout();
    const results = this.#published ?? [];
    this.#published = undefined;
    return results;
  }

  async requireRollout(): Promise<void> {
    const closed = await rlControl.findClosed([rolloutWorkflowId(this.input.rolloutId)]);
    if (closed.length > 0) throw new CoppiceError('WrongState', 'Its rollout has ended');
  }
}

async function firstShare({ rolloutId, window }: WindowInput): Promise<Share> {
  const { plan, numbering, unbuilt } = await rlControl.planWindow(rolloutId, window);
  const schedule = firstSchedule(plan.tasks.length, unbuilt);
  const view = firstRolloutView(rolloutId, plan);
  return { plan, numbering, carried: firstCarried(view, schedule) };
}

export function rolloutWindow(input: WindowInput): Promise<void> {
  const inbox = new Inbox(input.share?.carried.view);
  inbox.weightsVersion ??= input.weightsVersion;
  const uplink = new Uplink(input);
  setHandler(orderSignal, ({ update, weightsVersion }) => {
    inbox.weightsVersion = weightsVersion ?? inbox.weightsVersion;
    inbox.receive(update);
  });
  setHandler(reportSignal, (report) => inbox.addReport(report));
  setHandler(defineQuery<readonly GroupUnderWay[]>('underWay'), () => uplink.self?.underWay ?? []);
  CancellationScope.current().cancelRequested.catch(() => inbox.receive('cancel'));

  return CancellationScope.nonCancellable(async () => {
    try {
      const { plan, numbering, carried } = input.share ?? (await firstShare(input));
      const self = new Rollout(plan, carried, inbox, {
        numbering,
        groupsPerCall: Math.min(groupsPerCall, Math.floor(episodesPerCall / plan.groupSize)),
        publish: (groups) => uplink.publish(groups),
        requireRollout: () => uplink.requireRollout(),
      });
      uplink.self = self;
      uplink.keepTelling().catch(ignore);
      const outcome = await self.run();
      self.show();
      if (outcome === 'run too long') {
        const continueAsNew = makeContinueAsNewFunc<typeof rolloutWindow>({ memo: workflowInfo().memo });
        await continueAsNew({ ...input, share: { plan, numbering, carried: self.carried } });
      }
      await uplink.tell();
      await reportToRollout(input.rolloutId);
    } catch (error) {
      if (error instanceof ContinueAsNew) throw error;
      await uplink.self?.abandon({ state: 'failed', error: reasonOf(error), endedAt: nowInIso() });
      await reportToRollout(input.rolloutId, { error: reasonOf(error) });
      throw toFailure(error);
    }
  });
}
