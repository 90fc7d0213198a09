import { proxyActivities, proxyLocalActivities } from '@temporalio/workflow';
import type { ControlActivities } from '../../activities/control.js';

/** For reads on the path of a call, where a round trip through Temporal would show. */
export const quickly = proxyLocalActivities<ControlActivities>({
  startToCloseTimeout: '2 minutes',
  retry: { maximumAttempts: 1 },
});

/** For a first try at a write on such a path. */
export const briefly = proxyLocalActivities<ControlActivities>({
  startToCloseTimeout: '2 seconds',
  retry: { maximumAttempts: 1 },
});

const patient = {
  startToCloseTimeout: '1 day',
  heartbeatTimeout: '10 seconds',
  retry: { initialInterval: '200 ms', maximumInterval: '5 seconds' },
} as const;

/** For what must happen however long the store is down. */
export const eventually = proxyActivities<ControlActivities>(patient);

export const withinMs = (ms: number): ControlActivities =>
  proxyActivities<ControlActivities>({ ...patient, scheduleToCloseTimeout: ms });
