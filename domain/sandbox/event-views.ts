/** Lifecycle events in E2B's two shapes: that of its routes, and that of its webhooks. */
import { uuidOf } from '../keys.js';
import { teamName } from '../teams/names.js';
import { endReasons, eventTypeOf, type LifecycleEvent } from './events.js';
import type { SandboxSpec, SandboxStatus } from './sandbox.js';

export interface ReportedEvent {
  readonly spec: SandboxSpec;
  readonly event: LifecycleEvent;
  /** Why the sandbox ended, if it has. */
  readonly reason?: SandboxStatus['reason'];
}

const isoTime = (ms: number): string => new Date(ms).toISOString();

function killReasonOf(reason: string | undefined): string {
  if (reason === endReasons.killed) return 'request';
  return reason === endReasons.timedOut ? 'timeout' : 'other';
}

function dataOf({ spec: { metadata, machine }, event: { kind, at, startedAt, endAt }, reason }: ReportedEvent) {
  const execution = {
    started_at: isoTime(startedAt),
    vcpu_count: machine.cpuCount,
    memory_mb: machine.memoryMb,
    execution_time: at - startedAt,
  };
  return {
    sandbox_metadata: metadata,
    ...(endAt !== undefined && { set_timeout: isoTime(endAt) }),
    ...((kind === 'paused' || kind === 'killed') && { execution }),
    ...(kind === 'killed' && { kill_reason: killReasonOf(reason), kill_detail: reason }),
  };
}

export function eventView(reported: ReportedEvent) {
  const { spec, event } = reported;
  return {
    version: 'v2',
    id: uuidOf(`event ${spec.sandboxId} ${spec.createdAt} ${event.number}`),
    type: eventTypeOf(event.kind),
    timestamp: isoTime(event.at),
    eventData: dataOf(reported),
    sandboxId: spec.sandboxId,
    sandboxExecutionId: uuidOf(`execution ${spec.sandboxId} ${event.startedAt}`),
    sandboxTemplateId: spec.templateId,
    sandboxBuildId: spec.origin.snapshotId,
    sandboxTeamId: teamName(spec.team),
  };
}

export function webhookBodyOf(reported: ReportedEvent): string {
  const snakeCased = (name: string): string => name.replace(/[A-Z]/g, '_$&').toLowerCase();
  const fields = Object.entries(eventView(reported)).map(([name, value]) => [snakeCased(name), value]);
  return JSON.stringify(Object.fromEntries(fields));
}
