/** The events of a sandbox's life, as E2B names them. They are part of its status, so recording one costs no request. */
import type { SandboxEvent } from './states.js';

export const eventKinds = ['created', 'updated', 'paused', 'resumed', 'checkpointed', 'killed'] as const;
export type EventKind = (typeof eventKinds)[number];

export const eventTypeOf = (kind: EventKind): string => `sandbox.lifecycle.${kind}`;

export const eventsKeptPerSandbox = 32;

export interface LifecycleEvent {
  /** From 1, in each sandbox. */
  readonly number: number;
  readonly kind: EventKind;
  readonly at: number;
  /** Of the stay between a start or a resume and the next pause. */
  readonly startedAt: number;
  /** Set where an update has changed it. */
  readonly endAt?: number;
}

export type EventNote = Pick<LifecycleEvent, 'kind' | 'endAt'>;

/** Moves and recoveries are not events, since E2B's clients take such a sandbox to be running. */
export const kindOfTransition: Readonly<Partial<Record<SandboxEvent, EventKind>>> = {
  start: 'created',
  pause: 'paused',
  park: 'paused',
  resume: 'resumed',
  kill: 'killed',
  fail: 'killed',
};

export function withEvent(events: readonly LifecycleEvent[] | undefined, event: Omit<LifecycleEvent, 'number'>) {
  const number = (events?.at(-1)?.number ?? 0) + 1;
  return [...(events ?? []), { number, ...event }].slice(-eventsKeptPerSandbox);
}

export const endReasons = { killed: 'it was killed', timedOut: 'it timed out' } as const;
