import { defineSearchAttributeKey, type SearchAttributePair } from '@temporalio/common';
import type { SandboxRecord, SandboxSpec } from './sandbox.js';
import type { searchAttributes } from '../temporal/names.js';

type Name = keyof typeof searchAttributes;

const keyword = (name: Name, value: string | undefined): SearchAttributePair[] =>
  value === undefined ? [] : [{ key: defineSearchAttributeKey(name, 'KEYWORD'), value }];

export const changingAttributes = ({ status }: SandboxRecord, now: number): SearchAttributePair[] => [
  ...keyword('CoppiceState', status.state),
  ...keyword('CoppiceHost', status.placement?.hostId),
  { key: defineSearchAttributeKey('CoppiceUpdatedAt' satisfies Name, 'DATETIME'), value: new Date(now) },
];

const templateOf = (spec: SandboxSpec): string => spec.templateName ?? spec.templateId;

/** Start options that make a sandbox readable in Temporal's UI, and by `describe`, from its first instant. */
export function presentationOf(record: SandboxRecord, now: number) {
  const { spec, status } = record;
  const birth = spec.parentId === undefined ? `From template ${templateOf(spec)}` : `Fork of ${spec.parentId}`;
  return {
    memo: { spec, status },
    staticSummary: `${birth} (${spec.machine.cpuCount} vCPU, ${spec.machine.memoryMb} MiB)`,
    typedSearchAttributes: [
      ...changingAttributes(record, now),
      ...keyword('CoppiceTemplate', templateOf(spec)),
      ...keyword('CoppiceParent', spec.parentId),
      ...keyword('CoppiceRoot', spec.rootId),
    ],
  };
}
