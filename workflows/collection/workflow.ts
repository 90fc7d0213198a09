/** Deletes from the store what nothing refers to. storage/remote/collector.ts does the work, in one activity. */
import { continueAsNew, isCancellation, log, sleep } from '@temporalio/workflow';
import { problemOf } from '../../domain/errors.js';
import { retriedFor } from '../shared/activity-options.js';
import { events } from '../shared/events.js';

const markAndSweepMs = 6 * 3600_000;
const longestGraceMs = 24 * 3600_000;

export function collectGarbage(graceMs: number): Promise<{ objects: number; bytes: number }> {
  return retriedFor(graceMs + markAndSweepMs).collectGarbage(graceMs);
}

/** Has the activity use its worker's own setting. One of an earlier release has none, and uses the argument before. */
const useWorkersGrace = 'as set';

export async function collectGarbageHourly(graceMs: number): Promise<never> {
  await sleep('1 hour');
  try {
    await retriedFor(longestGraceMs + markAndSweepMs).collectGarbage(graceMs, useWorkersGrace);
  } catch (error) {
    if (isCancellation(error)) throw error;
    log.warn('garbage collection failed', { ...problemOf(error) });
    events.retry('hourlyCollection', problemOf(error).type);
  }
  return continueAsNew<typeof collectGarbageHourly>(graceMs);
}
