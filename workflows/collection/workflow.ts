/** Deletes from the store what nothing refers to. storage/collection/ does the work, in as many activities as it needs. */
import {
  CancellationScope,
  ContinueAsNew,
  continueAsNew,
  isCancellation,
  log,
  patched,
  sleep,
  workflowInfo,
} from '@temporalio/workflow';
import { ignore } from '../../domain/async.js';
import type { Amount, Collected, Collection } from '../../domain/collection.js';
import { problemOf } from '../../domain/errors.js';
import { maintenance, retriedFor } from '../shared/activity-options.js';
import { events } from '../shared/events.js';
import { maxEventsPerRun } from '../shared/runs.js';
import { fillOnce } from './indexes.js';

/** These three are for the runs of an earlier release, which collect in one activity. */
const markAndSweepMs = 6 * 3600_000;
const longestGraceMs = 24 * 3600_000;
const useWorkersGrace = 'as set';

const isPaged = (): boolean => patched('paged-collection');

async function finish(from: Collection, goOnAsNew: (from: Collection) => Promise<never>): Promise<Collected> {
  let state = from;
  while (state.stage !== undefined) {
    if (workflowInfo().historyLength > maxEventsPerRun.collection) await goOnAsNew(state);
    try {
      if (state.mustWait && state.graceMs > 0) await sleep(Math.ceil(state.graceMs));
      state = await maintenance.advanceCollection(state);
    } catch (error) {
      await CancellationScope.nonCancellable(() => maintenance.dropCollection(from.id)).catch(ignore);
      throw error;
    }
  }
  return state.total;
}

export async function collectGarbage(graceMs: number, from?: Collection): Promise<Collected> {
  if (!isPaged()) return retriedFor(graceMs + markAndSweepMs).collectGarbage(graceMs);
  return finish(from ?? (await maintenance.beginCollection(graceMs, false)), (state) =>
    continueAsNew<typeof collectGarbage>(graceMs, state),
  );
}

/** Counts what a collection would delete if it began now, and deletes nothing. */
export async function countGarbage(from?: Collection): Promise<Collected> {
  return finish(from ?? (await maintenance.beginCollection(0, true)), (state) =>
    continueAsNew<typeof countGarbage>(state),
  );
}

/** Takes the grace that its worker is set to. `graceMs` is for a worker of an earlier release, which has no such setting. */
export async function collectGarbageHourly(graceMs: number, from?: Collection): Promise<never> {
  if (!from) await sleep('1 hour');
  try {
    if (isPaged()) {
      if (!from) await fillOnce();
      await finish(from ?? (await maintenance.beginCollection(null, false)), (state) =>
        continueAsNew<typeof collectGarbageHourly>(graceMs, state),
      );
    } else {
      await retriedFor(longestGraceMs + markAndSweepMs).collectGarbage(graceMs, useWorkersGrace);
    }
  } catch (error) {
    if (isCancellation(error) || error instanceof ContinueAsNew) throw error;
    log.warn('garbage collection failed', { ...problemOf(error) });
    events.retry('hourlyCollection', problemOf(error).type);
  }
  return continueAsNew<typeof collectGarbageHourly>(graceMs);
}

/** The API has checked that it has ended. */
export const removeRollout = (rolloutId: string): Promise<Amount> => maintenance.removeRollout(rolloutId);
