/** Which of Temporal's failures pass, and how a call is repeated until they have. */
import { setTimeout as sleep } from 'node:timers/promises';
import {
  ApplicationFailure,
  type Client,
  isGrpcServiceError,
  isRetryableError,
  WorkflowNotFoundError,
  WorkflowUpdateFailedError,
} from '@temporalio/client';
import { backoffMs } from '../../domain/async.js';
import { CoppiceError, hasType, problemOf } from '../../domain/errors.js';

export const grpcCodes = { cancelled: 1, invalidArgument: 3, deadlineExceeded: 4, notFound: 5 };
/** However long a call may wait. A workflow whose tasks fail for this long needs an operator. */
const failingTasksMs = 55_000;

function grpcErrorIn(error: unknown) {
  for (let link = error; link instanceof Error; link = link.cause) {
    if (isGrpcServiceError(link)) return link;
  }
  return undefined;
}

const hasGrpcCode = (error: unknown, ...codes: number[]): boolean => codes.includes(grpcErrorIn(error)?.code ?? 0);

/**
 * Temporal drops the updates in a workflow task that fails. Healthy workflows meet this too: one may not close or
 * continue as new if an event, such as a child's end, arrived during the task.
 */
function wasDroppedWithTask(error: unknown): boolean {
  const details = grpcErrorIn(error)?.metadata.get('grpc-status-details-bin') ?? [];
  return details.some((detail) => detail.includes('temporal.api.errordetails.v1.WorkflowNotReadyFailure'));
}

/** A control worker adds them as it starts, and they take a moment to reach all of Temporal. */
const lacksSearchAttribute = (error: unknown): boolean =>
  hasGrpcCode(error, grpcCodes.invalidArgument) &&
  /search attribute|Coppice\w+/.test(grpcErrorIn(error)?.details ?? '') &&
  /not defined|no mapping|not a valid|invalid search attribute/i.test(grpcErrorIn(error)?.details ?? '');

function isPassing(error: unknown): boolean {
  const grpcError = grpcErrorIn(error);
  if (!grpcError) return hasType(error, 'Busy');
  return (
    isRetryableError(grpcError) ||
    hasGrpcCode(error, grpcCodes.cancelled, grpcCodes.deadlineExceeded) ||
    wasDroppedWithTask(error) ||
    lacksSearchAttribute(error)
  );
}

/** Of an update: its workflow never was, had closed, or was terminated before it could answer. */
export const metClosedWorkflow = (error: unknown): boolean =>
  error instanceof WorkflowNotFoundError ||
  // An update-with-start says it so.
  hasGrpcCode(error, grpcCodes.notFound) ||
  (error instanceof WorkflowUpdateFailedError &&
    error.cause instanceof ApplicationFailure &&
    error.cause.type === 'AcceptedUpdateCompletedWorkflow');

/** When time is up, a `read` fails as Unavailable, which invites a repeat, and a `write` as OutcomeUnknown. */
export type CallKind = 'read' | 'write';

/** Repeats a call that is safe to repeat, until Temporal answers it or time is up. */
export async function callTemporal<Value>(
  client: Client,
  waitMs: number,
  kind: CallKind,
  call: () => Promise<Value>,
): Promise<Value> {
  const deadline = Date.now() + waitMs;
  let failingSince: number | undefined;
  for (let attempt = 0; ; attempt++) {
    try {
      return await client.withDeadline(deadline, call);
    } catch (error) {
      const { type, message } = problemOf(error);
      if (!isPassing(error)) throw type === 'Internal' ? error : new CoppiceError(type, message);
      failingSince = wasDroppedWithTask(error) ? (failingSince ?? Date.now()) : undefined;
      const pauseMs = backoffMs(attempt, 10, 500);
      const giveUpAt = Math.min(deadline, (failingSince ?? Infinity) + failingTasksMs);
      if (Date.now() + pauseMs < giveUpAt) {
        await sleep(pauseMs);
        continue;
      }
      if (type === 'Busy') throw new CoppiceError(type, message);
      if (kind === 'read') {
        throw new CoppiceError(
          'Unavailable',
          `Temporal does not answer: ${message.replace(/\.? Resolution note: *$/, '')}`,
        );
      }
      const cause =
        failingSince === undefined ? `No answer in ${waitMs / 1000} s` : "Its workflow's tasks keep failing";
      throw new CoppiceError('OutcomeUnknown', `${cause}; the call may still take effect`);
    }
  }
}
