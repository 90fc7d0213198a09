import { LRUCache } from 'lru-cache';
import type { z } from 'zod';
import { mapLimited } from '../../domain/async.js';
import { CoppiceError, hasType } from '../../domain/errors.js';
import { type Keys, sha256 } from '../../domain/keys.js';
import type { RolloutPlan } from '../../domain/rl/rollout.js';
import { type Task, type taskRequestSchema, taskSchema } from '../../domain/rl/task.js';
import { sealRules } from '../../domain/secrets/header-rules.js';
import { type Team, withinTeam } from '../../domain/teams/names.js';
import type { ObjectStore } from '../stores/object-store.js';
import { asUnreadable, Records, UnreadableRecord } from '../stores/records.js';
import type { Bundles } from './bundles.js';
import { TaskBuilds } from './task-builds.js';

type Request = z.output<typeof taskRequestSchema>;

type Work = Pick<NonNullable<Request['subtasks']>[number], 'instruction' | 'agent' | 'solution' | 'verifier' | 'files'>;

/** Its subtasks, or else the task itself. */
export function worksOf({ subtasks, instruction, agent, solution, verifier }: Request): Work[] {
  return subtasks ?? (instruction !== undefined && verifier ? [{ instruction, agent, solution, verifier }] : []);
}

function sealed(request: Request, keys: Keys, team: Team): Task {
  const seal = <Part extends { env?: Record<string, string> }>({ env, ...rest }: Part) => ({
    ...rest,
    env: env && keys.seal(env),
  });
  const sealWork = ({ solution, verifier }: Work) => ({
    solution: solution && seal(solution),
    verifier: { ...seal(verifier), environment: verifier.environment && seal(verifier.environment) },
  });
  const [first] = worksOf(request);
  if (!first) throw new CoppiceError('BadRequest', 'A task needs an instruction and a verifier, or subtasks');
  return {
    ...request,
    team,
    headerRules: sealRules(keys, team, request.headerRules),
    instruction: first.instruction,
    agent: first.agent,
    ...sealWork(first),
    environment: seal(request.environment),
    mcpServers: request.mcpServers?.map((server) =>
      'url' in server ? { ...server, headers: server.headers && keys.seal(server.headers) } : server,
    ),
    subtasks: request.subtasks?.map((subtask) => ({ ...subtask, ...sealWork(subtask) })),
  };
}

const taskNotFound = (taskId: string): CoppiceError => new CoppiceError('NotFound', `Task ${taskId} was not found`);

const hasSolution = (task: Task): boolean => (task.subtasks ?? [task]).every(({ solution }) => solution);

/** Tasks are named by their content, and never change. */
export class Tasks {
  readonly builds: TaskBuilds;
  readonly #records: Records<Task>;
  readonly #cache = new LRUCache<string, Task>({
    maxSize: 32 << 20,
    sizeCalculation: (task) => JSON.stringify(task).length,
  });

  constructor(
    store: ObjectStore,
    private readonly bundles: Bundles,
  ) {
    this.#records = new Records(store, 'rl/tasks/', taskSchema);
    this.builds = new TaskBuilds(store);
  }

  async add(request: Request, keys: Keys, team: Team): Promise<string> {
    const parts = worksOf(request).flatMap((work) => [work, work.solution, work.verifier, work.verifier.environment]);
    const fileIds = [request.environment, ...parts].flatMap((part) => part?.files ?? []);
    await mapLimited(fileIds, 4, async (id) => {
      if (!(await this.bundles.has(id, team))) {
        throw new CoppiceError('BadRequest', `No files with the id ${id} were uploaded`);
      }
    });
    const taskId = keys.digest(`task ${withinTeam(team, JSON.stringify(request))}`);
    await this.#records.update(taskId, (current) => current ?? sealed(request, keys, team), { replaceDamaged: true });
    return taskId;
  }

  /** One that is made of stored tasks' parts. */
  async addSealed(task: Task): Promise<string> {
    const taskId = sha256(JSON.stringify(task)).slice(0, 20);
    await this.#records.update(taskId, (current) => current ?? task, { replaceDamaged: true });
    return taskId;
  }

  /** One that cannot be read fails its own group, later, and not the whole rollout. */
  async requireRunnable({ tasks, policy, team }: RolloutPlan): Promise<void> {
    await mapLimited([...new Set(tasks)], 16, async (taskId) => {
      const task = await this.getOwn(taskId, team).catch(asUnreadable);
      if (policy.type === 'oracle' && !(task instanceof UnreadableRecord) && !hasSolution(task)) {
        throw new CoppiceError('BadRequest', `Task ${task.name} has no solution for the oracle to run`);
      }
    });
  }

  async get(taskId: string): Promise<Task> {
    const task = this.#cache.get(taskId) ?? (await this.#records.get(taskId));
    if (!task) throw taskNotFound(taskId);
    this.#cache.set(taskId, task);
    return task;
  }

  /** For an id that a caller has given. */
  async getOwn(taskId: string, team: Team): Promise<Task> {
    const task = await this.get(taskId);
    if (task.team !== team) throw taskNotFound(taskId);
    return task;
  }

  /** For work on many tasks, which one that is gone or damaged must not stop. */
  getIfReadable(taskId: string): Promise<Task | undefined> {
    return this.get(taskId).catch((error: unknown) => {
      if (!hasType(error, 'NotFound', 'Corrupt')) throw error;
      return undefined;
    });
  }
}
