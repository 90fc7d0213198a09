import { ApplicationFailure, Context } from '@temporalio/activity';
import { LRUCache } from 'lru-cache';
import { backoffMs } from '../domain/async.js';
import { errorTable, hasType, problemOf } from '../domain/errors.js';
import { retries } from '../domain/process/metrics.js';
import { EpochIsOver } from '../domain/sandbox/faults.js';

/** Temporal Cloud bills each beat, and two may be late before anyone takes the worker for dead. */
const beatsPerTimeout = 3;
/** About a quarter of a minute, so that whoever waits for the call gets the cause. */
const maxDoubtfulFailures = 8;
/** Until then the workflow's own policy sets the pace. */
const briskAttempts = 20;
const slowRetryMs = 30_000;
const slowestCleanUpMs = 300_000;

/** By call, and not by its attempts, since those also count an outage that came first. */
const doubtfulFailures = new LRUCache<string, number>({ max: 100_000 });

/** A service that is just coming or going can cause these, but more often they last. */
const isDoubtful = (error: unknown): boolean => hasType(error, 'Internal', 'StoreRefused');

export const mayPass = (error: unknown): boolean => errorTable[problemOf(error).type].retryable || isDoubtful(error);

function deservesRetry(error: unknown, { info }: Context): boolean {
  if (!isDoubtful(error)) return mayPass(error);
  const call = `${info.workflowExecution?.runId} ${info.activityId}`;
  const failures = (doubtfulFailures.get(call) ?? 0) + 1;
  doubtfulFailures.set(call, failures);
  return failures < maxDoubtfulFailures;
}

function retryDelayMs(error: unknown, { info: { attempt } }: Context, isCleanUp: boolean) {
  if (error instanceof ApplicationFailure && error.nextRetryDelay) return error.nextRetryDelay;
  if (attempt <= briskAttempts) return undefined;
  return isCleanUp ? backoffMs(attempt - briskAttempts - 1, slowRetryMs, slowestCleanUpMs) : slowRetryMs;
}

type Activities = Record<string, (...args: never[]) => Promise<unknown>>;

/**
 * Gives each activity a heartbeat, so that a killed worker is noticed in seconds, and a typed failure.
 * With `retry: 'never'` any answer is final, and only silence is tried again.
 * Nobody waits for the `cleanUps`, and nothing else would do their work, so they never give up.
 */
export function asActivities<All extends Activities>(
  activities: All,
  retry: 'by table' | 'never',
  cleanUps: readonly (keyof All)[] = [],
): All {
  const wrap =
    (name: string, activity: Activities[string]) =>
    async (...args: never[]): Promise<unknown> => {
      const context = Context.current();
      const { isLocal, heartbeatTimeoutMs } = context.info;
      const timer = heartbeatTimeoutMs
        ? setInterval(context.heartbeat.bind(context), heartbeatTimeoutMs / beatsPerTimeout)
        : undefined;
      try {
        return await activity(...args);
      } catch (error) {
        const { type, message } = problemOf(error);
        if (type === 'Internal') context.log.error('unexpected failure', { error });
        const isCleanUp = cleanUps.includes(name);
        const isRetried = retry === 'by table' && (isCleanUp || deservesRetry(error, context));
        if (isRetried && !isLocal) retries.inc({ work: name, cause: type });
        throw ApplicationFailure.create({
          type,
          message,
          details: error instanceof EpochIsOver ? [error.fence] : undefined,
          nextRetryDelay: retryDelayMs(error, context, isCleanUp),
          nonRetryable: !isRetried,
        });
      } finally {
        clearInterval(timer);
      }
    };
  return Object.fromEntries(Object.entries(activities).map(([name, activity]) => [name, wrap(name, activity)])) as All;
}
