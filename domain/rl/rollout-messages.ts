/** What a rollout hears from its children, and hands to its activities. */

/** A group's episodes, as they are handed over to be published. */
export interface FinishedGroup {
  readonly group: number;
  readonly taskId: string;
  readonly preparedId: string;
  readonly members: readonly { readonly member: number; readonly episodeId: string; readonly attempts: number }[];
  /** Why it could not be set up. */
  readonly error?: string;
}

/** Sent by a rollout's children as they end. */
export interface Report {
  readonly workflowId: string;
  readonly error?: string;
  readonly mayRetry?: boolean;
}
