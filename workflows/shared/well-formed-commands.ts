/**
 * Ids, queues and types are protobuf strings in a workflow's commands, and one that is not UTF-8 ends the worker.
 * Any Temporal client can start a workflow, so the API's checks are not enough.
 */
import type { WorkflowInterceptorsFactory } from '@temporalio/workflow';
import { isWellFormed, wellFormed } from '../../domain/text.js';

function mend(part: object): void {
  for (const [key, value] of Object.entries(part) as [string, unknown][]) {
    if (typeof value === 'string' && !isWellFormed(value)) Reflect.set(part, key, wellFormed(value));
    else if (typeof value === 'object' && value !== null && !ArrayBuffer.isView(value)) mend(value);
  }
}

export const interceptors: WorkflowInterceptorsFactory = () => ({
  internals: [
    {
      concludeActivation(input, next) {
        mend(input.commands);
        return next(input);
      },
    },
  ],
});
