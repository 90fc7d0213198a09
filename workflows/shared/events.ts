import { proxySinks, type Sinks } from '@temporalio/workflow';
import type { ErrorType } from '../../domain/errors.js';

/** What workflows tell their worker, for its metrics and log. None of it enters a history. */
export interface EventSinks extends Sinks {
  readonly events: {
    recovery(outcome: 'rolled_back' | 'lost', reason: string): void;
    retry(work: 'sandboxChore' | 'hourlyCollection', cause: ErrorType): void;
  };
}

export const { events } = proxySinks<EventSinks>();
