import { mapLimited } from '../../domain/async.js';
import type { SandboxRecord } from '../../domain/sandbox/sandbox.js';
import { hasEnded } from '../../domain/sandbox/states.js';
import {
  anyLabel,
  createdAttribute,
  labelOfPair,
  labelOfTemplate,
  teamCondition,
  unindexedCondition,
} from '../../domain/sandbox/visibility.js';
import type { Team } from '../../domain/teams/names.js';
import type { Page, PageRequest, Place } from '../../storage/catalog/indexes.js';
import type { SandboxWorkflows } from '../temporal/sandbox-workflows.js';
import type { WorkflowClient } from '../temporal/workflow-client.js';
import { AscendingWindows } from './ascending-windows.js';
import { type RecentRecords, visibilityLagMs } from './recent-records.js';
import { firstWindow, type Range, type TimedSource, type Window } from './time-window.js';
import { type Row, visibilitySource } from './visibility-source.js';

const readWaitMs = 55_000;
/** The rest of a filter's pairs are checked only here. */
const maxPairsInQuery = 4;
const lastTime = 10 ** 15;

export interface SandboxFilter {
  readonly team: Team;
  readonly states?: readonly ('running' | 'paused')[];
  readonly templateIds?: readonly string[];
  readonly pairs?: readonly (readonly [string, string])[];
  readonly startedAfter?: number;
}

export interface SandboxPageRequest extends PageRequest {
  readonly by: 'start' | 'creation';
  readonly order?: 'asc' | 'desc';
}

const times = {
  start: { attribute: 'CoppiceStartedMs', of: ({ status }: SandboxRecord) => status.startedAt },
  creation: { attribute: createdAttribute.name, of: ({ spec }: SandboxRecord) => spec.createdAt },
};

export const isListed = ({ status }: SandboxRecord): boolean => !hasEnded(status.state) && status.state !== 'starting';

/** E2B has only two states. */
export const e2bStateOf = ({ status }: SandboxRecord): 'paused' | 'running' =>
  status.state === 'paused' ? 'paused' : 'running';

function matches(
  record: SandboxRecord,
  { team, states, templateIds, pairs = [], startedAfter = 0 }: SandboxFilter,
): boolean {
  return (
    isListed(record) &&
    record.spec.team === team &&
    (states?.includes(e2bStateOf(record)) ?? true) &&
    record.status.startedAt >= startedAfter &&
    (templateIds?.includes(record.spec.templateId) ?? true) &&
    pairs.every(([key, value]) => record.spec.metadata[key] === value)
  );
}

const isOneOf = (attribute: string, words: readonly string[]): string => `${attribute} IN ('${words.join("', '")}')`;

/** It holds no text of a user's, only hashes and a team's name. */
function queryOf({ team, states = ['running', 'paused'], templateIds, pairs = [] }: SandboxFilter): string {
  const ownStates = states.flatMap((state) => (state === 'paused' ? state : ['running', 'moving', 'recovering']));
  const labels = [
    ...(templateIds ? [templateIds.map(labelOfTemplate)] : []),
    ...pairs.slice(0, maxPairsInQuery).map(([key, value]) => [labelOfPair(key, value), anyLabel]),
  ];
  return [
    "WorkflowType = 'sandbox' AND ExecutionStatus = 'Running'",
    teamCondition(team),
    isOneOf('CoppiceState', ownStates),
    `${createdAttribute.name} >= 0`,
    ...labels.map((alternatives) => isOneOf('CoppiceLabels', alternatives)),
  ].join(' AND ');
}

/** Lists live sandboxes from Temporal's visibility, a page at a time, so a replica keeps nothing of the rest. */
export class SandboxLists {
  readonly #ascending = new AscendingWindows();
  #allIndexedAt = -Infinity;

  constructor(
    private readonly client: WorkflowClient,
    private readonly workflows: SandboxWorkflows,
    private readonly recent: RecentRecords,
    private readonly timeScale: number,
  ) {}

