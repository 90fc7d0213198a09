import { type Client, WorkflowNotFoundError } from '@temporalio/client';
import { controlQueue, hostWorkflowId } from '../domain/temporal/names.js';
import type { HostWatch } from '../host/cluster/lease.js';
import type { watchHost } from '../workflows/index.js';

/** A renewal through Temporal is only a read, so it needs no control worker and adds nothing to any history. */
export function hostWatchOn(client: Client, hostId: string, leaseMs: number): HostWatch {
  const promptly = <Value>(call: () => Promise<Value>) => client.withDeadline(Date.now() + leaseMs / 2, call);
  return {
    async ask(generation) {
      try {
        const { memo, status } = await promptly(() =>
          client.workflow.getHandle(hostWorkflowId(hostId, generation)).describe(),
        );
        if (memo?.revoked) return 'revoked';
        return status.name === 'RUNNING' ? { leaseMs: memo?.leaseMs as number | undefined } : 'unwatched';
      } catch (error) {
        if (error instanceof WorkflowNotFoundError) return 'unwatched';
        throw error;
      }
    },
    async begin(generation) {
      await promptly(() =>
        client.workflow.start<typeof watchHost>('watchHost', {
          workflowId: hostWorkflowId(hostId, generation),
          taskQueue: controlQueue,
          args: [{ hostId, generation, leaseMs }],
          memo: { leaseMs },
          staticSummary: `Lease of host ${hostId}`,
          workflowIdConflictPolicy: 'USE_EXISTING',
        }),
      );
    },
  };
}
