import { ActivityFailure, ApplicationFailure, isCancellation, TimeoutFailure } from '@temporalio/workflow';
import { problemOf } from '../../domain/errors.js';
import { shortMessage } from '../../domain/rl/excerpts.js';

/** Short enough for a memo or a signal. */
export const reasonOf = (error: unknown): string => shortMessage(problemOf(error).message);

/** Any other error thrown from a handler would wedge the workflow instead of reaching the caller. */
export function toFailure(error: unknown, details?: unknown[]): ApplicationFailure {
  return ApplicationFailure.create({ ...problemOf(error), nonRetryable: true, details });
}

/** Of an activity that was never picked up, or whose worker fell silent. */
export const timeoutOf = (error: unknown): TimeoutFailure | undefined =>
  error instanceof ActivityFailure && error.cause instanceof TimeoutFailure ? error.cause : undefined;

/** For `catch`. A cancellation must still reach the top of the workflow. */
export function ignoreUnlessCancelled(error: unknown): undefined {
  if (isCancellation(error)) throw error;
  return undefined;
}
