export { drainHost, removeHost, watchHost } from './fleet/workflow.js';
export { buildTask } from './rollout/build-task.js';
export { episode, prepareTask } from './episode/workflow.js';
export { rollout } from './rollout/workflow.js';
export { sandbox } from './sandbox/workflow.js';
export { buildBaseTemplate, collectGarbage, collectGarbageHourly } from './collection/workflow.js';
export { buildTemplate } from './templates/workflow.js';
