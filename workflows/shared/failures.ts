import { ApplicationFailure } from '@temporalio/workflow';
import { problemOf } from '../../domain/errors.js';

/** Any other error thrown from a handler would wedge the workflow instead of reaching the caller. */
export function toFailure(error: unknown): ApplicationFailure {
  return ApplicationFailure.create({ ...problemOf(error), nonRetryable: true });
}
