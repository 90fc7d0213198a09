import type { ReportedEvent } from '../../domain/sandbox/event-views.js';
import type { SandboxRecord } from '../../domain/sandbox/sandbox.js';
import { createdAttribute, teamCondition, updatedAttribute } from '../../domain/sandbox/visibility.js';
import type { Team } from '../../domain/teams/names.js';
import { dayMs } from '../../domain/templates/build.js';
import type { WorkflowClient } from '../temporal/workflow-client.js';
import { isoTime } from '../views.js';
import { firstWindow, type Range, type TimedSource, type Window } from './time-window.js';
import { type Row, visibilitySource } from './visibility-source.js';

const readWaitMs = 55_000;

type Order = 'asc' | 'desc';

export const eventsOf = ({ spec, status: { events = [], reason } }: SandboxRecord): ReportedEvent[] =>
  events.map((event) => ({ spec, event, reason }));

export function inOrder(events: readonly ReportedEvent[], order: Order): ReportedEvent[] {
  const sorted = [...events].sort(
    (a, b) =>
      a.event.at - b.event.at || a.spec.sandboxId.localeCompare(b.spec.sandboxId) || a.event.number - b.event.number,
  );
  return order === 'asc' ? sorted : sorted.reverse();
}

/** A sandbox's events all lie between its creation and its last change, so the first events are in the first sandboxes. */
export class EventLists {
  constructor(
    private readonly client: WorkflowClient,
    private readonly timeScale: number,
  ) {}

  #sourceOf(team: Team, order: Order): TimedSource<Row> {
    const waitMs = readWaitMs * this.timeScale;
    const within = ({ from, to }: Range): string =>
      order === 'asc'
        ? `${createdAttribute.name} BETWEEN ${from} AND ${to}`
        : `${updatedAttribute.name} BETWEEN '${isoTime(from)}' AND '${isoTime(to)}'`;
    const query = (range: Range): string =>
      `WorkflowType = 'sandbox' AND ExecutionStatus != 'ContinuedAsNew' AND ${teamCondition(team)} AND ${within(range)}`;
    return visibilitySource(this.client, waitMs, query, (attributes) =>
      order === 'asc' ? attributes.get(createdAttribute) : attributes.get(updatedAttribute)?.getTime(),
    );
  }

  /** Of the sandboxes that Temporal still has. It may lag a little. */
  async first(team: Team, order: Order, count: number): Promise<ReportedEvent[]> {
    const source = this.#sourceOf(team, order);
    const records = new Map<string, SandboxRecord>();
    for (let range: Range = { from: 0, to: Date.now() + dayMs }; ;) {
      const { items, rest }: Window<Row> = await firstWindow(source, range, order, count);
      for (const { record } of items) if (record) records.set(record.spec.sandboxId, record);
      const isSettled = ({ event: { at } }: ReportedEvent): boolean =>
        !rest || (order === 'asc' ? at < rest.from : at > rest.to);
      const settled = [...records.values()].flatMap(eventsOf).filter(isSettled);
      if (!rest || settled.length >= count) return inOrder(settled, order).slice(0, count);
      range = rest;
    }
  }
}
