import { proxySinks, type Sinks } from '@temporalio/workflow';
import type { ErrorType } from '../../domain/errors.js';
import { allows, type Lifecycle } from '../../domain/lifecycle.js';

export interface StateChange {
  readonly lifecycle: string;
  readonly event: string;
  readonly from: string;
  readonly isInTable: boolean;
}

/** What workflows tell their worker, for its metrics and log. None of it enters a history. */
export interface EventSinks extends Sinks {
  readonly events: {
    recovery(outcome: 'rolled_back' | 'lost', reason: string): void;
    retry(work: 'sandboxChore' | 'hourlyCollection', cause: ErrorType): void;
    transition(change: StateChange): void;
  };
}

export const { events } = proxySinks<EventSinks>();

/**
 * The state after the event. One that the table does not allow is a bug, which the worker logs and tests fail on.
 * It is not thrown, since that would wedge a user's workflow.
 */
export function stateAfter<State extends string, Event extends string>(
  lifecycle: Lifecycle<State, Event>,
  event: NoInfer<Event>,
  from: NoInfer<State>,
): State {
  const { to } = lifecycle.transitions[event];
  if (to !== from) {
    events.transition({ lifecycle: lifecycle.name, event, from, isInTable: allows(lifecycle, event, from) });
  }
  return to;
}
