export { drainHost, removeHost, watchHost } from './fleet.js';
export { buildTask } from './rl/build-task-workflow.js';
export { episode, prepareTask } from './rl/episode-workflow.js';
export { rollout } from './rl/rollout-workflow.js';
export { sandbox } from './sandbox/workflow.js';
export { buildBaseTemplate, collectGarbage, collectGarbageHourly } from './storage.js';
export { buildTemplate } from './template-build.js';
