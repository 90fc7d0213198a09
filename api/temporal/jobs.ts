import { CoppiceError, problemOf } from '../../domain/errors.js';
import type { JobView } from '../../domain/http/views.js';
import { controlQueue } from '../../domain/temporal/names.js';
import type { WorkflowClient } from './workflow-client.js';

const waitMs = 10_000;

/** An operator's long work: a workflow with a fixed id, so that one of each runs at a time. */
export class Jobs {
  constructor(private readonly client: WorkflowClient) {}

  async startOrJoin(
    type: 'removeHost' | 'drainHost' | 'collectGarbage',
    workflowId: string,
    input: string | number,
  ): Promise<JobView> {
    await this.client.start(
      type,
      { workflowId, taskQueue: controlQueue, args: [input], workflowIdConflictPolicy: 'USE_EXISTING' },
      waitMs,
      'read',
    );
    return { state: 'running', workflowId };
  }

  /** How the last one stands. */
  async view(workflowId: string): Promise<JobView> {
    const described = await this.client.describe(workflowId, waitMs);
    if (!described) throw new CoppiceError('NotFound', 'None has been started');
    if (described.status.name === 'RUNNING') return { state: 'running', workflowId };
    const outcome = await this.client.outcomeOf(workflowId, described.runId, waitMs);
    if ('failure' in outcome) return { state: 'failed', workflowId, message: problemOf(outcome.failure).message };
    return { state: 'done', workflowId, result: outcome.result };
  }
}
