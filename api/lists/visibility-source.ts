import type { WorkflowExecutionInfo } from '@temporalio/client';
import type { SandboxRecord } from '../../domain/sandbox/sandbox.js';
import { describedBy } from '../temporal/sandbox-workflows.js';
import type { WorkflowClient } from '../temporal/workflow-client.js';
import type { Range, TimedSource } from './time-window.js';

/** The time is the search attribute's. */
export interface Row {
  readonly time: number;
  readonly record?: SandboxRecord;
}

/** The sandboxes that a query of Temporal's visibility finds. */
export function visibilitySource(
  client: WorkflowClient,
  waitMs: number,
  query: (range: Range) => string,
  timeIn: (attributes: WorkflowExecutionInfo['typedSearchAttributes']) => number | undefined,
): TimedSource<Row> {
  const rowOf = (info: WorkflowExecutionInfo): Row => ({
    time: timeIn(info.typedSearchAttributes) ?? 0,
    record: describedBy(info).record,
  });
  return {
    some: async (range, limit) => (await client.listSome(query(range), limit, waitMs)).map(rowOf),
    all: (range) => client.list(query(range), waitMs, rowOf),
    count: (range) => client.count(query(range), waitMs),
    timeOf: ({ time }) => time,
  };
}
