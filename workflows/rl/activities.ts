import { proxyActivities } from '@temporalio/workflow';
import type { RlControlActivities } from '../../activities/rl/control.js';

/** Tried for as long as the store or a sandbox's workflow gives no answer. */
export const control = proxyActivities<RlControlActivities>({
  startToCloseTimeout: '1 day',
  heartbeatTimeout: '10 seconds',
  retry: { initialInterval: '200 ms', maximumInterval: '5 seconds', nonRetryableErrorTypes: ['NoCapacity'] },
});

/** A turn may need several requests, of up to an hour each. */
export const model = proxyActivities<RlControlActivities>({
  startToCloseTimeout: '1 day',
  heartbeatTimeout: '10 seconds',
  retry: { initialInterval: '500 ms', maximumInterval: '30 seconds' },
});
