import { log } from '@temporalio/workflow';
import { problemOf } from '../../domain/errors.js';
import type { ReportedEvent } from '../../domain/sandbox/event-views.js';
import { webhookLookUp, webhookPost } from '../shared/activity-options.js';
import { toFailure } from '../shared/failures.js';

/** Posts one event to each webhook that wants it. It fails, for Temporal's UI to show, if any never took it. */
export async function deliverEvent(reported: ReportedEvent): Promise<void> {
  const webhookIds = await webhookLookUp.findWebhooks(reported);
  const outcomes = await Promise.allSettled(webhookIds.map((webhookId) => webhookPost.postEvent(webhookId, reported)));
  for (const outcome of outcomes) {
    if (outcome.status === 'fulfilled') continue;
    log.warn('an event was not delivered', { ...problemOf(outcome.reason) });
    throw toFailure(outcome.reason);
  }
}
