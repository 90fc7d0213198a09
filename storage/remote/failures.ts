import { problemOf } from '../../domain/errors.js';
import { counter } from '../../domain/process/metrics.js';

const failures = counter('transfer_failures_total', 'Uploads and fetches that failed', 'direction', 'cause');

export function countFailure(direction: 'up' | 'down', error: unknown): void {
  failures.inc({ direction, cause: problemOf(error).type });
}
