/**
 * The life of one rollout: tasks × group size episodes, a bounded number at a time. Its states are in
 * domain/rl/rollout-states.ts, and its messages in domain/rl/rollout-messages.ts.
 *
 * For each task it starts, as children, `buildTask` if the task's template is not built yet, then `prepareTask`, then a
 * group of `episode`s that fork from that set-up. A tree's episodes start in rounds, with a `growTree` between two.
 * domain/rl/schedule.ts says which comes next, and rollout.ts is the loop. A large rollout leaves that to windows, and
 * its own loop is windows.ts.
 */
import {
  CancellationScope,
  ContinueAsNew,
  defineQuery,
  defineUpdate,
  makeContinueAsNewFunc,
  patched,
  setHandler,
  upsertMemo,
  workflowInfo,
} from '@temporalio/workflow';
import { shortMessage } from '../../domain/rl/excerpts.js';
import { type GroupUnderWay, rolloutUpdates, type RolloutUpdateName } from '../../domain/rl/rollout-messages.js';
import { rolloutLifecycle } from '../../domain/rl/rollout-states.js';
import { firstRolloutView } from '../../domain/rl/rollout-view.js';
import type { RolloutPlan, RolloutView } from '../../domain/rl/rollout.js';
import { firstSchedule } from '../../domain/rl/schedule.js';
import { nowInIso } from '../episode/ledger.js';
import { rlControl } from '../shared/activity-options.js';
import { stateAfter } from '../shared/events.js';
import { reasonOf, toFailure } from '../shared/failures.js';
import { idInWorkflowId } from '../shared/ids.js';
import { reportSignal, warnSignal } from '../shared/signals.js';
import { Inbox } from './inbox.js';
import { type Carried, firstCarried, Rollout, shownView } from './rollout.js';
import { Windows } from './windows.js';

export type RolloutInput = RolloutPlan & { readonly carried?: Carried };

type Loop = Rollout | Windows;

/** A plain Temporal client may send anything. */
type UpdateRequest = { readonly weightsVersion?: unknown } | null;

/** An earlier release's rollout stored no cause when it failed, and left its children running. */
const recordsFailures = (): boolean => patched('end-with-cause');

/** Its id must be `rollout-` and then letters and digits. */
export function rollout(input: RolloutInput): Promise<RolloutView> {
  // Spread, since a caller may have sent nothing.
  const { carried, ...given } = { ...input };
  let self: Loop | undefined;

  // Messages only land in the inbox, and the loop acts on them. So the workflow's own cancellation is a message too.
  const inbox = new Inbox(carried?.view);
  const show = (): void => {
    if (!self?.view.endedAt) self?.show();
  };
  const receive = (update: RolloutUpdateName, request?: UpdateRequest): void => {
    const version = update === 'resume' ? request?.weightsVersion : undefined;
    if (typeof version === 'string' || typeof version === 'number') inbox.weightsVersion = shortMessage(`${version}`);
    inbox.receive(update);
    show();
  };
  for (const update of rolloutUpdates) {
    setHandler(defineUpdate<void, [UpdateRequest?]>(update), (request) => receive(update, request));
  }
  setHandler(warnSignal, (warning) => {
    inbox.warning ??= warning;
    show();
  });
  setHandler(reportSignal, (report) => inbox.addReport(report));
  setHandler(defineQuery<readonly GroupUnderWay[]>('underWay'), () => self?.underWay ?? []);
  setHandler(defineQuery<string[]>('windows'), () => (self instanceof Windows ? self.openIds : []));
  CancellationScope.current().cancelRequested.catch(() => receive('cancel'));

  return CancellationScope.nonCancellable(async () => {
    let rolloutId: string | undefined;
    try {
      rolloutId = idInWorkflowId('rollout');
      const first = carried ? { plan: given, carried } : await begin(rolloutId, given);
      // Only a plan whose tasks are in the store has none.
      self = new (first.plan.tasks.length === 0 ? Windows : Rollout)(first.plan, first.carried, inbox);
      return await live(self, !carried);
    } catch (error) {
      if (error instanceof ContinueAsNew) throw error;
      if (rolloutId !== undefined && recordsFailures()) await fail(rolloutId, self, error);
      throw toFailure(error);
    }
  });
}

async function begin(rolloutId: string, given: unknown): Promise<{ plan: RolloutPlan; carried: Carried }> {
  const { unbuilt = [], ofWindows, ...plan } = await rlControl.checkRollout(given, rolloutId);
  if (ofWindows) return { plan, carried: firstCarried(ofWindows) };
  const deferred = unbuilt.length > 0 && patched('deferred-builds') ? unbuilt : [];
  const schedule = firstSchedule(plan.tasks.length, deferred);
  const view = firstRolloutView(rolloutId, plan);
  return { plan, carried: firstCarried(view, schedule) };
}

async function live(self: Loop, isFirstRun: boolean): Promise<RolloutView> {
  if (isFirstRun) await rlControl.recordRollout(self.view, self instanceof Windows ? undefined : self.plan);
  const outcome = await self.run();
  self.show();
  if (outcome === 'run too long') {
    const continueAsNew = makeContinueAsNewFunc<typeof rollout>({ memo: workflowInfo().memo });
    return continueAsNew({ ...self.plan, carried: self.carried });
  }

  const { state, progress } = self.view;
  const event = progress.finished === progress.total ? 'complete' : 'stop';
  self.show({ state: stateAfter(rolloutLifecycle, event, state), endedAt: nowInIso() });
  await (recordsFailures() ? rlControl.recordRolloutEnd(self.view) : rlControl.recordRollout(self.view));
  return self.view;
}

async function fail(rolloutId: string, self: Loop | undefined, cause: unknown): Promise<void> {
  // The API shows and lists a rollout before its workflow has looked at the tasks.
  const shown = self?.view ?? shownView();
  if (!shown) return;
  const state = stateAfter(rolloutLifecycle, 'fail', shown.state);
  const ending = { state, error: reasonOf(cause), endedAt: nowInIso() };
  if (self) {
    await self.abandon(ending);
    return rlControl.recordRolloutEnd(self.view);
  }
  const view = { ...shown, ...ending, rolloutId };
  upsertMemo({ view });
  await rlControl.recordRolloutEnd(view);
}
