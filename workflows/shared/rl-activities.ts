import { proxyActivities } from '@temporalio/workflow';
import type { RlControlActivities } from '../../activities/rl/control.js';

/** Tried for as long as the store or a sandbox's workflow gives no answer. One that refuses is soon given up on. */
export const control = proxyActivities<RlControlActivities>({
  startToCloseTimeout: '1 day',
  heartbeatTimeout: '10 seconds',
  retry: { initialInterval: '200 ms', maximumInterval: '5 seconds', nonRetryableErrorTypes: ['NoCapacity'] },
});

/** A turn may need several requests, of up to an hour each. Most episodes are waiting for one, and each beat is billed. */
export const model = proxyActivities<RlControlActivities>({
  startToCloseTimeout: '1 day',
  heartbeatTimeout: '60 seconds',
  retry: { initialInterval: '500 ms', maximumInterval: '30 seconds' },
});
