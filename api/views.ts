/** Records as clients expect them. */
import { envdVersion } from '../domain/http/envd.js';
import { errorTable, type Problem } from '../domain/errors.js';
import { limits } from '../domain/limits.js';
import { expiryOf, type Ingress, type SandboxRecord, type SandboxStatus } from '../domain/sandbox/sandbox.js';
import { hasEnded } from '../domain/sandbox/states.js';
import { openRules, shownRules } from '../domain/secrets/header-rules.js';
import { sandboxWorkflowId } from '../domain/temporal/names.js';
import { abridged } from '../domain/text.js';
import type { NodeView } from '../domain/http/views.js';
import { e2bStateOf } from './lists/sandbox-lists.js';
import type { Services } from './services.js';

export const isoTime = (ms: number): string => new Date(ms).toISOString();

export function errorView({ type, message }: Problem) {
  const entry = errorTable[type];
  return {
    code: entry.status,
    message: abridged(message, limits.messageLength),
    ...('code' in entry && { error_code: entry.code }),
  };
}

const identity = ({ spec }: SandboxRecord) => ({
  sandboxID: spec.sandboxId,
  templateID: spec.templateId,
  alias: spec.templateName,
  clientID: 'coppice',
  envdVersion,
});

const hasPrivatePort = (ingress: Ingress | undefined): boolean =>
  ingress?.allowPublicTraffic === false || ingress?.interpreterPort !== undefined;

export const connectionView = ({ keys, config }: Services, record: SandboxRecord) => ({
  ...identity(record),
  domain: config.domain,
  envdAccessToken: keys.envdToken(record.spec.sandboxId),
  trafficAccessToken: hasPrivatePort(record.spec.ingress) ? keys.trafficToken(record.spec.sandboxId) : undefined,
});

export function listedView(record: SandboxRecord) {
  const { spec, status } = record;
  const expiry = expiryOf(status);
  return {
    ...identity(record),
    startedAt: isoTime(status.startedAt),
    endAt: isoTime(status.endAt),
    cpuCount: spec.machine.cpuCount,
    memoryMB: spec.machine.memoryMb,
    diskSizeMB: spec.machine.diskMb,
    state: e2bStateOf(record),
    metadata: spec.metadata,
    volumeMounts: (spec.mounts ?? []).map(({ name, path, mode }) => ({
      name,
      path,
      ...(mode !== 'shared' && { mode }),
    })),
    pausedRetentionSeconds: status.retentionSeconds ?? null,
    expiresAt: expiry === undefined ? null : isoTime(expiry),
  };
}

function pauseModeOf({ status }: SandboxRecord): 'filesystem' | 'full' | undefined {
  if (status.state !== 'paused') return undefined;
  return status.pause?.diskOnly ? 'filesystem' : 'full';
}

function networkView({ keys }: Services, { spec: { ingress }, status: { egress } }: SandboxRecord) {
  const rules = egress?.headerRules && shownRules(openRules(keys, egress.headerRules).rules);
  return (ingress ?? egress) && { ...ingress, ...egress, headerRules: undefined, rules };
}

export const detailView = (services: Services, record: SandboxRecord) => ({
  ...listedView(record),
  ...connectionView(services, record),
  allowInternetAccess: record.spec.allowInternetAccess,
  network: networkView(services, record),
  lifecycle: { onTimeout: record.spec.onTimeout, autoResume: record.spec.autoResume ?? false },
  pauseMode: pauseModeOf(record),
});

function endOf(status: SandboxStatus): string | null {
  const end = status.state === 'paused' ? expiryOf(status) : status.endAt;
  return end === undefined || hasEnded(status.state) ? null : isoTime(end);
}

function resumeSecondsOf({ spec, status: { state, endAt, startedAt, pause } }: SandboxRecord): number | null {
  if (state !== 'paused') return null;
  const leftMs = endAt - (pause?.at ?? endAt);
  return Math.ceil((leftMs > 0 ? leftMs : (spec.timeoutMs ?? endAt - startedAt)) / 1000);
}

export const nodeView = ({ spec, status }: SandboxRecord): NodeView => ({
  sandboxId: spec.sandboxId,
  parentId: spec.parentId ?? null,
  rootId: spec.rootId,
  state: status.state,
  reason: status.reason ?? null,
  hostId: status.placement?.hostId ?? null,
  templateId: spec.templateId,
  templateName: spec.templateName ?? null,
  bornFrom: spec.origin.snapshotId,
  createdAt: isoTime(spec.createdAt),
  endedAt: hasEnded(status.state) ? isoTime(status.endAt) : null,
  endsAt: endOf(status),
  resumeSeconds: resumeSecondsOf({ spec, status }),
  recoveryCount: status.recoveryCount,
  metadata: spec.metadata,
  workflowId: sandboxWorkflowId(spec.sandboxId),
});
