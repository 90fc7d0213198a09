/**
 * Gives each activity the trace of the update that it serves. A replay does not compare headers, and nothing here
 * awaits, so the order of a workflow's commands is the same with traces and without.
 */
import { currentUpdateInfo, type Headers, type WorkflowInterceptorsFactory } from '@temporalio/workflow';
import { traceHeader } from '../../domain/temporal/names.js';

export const interceptors: WorkflowInterceptorsFactory = () => {
  const tracesByUpdate = new Map<string, Headers[string]>();

  function withTrace<Input extends { headers: Headers }>(input: Input): Input {
    if (tracesByUpdate.size === 0) return input;
    // Outside any update, the work is a chore that the oldest one waits for, such as a sandbox's start.
    const [oldestId = ''] = tracesByUpdate.keys();
    const trace = tracesByUpdate.get(currentUpdateInfo()?.id ?? oldestId);
    return trace ? { ...input, headers: { ...input.headers, [traceHeader]: trace } } : input;
  }

  return {
    inbound: [
      {
        handleUpdate(input, next) {
          const trace = input.headers[traceHeader];
          if (!trace) return next(input);
          tracesByUpdate.set(input.updateId, trace);
          const forget = (): boolean => tracesByUpdate.delete(input.updateId);
          const answer = next(input);
          answer.then(forget, forget);
          return answer;
        },
      },
    ],
    outbound: [
      {
        scheduleActivity: (input, next) => next(withTrace(input)),
        scheduleLocalActivity: (input, next) => next(withTrace(input)),
      },
    ],
  };
};
