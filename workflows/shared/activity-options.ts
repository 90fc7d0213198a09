/** Every way in which a workflow calls an activity: on which queue, for how long, and how often. */
import {
  ActivityCancellationType,
  type ActivityOptions,
  proxyActivities,
  proxyLocalActivities,
} from '@temporalio/workflow';
import type { BuildControlActivities, BuildHostActivities } from '../../activities/build.js';
import type { ControlActivities } from '../../activities/control.js';
import type { HostActivities as SandboxHostActivities } from '../../activities/host.js';
import type { MaintenanceActivities } from '../../activities/maintenance.js';
import type { RlControlActivities } from '../../activities/rl/control.js';
import type { RlHostActivities } from '../../activities/rl/host.js';
import type { TurnActivities } from '../../activities/rl/turns.js';
import type { WebhookActivities } from '../../activities/webhooks.js';
import { backoffMs } from '../../domain/async.js';
import type { UsersActivity } from '../../domain/rl/policy.js';
import { buildLimits } from '../../domain/templates/limits.js';
import { fleetQueue, hostQueue, maintenanceQueue, policyQueue, webhookQueue } from '../../domain/temporal/names.js';

export type HostActivities = SandboxHostActivities & RlHostActivities & TurnActivities;

const once = { maximumAttempts: 1 } as const;
const againSoon = { initialInterval: '200 ms', maximumInterval: '5 seconds' } as const;
const againSlowly = { initialInterval: '500 ms', maximumInterval: '30 seconds' } as const;
/** Lasts through any outage. activities/failures.ts decides which errors end the retries. */
const patient = { startToCloseTimeout: '1 day', heartbeatTimeout: '10 seconds', retry: againSoon } as const;
const patientForBuilds = { ...patient, startToCloseTimeout: '10 minutes' } as const;
/** For work that most episodes are waiting for. It then beats twice a minute, and each beat is a call to Temporal. */
const slowHeartbeatMs = 90_000;

// In the workflow's own worker.

/** For reads on the path of a call, where a round trip through Temporal would show. */
export const localRead = proxyLocalActivities<ControlActivities>({ startToCloseTimeout: '2 minutes', retry: once });

/** For a first try at a write on such a path. */
export const localWrite = proxyLocalActivities<ControlActivities>({ startToCloseTimeout: '2 seconds', retry: once });

// On the control queue.

/** For what must happen however long the store is down. */
export const retried = proxyActivities<ControlActivities>(patient);

export const retriedFor = (ms: number): ControlActivities =>
  proxyActivities<ControlActivities>({ ...patient, scheduleToCloseTimeout: ms });

/** Tried for as long as the store or a sandbox's workflow gives no answer. One that refuses is soon given up on. */
export const rlControl = proxyActivities<RlControlActivities>({
  ...patient,
  retry: { ...againSoon, nonRetryableErrorTypes: ['NoCapacity', 'QuotaExceeded'] },
});

export const buildControl = proxyActivities<BuildControlActivities>(patientForBuilds);

export const buildPlacement = proxyActivities<BuildControlActivities>({
  ...patientForBuilds,
  scheduleToCloseTimeout: buildLimits.roomWaitMs,
});

// On the control workers' other queues.

/** A turn may need several requests, of up to an hour each. */
export const model = proxyActivities<RlControlActivities>({
  ...patient,
  taskQueue: policyQueue,
  heartbeatTimeout: slowHeartbeatMs,
  retry: againSlowly,
});

export const fleetControl = proxyActivities<ControlActivities>({ ...patient, taskQueue: fleetQueue });

/** While no worker has it, no loss of a host is noticed. */
export const surveying = proxyActivities<{ surveyFleet(): Promise<never> }>({
  taskQueue: fleetQueue,
  startToCloseTimeout: '365 days',
  heartbeatTimeout: '6 seconds',
  retry: { initialInterval: '100 ms', maximumInterval: '100 ms' },
});

export const maintenance = proxyActivities<MaintenanceActivities>({
  ...patient,
  taskQueue: maintenanceQueue,
  heartbeatTimeout: '30 seconds',
});

export const webhookLookUp = proxyActivities<WebhookActivities>({ ...patient, taskQueue: webhookQueue });

/** For about an hour. */
export const webhookPost = proxyActivities<WebhookActivities>({
  taskQueue: webhookQueue,
  startToCloseTimeout: '30 seconds',
  retry: { initialInterval: '1 second', maximumInterval: '10 minutes', maximumAttempts: 15 },
});

// On a host's queue, which may never have a worker again. So each has a deadline for being picked up.

const hostCallMs = {
  pickUp: 3000,
  /** So that weeks of waiting for a host add little to a history. */
  longestPickUp: 3600_000,
  heartbeat: 4000,
  work: 600_000,
};
const buildCallMs = { pickUp: 30_000, heartbeat: 8000 };

/**
 * For `Hosts.call`. `silences` counts its tries that have had no answer. A caller that `isToldOfDeaths`, of the host or of
 * its worker, needs no quick heartbeat to learn of them.
 */
export function onHost(
  hostId: string,
  summary: string,
  timeScale: number,
  silences: number,
  isToldOfDeaths = false,
): HostActivities {
  const heartbeatMs = hostCallMs.heartbeat * timeScale;
  const pickUpMs = backoffMs(silences, hostCallMs.pickUp, hostCallMs.longestPickUp);
  return proxyActivities<HostActivities>({
    taskQueue: hostQueue(hostId),
    summary: `${summary} on ${hostId}`,
    scheduleToStartTimeout: Math.round(pickUpMs * timeScale),
    heartbeatTimeout: Math.round(Math.max(heartbeatMs, isToldOfDeaths ? slowHeartbeatMs : 0)),
    scheduleToCloseTimeout: Math.round((hostCallMs.work + pickUpMs) * timeScale),
    cancellationType: ActivityCancellationType.TRY_CANCEL,
    // After one attempt, "never picked up" is certain, and another host can be tried at once.
    retry: silences === 0 ? once : { maximumAttempts: 3, initialInterval: '100 ms' },
  });
}

export function onBuildHost(hostId: string, summary: string, timeScale: number): BuildHostActivities {
  return proxyActivities<BuildHostActivities>({
    taskQueue: hostQueue(hostId),
    summary: `${summary} on ${hostId}`,
    scheduleToStartTimeout: Math.round(buildCallMs.pickUp * timeScale),
    heartbeatTimeout: Math.round(buildCallMs.heartbeat * timeScale),
    // The host ends a step that is late, and says so. This is for a host that does not.
    startToCloseTimeout: 2 * buildLimits.stepMs,
    retry: once,
  });
}

export function onHostWithin(hostId: string, ms: number): HostActivities {
  return proxyActivities<HostActivities>({ taskQueue: hostQueue(hostId), scheduleToCloseTimeout: ms, retry: once });
}

// On a user's queue.

export function optionsOfUsersActivity({ taskQueue, timeoutSeconds, patienceSeconds }: UsersActivity): ActivityOptions {
  return {
    taskQueue,
    startToCloseTimeout: Math.ceil(1000 * timeoutSeconds),
    scheduleToCloseTimeout: Math.ceil(1000 * (timeoutSeconds + patienceSeconds)),
    retry: againSlowly,
  };
}
