import { CoppiceError, problemOf } from '../../domain/errors.js';
import type { JobView } from '../../domain/http/views.js';
import { randomId, sha256 } from '../../domain/keys.js';
import { controlQueue, workflowTaskMs } from '../../domain/temporal/names.js';
import { isOpen, type WorkflowClient } from './workflow-client.js';

const waitMs = 10_000;

/** Long work: a workflow with a fixed id, so that one of each runs at a time. */
export class Jobs {
  constructor(
    private readonly client: WorkflowClient,
    private readonly timeScale: number,
  ) {}

  async startOrJoin(
    type:
      | 'removeHost'
      | 'drainHost'
      | 'removeRollout'
      | 'collectGarbage'
      | 'countGarbage'
      | 'resealStore'
      | 'enrolSandboxes',
    workflowId: string,
    ...args: (string | number)[]
  ): Promise<JobView> {
    await this.client.start(
      type,
      { workflowId, taskQueue: controlQueue, args, workflowIdConflictPolicy: 'USE_EXISTING' },
      waitMs,
      'read',
    );
    return { state: 'running', workflowId };
  }

  /** Joins the one that runs only if that was given the same `request`. */
  async startAlone(
    type: 'blameEpisode' | 'regradeRollout',
    workflowId: string,
    input: object,
    request: string,
    { total, ifNotStarted }: { total?: number; ifNotStarted?: () => Promise<void> } = {},
  ): Promise<Omit<JobView, 'result'>> {
    const memo = {
      request: sha256(request),
      startId: randomId(),
      progress: total === undefined ? undefined : { done: 0, total },
    };
    const options = { workflowId, taskQueue: controlQueue, args: [input], memo };
    if (!(await this.client.start(type, { ...options, workflowTaskTimeout: workflowTaskMs(this.timeScale) }, waitMs))) {
      const other = (await this.client.describe(workflowId, waitMs))?.memo;
      // An answer that was lost makes this very start look like another.
      if (other?.startId !== memo.startId) await ifNotStarted?.();
      if (other?.request !== memo.request) {
        throw new CoppiceError(
          'WrongState',
          `${workflowId} is running with other arguments; wait for its end, or stop it with DELETE`,
        );
      }
    }
    return { state: 'running', workflowId };
  }

  async cancel(workflowId: string): Promise<JobView> {
    await this.client.cancel(workflowId, waitMs);
    return this.view(workflowId);
  }

  /** How the last one stands. */
  async view(workflowId: string): Promise<JobView> {
    const described = await this.client.describe(workflowId, waitMs);
    if (!described) throw new CoppiceError('NotFound', 'None has been started');
    const progress = described.memo?.progress as JobView['progress'];
    if (isOpen(described)) return { state: 'running', workflowId, progress };
    const outcome = await this.client.outcomeOf(workflowId, described.runId, waitMs);
    if ('failure' in outcome) return { state: 'failed', workflowId, message: problemOf(outcome.failure).message };
    return { state: 'done', workflowId, result: outcome.result };
  }
}