  #sourceOf(filter: SandboxFilter, by: SandboxPageRequest['by']): TimedSource<Row> {
    const { attribute } = times[by];
    const waitMs = readWaitMs * this.timeScale;
    const query = ({ from, to }: Range): string => `${queryOf(filter)} AND ${attribute} BETWEEN ${from} AND ${to}`;
    const key = { name: attribute, type: 'INT' } as const;
    return visibilitySource(this.client, waitMs, query, (attributes) => attributes.get(key));
  }

  /** Those of an earlier release, in the minutes until they have been given the attributes. */
  async #unindexed(): Promise<SandboxRecord[]> {
    if (performance.now() - this.#allIndexedAt < visibilityLagMs) return [];
    const records = await this.workflows.search(unindexedCondition, readWaitMs);
    if (records.length === 0) this.#allIndexedAt = performance.now();
    return records;
  }

  async page(
    filter: SandboxFilter,
    { by, order = 'desc', after, limit }: SandboxPageRequest,
  ): Promise<Page<SandboxRecord>> {
    const sign = order === 'asc' ? 1 : -1;
    const placeOf = (record: SandboxRecord): Place => [times[by].of(record), record.spec.sandboxId];
    const compare = ([time, id]: Place, [otherTime, otherId]: Place): number =>
      sign * (time - otherTime || Number(id > otherId) - Number(id < otherId));
    const isWanted = (record: SandboxRecord): boolean =>
      matches(record, filter) && (!after || compare(after, placeOf(record)) < 0);
    const sorted = (records: Iterable<SandboxRecord>): SandboxRecord[] =>
      [...records].filter(isWanted).sort((a, b) => compare(placeOf(a), placeOf(b)));

    const source = this.#sourceOf(filter, by);
    const windowOf = (range: Range): Promise<Window<Row>> =>
      order === 'asc'
        ? this.#ascending.first(`${by} ${limit} ${queryOf(filter)}`, source, range, limit + 1)
        : firstWindow(source, range, order, limit + 1);
    const earliest = Math.max(0, by === 'start' ? (filter.startedAfter ?? 0) : 0);
    let rest: Range | undefined = {
      from: after && order === 'asc' ? Math.max(earliest, after[0]) : earliest,
      to: after && order === 'desc' ? after[0] : lastTime,
    };
    const found = new Map<string, SandboxRecord>();
    const add = (record: SandboxRecord): unknown => found.set(record.spec.sandboxId, this.recent.newest(record));
    for (const record of await this.#unindexed()) add(record);
    const isWithinReach = (record: SandboxRecord): boolean =>
      !rest || sign * (times[by].of(record) - (order === 'asc' ? rest.from : rest.to)) < 0;
    const doubted = new Set<string>();

    for (let page: SandboxRecord[] = []; ;) {
      const window: Window<Row> = await windowOf(rest);
      for (const { record } of window.items) if (record) add(record);
      rest = window.rest;
      // What this replica has just seen may be missing because visibility lags, or because it has ended since.
      for (let isSettled = false; !isSettled;) {
        const own = this.recent.seenWithin(visibilityLagMs * this.timeScale);
        const missing = own.filter(({ spec }) => !found.has(spec.sandboxId) && !doubted.has(spec.sandboxId));
        page = sorted([...found.values(), ...missing].filter(isWithinReach)).slice(0, limit + 1);
        const unsure = page.filter(({ spec }) => !found.has(spec.sandboxId));
        await mapLimited(unsure, 16, async ({ spec: { sandboxId } }) => {
          doubted.add(sandboxId);
          const { record } = await this.workflows.describe(sandboxId);
          if (record) add(record);
        });
        isSettled = unsure.length === 0;
      }
      const last = page[limit - 1];
      if (last && page.length > limit) return { items: page.slice(0, limit), next: placeOf(last) };
      if (!rest) return { items: page };
    }
  }
}
