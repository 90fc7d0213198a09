import { ignore } from '../../domain/async.js';
import type { BuildInput } from '../../domain/templates/build.js';
import { buildWorkflowId, controlQueue } from '../../domain/temporal/names.js';
import type { buildTemplate } from '../../workflows/templates/workflow.js';
import type { WorkflowClient } from './workflow-client.js';

const waitMs = 20_000;
/** A build's status is answered without Temporal, so an outage may not hold it up. */
const glanceMs = 1000;

/** The workflows of template builds, from outside. */
export class BuildWorkflows {
  constructor(
    private readonly client: WorkflowClient,
    private readonly timeScale: number,
  ) {}

  /** A repeat starts nothing. */
  async start(input: BuildInput): Promise<void> {
    await this.client.start<typeof buildTemplate>(
      'buildTemplate',
      {
        workflowId: buildWorkflowId(input.buildId),
        taskQueue: controlQueue,
        workflowIdReusePolicy: 'REJECT_DUPLICATE',
        args: [input],
      },
      waitMs * this.timeScale,
    );
  }

  cancel(buildId: string): Promise<void> {
    return this.client.cancel(buildWorkflowId(buildId), waitMs * this.timeScale);
  }

  async wasTerminated(buildId: string): Promise<boolean> {
    const described = await this.client.describe(buildWorkflowId(buildId), glanceMs).catch(ignore);
    return described?.status.name === 'TERMINATED';
  }
}
