import { workflowInfo } from '@temporalio/workflow';
import { CoppiceError } from '../../domain/errors.js';

/** Temporal allows 2,000 updates and 51,200 events in a run; far fewer keep replays quick. */
const maxEventsPerRun = 2000;
/** Temporal ends a run at 50 MiB, and each of the ten updates that it lets in at once may add 3.4 MB. */
const overdueBytes = 12 << 20;

export const isRunTooLong = (): boolean =>
  workflowInfo().continueAsNewSuggested || workflowInfo().historyLength > maxEventsPerRun;

export const isRunOverdue = (): boolean =>
  workflowInfo().historyLength > 4 * maxEventsPerRun || workflowInfo().historySize > overdueBytes;

export function idInWorkflowId(kind: 'episode' | 'rollout'): string {
  const [, id] =
    new RegExp(`^${kind}-([a-z0-9]{1,${kind === 'episode' ? 64 : 40}})$`).exec(workflowInfo().workflowId) ?? [];
  if (id !== undefined) return id;
  throw new CoppiceError(
    'BadRequest',
    `The workflow's id must be ${kind}- and then up to 40 lowercase letters and digits`,
  );
}
