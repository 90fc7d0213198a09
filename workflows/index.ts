/** Every workflow type. These names are public interface. In each folder, start with workflow.ts. */
export { fillIndexes } from './collection/indexes.js';
export { collectGarbage, collectGarbageHourly, countGarbage, removeRollout } from './collection/workflow.js';
export { episode } from './episode/workflow.js';
export { drainHost } from './fleet/drain.js';
export { removeHost } from './fleet/remove.js';
export { surveyFleet } from './fleet/survey.js';
export { watchHost } from './fleet/workflow.js';
export { regradeRollout } from './inspection/regrade.js';
export { blameEpisode, branchKeptEpisode, diffEpisode, forkEpisode, gradeEpisode } from './inspection/workflow.js';
export { buildTask } from './rollout/build-task.js';
export { growTree } from './rollout/grow-tree.js';
export { prepareTask } from './rollout/prepare-task.js';
export { rolloutWindow } from './rollout/window.js';
export { keepRecipes } from './rollout/windows.js';
export { rollout } from './rollout/workflow.js';
export { sandbox } from './sandbox/workflow.js';
export { buildBaseTemplate } from './templates/base-template.js';
export { bootTemplate, buildTemplate } from './templates/workflow.js';
