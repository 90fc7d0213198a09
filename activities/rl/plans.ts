/** Works out what a workflow needs to know of a task. */
import { mapLimited } from '../../domain/async.js';
import type { Keys } from '../../domain/keys.js';
import type { Config } from '../../domain/process/config.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { EnvironmentPlan, TaskPlan } from '../../domain/rl/messages.js';
import { defaultBuildSeconds, type Environment, type Task } from '../../domain/rl/task.js';
import type { Pacing } from '../../domain/sandbox/sandbox.js';
import { originOfBuild } from '../../domain/sandbox/start.js';
import type { Team } from '../../domain/teams/names.js';
import { enrolmentOf } from '../../domain/teams/team.js';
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
/** The part of a plan that an administrator can change, so it is read anew when an old plan is taken up. */
export async function termsOf(
  { teams }: Catalog,
  team: Team,
): Promise<Pick<TaskPlan, 'enrolment' | 'hasPrivatePorts'>> {
  const record = await teams.get(team);
  return { enrolment: enrolmentOf(record), hasPrivatePorts: record.privatePorts || undefined };
}

export type Resolver = Pick<Catalog['templates'], 'resolve'>;

/** Where one team's templates and volumes are found. */
interface Sources {
  readonly templates: Resolver;
  readonly volumes: Catalog['volumes'];
  readonly team: Team;
  readonly keys: Keys;
}

async function planEnvironment(
  { templates, volumes, team, keys }: Sources,
  environment: Environment,
): Promise<EnvironmentPlan> {
  const { template, build } = await templates.resolve(environment.template, team);
  const { container, isStack } = build.defaults;
  const startSeconds =
    (container ? 3 * rlLimits.imageHealthSeconds : 0) +
    (isStack ? (environment.buildTimeoutSeconds ?? defaultBuildSeconds) : 0);
  const mounts = await volumes.mountsFor(team, environment.volumes, build);
  return {
    ...originOfBuild(template, build, keys.unseal(build.defaults.environment), mounts),
    egress: environment.network,
    setupMs: setupMsOf(environment) + 1000 * startSeconds,
  };
}

const planAgent = ({ agent }: Pick<Task, 'agent'>): TaskPlan['agent'] => ({
  egress: agent.network,
  timeoutMs: agent.timeoutSeconds && 1000 * agent.timeoutSeconds,
});

export async function planVerifier(
  sources: Sources,
  { verifier }: Pick<Task, 'verifier'>,
): Promise<TaskPlan['verifier']> {
  return {
    egress: verifier.network,
    timeoutMs: 1000 * verifier.timeoutSeconds,
    collectMs: verifier.collect.reduce((sum, { timeoutSeconds }) => sum + 1000 * timeoutSeconds, 0),
    environment: verifier.environment && (await planEnvironment(sources, verifier.environment)),
  };
}

export async function planTask(
  catalog: Catalog,
  keys: Keys,
  templates: Resolver,
  taskId: string,
  pacing: Pacing,
): Promise<TaskPlan> {
  const task = await catalog.rl.tasks.get(taskId);
  const { name, team, headerRules, environment, rewardStrategy } = task;
  const sources = { templates, volumes: catalog.volumes, team, keys };
  const subtasks =
    task.subtasks &&
    (await mapLimited(task.subtasks, 4, async (subtask) => ({
      name: subtask.name,
      agent: planAgent(subtask),
      verifier: await planVerifier(sources, subtask),
      setupMs: setupMsOf(subtask),
      minRewards: subtask.minRewards,
    })));
  return {
    taskId,
    team,
    ...(await termsOf(catalog, team)),
    headerRules,
    name,
    environment: await planEnvironment(sources, environment),
    agent: planAgent(task),
    verifier: await planVerifier(sources, task),
    pacing,
    needsSurvey: (task.mcpServers ?? task.skillsDir) === undefined ? undefined : true,
    subtasks,
    rewardStrategy,
  };
}
