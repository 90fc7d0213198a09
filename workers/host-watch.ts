import { type Client, WorkflowExecutionAlreadyStartedError, WorkflowNotFoundError } from '@temporalio/client';
import type { Watches } from '../activities/survey.js';
import { WorkflowClient } from '../api/temporal/workflow-client.js';
import { controlQueue, hostWorkflowId } from '../domain/temporal/names.js';
import type { HostWatch } from '../host/cluster/lease.js';
import type { WatchInput } from '../workflows/fleet/takeover.js';
import type { watchHost } from '../workflows/index.js';

const surveyWaitMs = 10_000;

const startOptionsOf = (input: WatchInput) => ({
  workflowId: hostWorkflowId(input.hostId, input.generation),
  taskQueue: controlQueue,
  args: [input] as [WatchInput],
  memo: { leaseMs: input.leaseMs },
  staticSummary: `Lease of host ${input.hostId}`,
  workflowIdConflictPolicy: 'USE_EXISTING' as const,
});

/** A renewal through Temporal needs no control worker. */
export function hostWatchOn(client: Client, hostId: string, leaseMs: number): HostWatch {
  const promptly = <Value>(call: () => Promise<Value>) => client.withDeadline(Date.now() + leaseMs / 2, call);
  return {
    async ask(generation) {
      try {
        const { memo, status, runId } = await promptly(() =>
          client.workflow.getHandle(hostWorkflowId(hostId, generation)).describe(),
        );
        if (memo?.revoked) return 'revoked';
        return status.name === 'RUNNING' ? { leaseMs: memo?.leaseMs as number | undefined, runId } : 'unwatched';
      } catch (error) {
        if (error instanceof WorkflowNotFoundError) return 'unwatched';
        throw error;
      }
    },
    async tell(generation, runId, notice) {
      const watch = client.workflow.getHandle(hostWorkflowId(hostId, generation), runId);
      await promptly(() => watch.signal('renewsThroughTemporal', notice));
    },
    async begin(generation) {
      await promptly(() =>
        client.workflow.start<typeof watchHost>('watchHost', startOptionsOf({ hostId, generation, leaseMs })),
      );
    },
  };
}

/** All the watches, as the survey of the fleet sees them. */
export function watchesOn(client: Client): Watches {
  const workflows = new WorkflowClient(client);
  return {
    wake: ({ hostId, generation }) => workflows.signal(hostWorkflowId(hostId, generation), 'look', null, surveyWaitMs),
    async tellOfSilence(watch, silence) {
      const options = { ...startOptionsOf(watch), workflowIdReusePolicy: 'REJECT_DUPLICATE' } as const;
      await client
        .withDeadline(Date.now() + surveyWaitMs, () =>
          client.workflow.signalWithStart('watchHost', { ...options, signal: 'look', signalArgs: [silence] }),
        )
        .catch((error: unknown) => {
          if (!(error instanceof WorkflowExecutionAlreadyStartedError)) throw error;
        });
    },
    open: () =>
      workflows.list(
        "WorkflowType = 'watchHost' AND ExecutionStatus = 'Running'",
        6 * surveyWaitMs,
        ({ workflowId, memo }) => {
          const [, hostId, generation] = /^host-(.+)-(\d+)$/.exec(workflowId) ?? [];
          if (hostId === undefined || memo?.revoked) return undefined;
          return { hostId, generation: Number(generation), leaseMs: Number(memo?.leaseMs ?? 0) };
        },
      ),
  };
}
