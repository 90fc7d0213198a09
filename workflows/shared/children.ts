import { WorkflowExecutionAlreadyStartedError } from '@temporalio/common';
import { ChildWorkflowCancellationType, ParentClosePolicy } from '@temporalio/workflow';
import type { Team } from '../../domain/teams/names.js';

/** Options for a child that lives on, whatever becomes of the workflow that started it. */
export const outlivesParent = {
  parentClosePolicy: ParentClosePolicy.ABANDON,
  cancellationType: ChildWorkflowCancellationType.ABANDON,
} as const;

/** So that the API knows whose a child is before it has run. */
export const ownerMemo = (team: Team) => (team === undefined ? undefined : { team });

/** For `catch`, where a child's id comes from the call, so that a repeat of the call starts no second child. */
export function ignoreIfAlreadyStarted(error: unknown): void {
  if (!(error instanceof WorkflowExecutionAlreadyStartedError)) throw error;
}
