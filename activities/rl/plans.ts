/** Works out what a workflow needs to know of a task. */
import { mapLimited } from '../../domain/async.js';
import type { Config } from '../../domain/process/config.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { EnvironmentPlan, TaskPlan } from '../../domain/rl/messages.js';
import { defaultBuildSeconds, type Environment, type Task } from '../../domain/rl/task.js';
import type { Pacing } from '../../domain/sandbox/sandbox.js';
import { originOfBuild } from '../../domain/sandbox/start.js';
import type { Catalog } from '../../storage/catalog/catalog.js';

/** A rollout's episodes wait for room, where a caller who is waiting would rather be told. */
const patientQueueMs = 600_000;

export const pacingOf = ({ timeScale, queueSeconds }: Config, waitsForRoom: boolean): Pacing => ({
  timeScale,
  queueMs: waitsForRoom ? patientQueueMs : 1000 * queueSeconds,
});

/** The longest that a set-up command and a health check can take. */
function setupMsOf({
  setup,
  setupTimeoutSeconds,
  healthcheck: check,
}: Pick<Environment, 'setup' | 'setupTimeoutSeconds' | 'healthcheck'>): number {
  const tries = check ? (check.retries + 1) * (check.timeoutSeconds + check.intervalSeconds) : 0;
  const grace = check ? check.startPeriodSeconds + check.startIntervalSeconds : 0;
  return 1000 * ((setup === undefined ? 0 : setupTimeoutSeconds) + tries + grace);
}

/** What says which snapshot a template's sandboxes start from. */
export type Resolver = Pick<Catalog['templates'], 'resolve'>;

async function planEnvironment(templates: Resolver, environment: Environment): Promise<EnvironmentPlan> {
  const { template, build } = await templates.resolve(environment.template);
  const { container, isStack } = build.defaults;
  const startSeconds =
    (container ? 3 * rlLimits.imageHealthSeconds : 0) +
    (isStack ? (environment.buildTimeoutSeconds ?? defaultBuildSeconds) : 0);
  return {
    ...originOfBuild(template, build),
    egress: environment.network,
    setupMs: setupMsOf(environment) + 1000 * startSeconds,
  };
}

const planAgent = ({ agent }: Pick<Task, 'agent'>): TaskPlan['agent'] => ({
  egress: agent.network,
  timeoutMs: agent.timeoutSeconds && 1000 * agent.timeoutSeconds,
});

export async function planVerifier(
  templates: Resolver,
  { verifier }: Pick<Task, 'verifier'>,
): Promise<TaskPlan['verifier']> {
  return {
    egress: verifier.network,
    timeoutMs: 1000 * verifier.timeoutSeconds,
    collectMs: verifier.collect.reduce((sum, { timeoutSeconds }) => sum + 1000 * timeoutSeconds, 0),
    environment: verifier.environment && (await planEnvironment(templates, verifier.environment)),
  };
}

export async function planTask(
  catalog: Catalog,
  templates: Resolver,
  taskId: string,
  pacing: Pacing,
): Promise<TaskPlan> {
  const task = await catalog.rl.tasks.get(taskId);
  const { name, environment, rewardStrategy } = task;
  const subtasks =
    task.subtasks &&
    (await mapLimited(task.subtasks, 4, async (subtask) => ({
      name: subtask.name,
      agent: planAgent(subtask),
      verifier: await planVerifier(templates, subtask),
      setupMs: setupMsOf(subtask),
      minRewards: subtask.minRewards,
    })));
  return {
    taskId,
    name,
    environment: await planEnvironment(templates, environment),
    agent: planAgent(task),
    verifier: await planVerifier(templates, task),
    pacing,
    needsSurvey: (task.mcpServers ?? task.skillsDir) === undefined ? undefined : true,
    subtasks,
    rewardStrategy,
  };
}
