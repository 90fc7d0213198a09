import { uuid4, workflowInfo } from '@temporalio/workflow';
import { CoppiceError } from '../../domain/errors.js';

/** Random, and the same in a replay. */
export const newId = (): string => uuid4().replaceAll('-', '').slice(-18);

export function idInWorkflowId(kind: 'episode' | 'rollout'): string {
  // The id of a rollout's episode is the rollout's, and more.
  const maxLength = kind === 'episode' ? 64 : 40;
  const id = new RegExp(`^${kind}-([a-z0-9]{1,${maxLength}})$`).exec(workflowInfo().workflowId)?.[1];
  if (id !== undefined) return id;
  throw new CoppiceError(
    'BadRequest',
    `The workflow's id must be ${kind}- and then up to 40 lowercase letters and digits`,
  );
}
