/** Turns what a Temporal worker does into metrics and log lines. */
import type { ActivityInterceptorsFactory, InjectedSinks } from '@temporalio/worker';
import { problemOf } from '../domain/errors.js';
import type { Logger } from '../domain/process/log.js';
import { activitySeconds, activityWaitSeconds, counter, retries } from '../domain/process/metrics.js';
import { sandboxWorkflowId } from '../domain/temporal/names.js';
import type { EventSinks } from '../workflows/shared/events.js';

const prefix = sandboxWorkflowId('');

export const sandboxOfWorkflow = (workflowId: unknown): string | undefined =>
  typeof workflowId === 'string' && workflowId.startsWith(prefix) ? workflowId.slice(prefix.length) : undefined;

export const observeActivities =
  (log: Logger): ActivityInterceptorsFactory =>
  ({ info }) => ({
    inbound: {
      async execute(input, next) {
        const { activityType: activity, attempt } = info;
        const waitedMs = Math.max(0, Date.now() - info.currentAttemptScheduledTimestampMs);
        if (!info.isLocal) activityWaitSeconds.observe({ activity }, waitedMs / 1000);
        const end = activitySeconds.startTimer({ activity });
        let outcome = 'ok';
        try {
          return await next(input);
        } catch (error) {
          outcome = problemOf(error).type;
          throw error;
        } finally {
          const ms = Math.round(1000 * end({ outcome }));
          const sandboxId = sandboxOfWorkflow(info.workflowExecution?.workflowId);
          if (sandboxId !== undefined) log.info({ sandboxId, activity, attempt, outcome, ms }, 'ran an activity');
        }
      },
    },
  });

/** A test cluster that has logged this fails its test. */
export const strayTransition = 'a workflow made a transition that its table of states does not have';

/** Sinks are not called in a replay, so an event counts once, unless its workflow task has to be run again. */
export function eventSinks(log: Logger): InjectedSinks<EventSinks> {
  const recoveries = counter('recoveries_total', 'Sandboxes that went back to a checkpoint, or had none', 'outcome');
  for (const outcome of ['rolled_back', 'lost']) recoveries.inc({ outcome }, 0);
  return {
    events: {
      retry: { fn: (_workflow, work, cause) => retries.inc({ work, cause }) },
      transition: {
        fn({ workflowId }, { isInTable, ...change }) {
          if (!isInTable) log.error({ workflowId, ...change }, strayTransition);
        },
      },
      recovery: {
        fn({ workflowId }, outcome, reason) {
          recoveries.inc({ outcome });
          log.warn({ sandboxId: sandboxOfWorkflow(workflowId), outcome, reason }, 'a sandbox lost its state');
        },
      },
    },
  };
}
