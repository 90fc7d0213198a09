import { ignore } from '../../domain/async.js';
import { CoppiceError, problemOf } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import type { Inspections } from '../../domain/rl/inspection-messages.js';
import { controlQueue, workflowTaskMs } from '../../domain/temporal/names.js';
import type { WorkflowClient } from './workflow-client.js';

const promptMs = 20_000;
/** The work has deadlines of its own. */
const waitMs = 24 * 3600_000;

/** The short workflows that a caller waits for. */
export class InspectionWorkflows {
  constructor(
    private readonly client: WorkflowClient,
    private readonly timeScale: number,
  ) {}

  /** Cancels it when `unwanted` says so. */
  async run<Type extends keyof Inspections>(
    type: Type,
    input: Inspections[Type]['input'],
    unwanted?: AbortSignal,
  ): Promise<Inspections[Type]['result']> {
    const { client, timeScale } = this;
    const workflowId = `${type.replace(/[A-Z].*/, '')}-${input.episodeId}-${randomId()}`;
    const options = {
      workflowId,
      taskQueue: controlQueue,
      args: [input],
      workflowTaskTimeout: workflowTaskMs(timeScale),
    };
    await client.start(type, { ...options, workflowIdReusePolicy: 'REJECT_DUPLICATE' }, promptMs * timeScale);
    const cancel = (): void => void client.cancel(workflowId, promptMs * timeScale).catch(ignore);
    if (unwanted?.aborted) cancel();
    unwanted?.addEventListener('abort', cancel);
    const outcome = await client.outcomeOf(workflowId, undefined, waitMs);
    if ('result' in outcome) return outcome.result as Inspections[Type]['result'];
    unwanted?.throwIfAborted();
    const { type: cause, message } = problemOf(outcome.failure);
    throw new CoppiceError(cause, message);
  }
}
