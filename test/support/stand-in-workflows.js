/** The real rollout, with children that report at once. The set-up of the task `fff…` never does. */
import { condition, getExternalWorkflowHandle, workflowInfo } from '@temporalio/workflow';
import { model } from '../../dist/workflows/shared/activity-options.js';

export { rollout } from '../../dist/workflows/index.js';

const report = (rolloutId) =>
  getExternalWorkflowHandle(`rollout-${rolloutId}`).signal('report', { workflowId: workflowInfo().workflowId });

export const prepareTask = ({ rolloutId, taskId }) =>
  /^f+$/.test(taskId) ? condition(() => false) : report(rolloutId);
export const episode = ({ rollout: { rolloutId } }) => report(rolloutId);

/** One turn, as an episode asks for it. */
export const askModel = (policy) => model.askModel(policy, {}, 1e7);
