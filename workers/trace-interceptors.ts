/** A trace's way into Temporal and out of it. workflows/shared/traces.ts has the part between. */
import { SpanKind } from '@opentelemetry/api';
import type { WorkflowClientInterceptor } from '@temporalio/client';
import { defaultPayloadConverter, type Headers } from '@temporalio/common';
import type { ActivityInterceptorsFactory } from '@temporalio/worker';
import { currentTraceParent, inSpan } from '../domain/process/traces.js';
import { traceHeader } from '../domain/temporal/names.js';

function withTrace(headers: Headers): Headers {
  const traceParent = currentTraceParent();
  return traceParent ? { ...headers, [traceHeader]: defaultPayloadConverter.toPayload(traceParent) } : headers;
}

export const traceUpdates: WorkflowClientInterceptor = {
  startUpdate: (input, next) => next({ ...input, headers: withTrace(input.headers) }),
  startUpdateWithStart: (input, next) => next({ ...input, updateHeaders: withTrace(input.updateHeaders) }),
};

export const traceActivities: ActivityInterceptorsFactory = ({ info }) => ({
  inbound: {
    execute(input, next) {
      const header = input.headers[traceHeader];
      const attributes = {
        'temporal.workflow_id': info.workflowExecution?.workflowId,
        'temporal.task_queue': info.taskQueue,
        'temporal.attempt': info.attempt,
      };
      const traceParent = header && defaultPayloadConverter.fromPayload<string>(header);
      return inSpan(info.activityType, { kind: SpanKind.CONSUMER, attributes }, traceParent, () => next(input));
    },
  },
});
