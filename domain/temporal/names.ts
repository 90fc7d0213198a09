/** Names that workflows and their clients must agree on. All of them are public interface. */
export const controlQueue = 'coppice-control';
/** For activities only, so that no kind of work can take the slots of another. */
export const fleetQueue = 'coppice-fleet';
export const policyQueue = 'coppice-policy';
export const maintenanceQueue = 'coppice-maintenance';
export const webhookQueue = 'coppice-webhooks';
export const hostQueue = (hostId: string): string => `coppice-host-${hostId}`;

export const sandboxWorkflowId = (sandboxId: string): string => `sandbox-${sandboxId}`;
export const episodeWorkflowId = (episodeId: string): string => `episode-${episodeId}`;
export const rolloutWorkflowId = (rolloutId: string): string => `rollout-${rolloutId}`;
export const regradeWorkflowId = (rolloutId: string): string => `regrade-${rolloutId}`;
export const windowPrefix = (rolloutId: string): string => `window-${rolloutId}-`;
export const windowWorkflowId = (rolloutId: string, window: number): string => `${windowPrefix(rolloutId)}${window}`;
export const buildWorkflowId = (buildId: string): string => `build-${buildId}`;
export const hostWorkflowId = (hostId: string, generation: number): string => `host-${hostId}-${generation}`;

export const openEpisodesQuery = "WorkflowType = 'episode' AND ExecutionStatus = 'Running'";

export const searchAttributes = {
  CoppiceState: 'KEYWORD',
  CoppiceHost: 'KEYWORD',
  CoppiceTemplate: 'KEYWORD',
  CoppiceParent: 'KEYWORD',
  CoppiceRoot: 'KEYWORD',
  CoppiceTeam: 'KEYWORD',
  CoppiceUpdatedAt: 'DATETIME',
  CoppiceCreatedMs: 'INT',
  CoppiceStartedMs: 'INT',
  CoppiceLabels: 'KEYWORD_LIST',
} as const;

/** How long a workflow stalls when its worker dies in the middle of a task. Temporal's own default is 10 s. */
export const workflowTaskMs = (timeScale: number): number => Math.min(120_000, Math.round(5000 * timeScale));

/** Carries a trace from a call's update to its activities. */
export const traceHeader = 'traceparent';
