import { defineSearchAttributeKey, type SearchAttributePair } from '@temporalio/common';
import type { Team } from '../teams/names.js';
import type { SandboxRecord, SandboxSpec } from './sandbox.js';
import type { searchAttributes } from '../temporal/names.js';

type Name = keyof typeof searchAttributes;

const keyword = (name: Name, value: string | undefined): SearchAttributePair[] =>
  value === undefined ? [] : [{ key: defineSearchAttributeKey(name, 'KEYWORD'), value }];

export const createdAttribute = defineSearchAttributeKey('CoppiceCreatedMs' satisfies Name, 'INT');
export const updatedAttribute = defineSearchAttributeKey('CoppiceUpdatedAt' satisfies Name, 'DATETIME');
const startedAttribute = defineSearchAttributeKey('CoppiceStartedMs' satisfies Name, 'INT');
/** Finds the open sandboxes that an earlier release started, which lack the attributes that lists need. */
export const unindexedCondition = `ExecutionStatus = 'Running' AND ${createdAttribute.name} IS NULL`;

export const teamCondition = (team: Team): string =>
  team === undefined ? 'CoppiceTeam IS NULL' : `CoppiceTeam = '${team}'`;

/** Temporal takes 2 KiB in one attribute. A sandbox with more pairs gets `anyLabel`, which every filter asks for too. */
const maxLabels = 64;
export const anyLabel = 'any';

/** FNV-1a, since workflows have no other hash. Labels only narrow a search, so two pairs may well share one. */
function labelOf(...parts: string[]): string {
  const text = JSON.stringify(parts);
  let hash = 0x811c9dc5;
  for (let at = 0; at < text.length; at++) hash = Math.imul(hash ^ text.charCodeAt(at), 0x01000193);
  return `l${(hash >>> 0).toString(36)}`;
}

export const labelOfPair = (key: string, value: string): string => labelOf(key, value);
export const labelOfTemplate = (templateId: string): string => labelOf(templateId);
export const labelOfVersion = (volumeVersion: string): string => labelOf(volumeVersion);

/** What lists need of a sandbox, and never changes. */
export function listAttributes({ createdAt, templateId, metadata, mounts = [] }: SandboxSpec): SearchAttributePair[] {
  const pairs = Object.entries(metadata).map(([key, value]) => labelOfPair(key, value));
  const versions = mounts.flatMap(({ version }) => version ?? []).map(labelOfVersion);
  const labels = [labelOfTemplate(templateId), ...versions, ...(pairs.length > maxLabels ? [anyLabel] : pairs)];
  return [
    { key: createdAttribute, value: Math.floor(createdAt) },
    { key: defineSearchAttributeKey('CoppiceLabels' satisfies Name, 'KEYWORD_LIST'), value: labels },
  ];
}

export const changingAttributes = ({ status }: SandboxRecord, now: number): SearchAttributePair[] => [
  ...keyword('CoppiceState', status.state),
  ...keyword('CoppiceHost', status.placement?.hostId),
  { key: updatedAttribute, value: new Date(now) },
  { key: startedAttribute, value: Math.floor(status.startedAt) },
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
      ...listAttributes(spec),
      ...keyword('CoppiceTemplate', templateOf(spec)),
      ...keyword('CoppiceParent', spec.parentId),
      ...keyword('CoppiceRoot', spec.rootId),
      ...keyword('CoppiceTeam', spec.team),
    ],
  };
}
