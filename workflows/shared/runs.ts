/** When a workflow should continue as new. */
import { workflowInfo } from '@temporalio/workflow';
import { CoppiceError } from '../../domain/errors.js';

/** Temporal allows 2,000 updates and 51,200 events in a run; far fewer keep replays quick. Replays depend on these. */
export const maxEventsPerRun = {
  sandbox: 2500,
  episode: 2000,
  rollout: 2000,
  watchHost: 2000,
  collection: 500,
} as const;
/** Temporal ends a run at 50 MiB, and each of the ten updates that it lets in at once may add 3.4 MB. */
const overdueBytes = 12 << 20;

export const isRunTooLong = (type: 'sandbox' | 'episode' | 'rollout'): boolean =>
  workflowInfo().continueAsNewSuggested || workflowInfo().historyLength > maxEventsPerRun[type];

export const isEpisodeRunOverdue = (): boolean =>
  workflowInfo().historyLength > 4 * maxEventsPerRun.episode || workflowInfo().historySize > overdueBytes;

/** Refusing newcomers lets the handlers in progress finish, so that the next run can begin. Callers try again. */
export const continuingAsNew = (): CoppiceError => new CoppiceError('Busy', 'The workflow is continuing as new');
