/** Works out what a workflow needs to know of a task. */
import type { Config } from '../../domain/process/config.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { EnvironmentPlan, TaskPlan } from '../../domain/rl/messages.js';
import type { Environment, Task } from '../../domain/rl/task.js';
import type { Pacing } from '../../domain/sandbox/sandbox.js';
import { originOfBuild } from '../../domain/sandbox/start.js';
import type { Catalog } from '../../storage/catalog/catalog.js';

/** A rollout's episodes wait for room, where a caller who is waiting would rather be told. */
const patientQueueMs = 600_000;

export const pacingOf = ({ timeScale, queueSeconds }: Config, waitsForRoom: boolean): Pacing => ({
  timeScale,
  queueMs: waitsForRoom ? patientQueueMs : 1000 * queueSeconds,
});

async function planEnvironment({ templates }: Catalog, environment: Environment): Promise<EnvironmentPlan> {
  const { template: name, network, setup, setupTimeoutSeconds, healthcheck: check } = environment;
  const { template, build } = await templates.resolve(name);
  const tries = check ? (check.retries + 1) * (check.timeoutSeconds + check.intervalSeconds) : 0;
  return {
    ...originOfBuild(template, build),
    egress: network,
    setupMs:
      1000 *
      ((setup === undefined ? 0 : setupTimeoutSeconds) +
        tries +
        (build.defaults.container ? 3 * rlLimits.imageHealthSeconds : 0) +
        (check ? check.startPeriodSeconds + check.startIntervalSeconds : 0)),
  };
}

export async function planVerifier(catalog: Catalog, { verifier }: Task): Promise<TaskPlan['verifier']> {
  return {
    egress: verifier.network,
    timeoutMs: 1000 * verifier.timeoutSeconds,
    collectMs: verifier.collect.reduce((sum, { timeoutSeconds }) => sum + 1000 * timeoutSeconds, 0),
    environment: verifier.environment && (await planEnvironment(catalog, verifier.environment)),
  };
}

export async function planTask(catalog: Catalog, taskId: string, pacing: Pacing): Promise<TaskPlan> {
  const task = await catalog.rl.tasks.get(taskId);
  const { name, environment, agent } = task;
  return {
    taskId,
    name,
    environment: await planEnvironment(catalog, environment),
    agent: { egress: agent.network, timeoutMs: agent.timeoutSeconds && 1000 * agent.timeoutSeconds },
    verifier: await planVerifier(catalog, task),
    pacing,
  };
}
