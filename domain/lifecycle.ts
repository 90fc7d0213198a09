/** The shape of the four `states.ts` tables. docs/lifecycles.md shows them, and a test keeps that page the same. */

export interface Transition<State extends string> {
  readonly from: readonly State[];
  readonly to: State;
  readonly when: string;
}

export interface Lifecycle<State extends string = string, Event extends string = string> {
  readonly name: string;
  /** What each state means. */
  readonly states: Readonly<Record<State, string>>;
  /** By the name that the code gives each, so a search for that name finds where it happens. */
  readonly transitions: Readonly<Record<Event, Transition<State>>>;
}

export type EventOf<Table extends Lifecycle> = keyof Table['transitions'];

export const allows = <State extends string, Event extends string>(
  { transitions }: Lifecycle<State, Event>,
  event: NoInfer<Event>,
  from: NoInfer<State>,
): boolean => transitions[event].from.includes(from);

/** Those that no transition leaves. */
export function finalStatesOf({ states, transitions }: Lifecycle): ReadonlySet<string> {
  const left = Object.values(transitions).flatMap(({ from }) => from);
  return new Set(Object.keys(states).filter((state) => !left.includes(state)));
}
