import { Readable } from 'node:stream';
import { mapLimited } from '../../domain/async.js';
import { messageOf } from '../../domain/errors.js';
import { ApiError, type Connection } from '../connection.js';
import { type TaskBuildOptions, Environments } from './environments.js';
import type { LocalTask, Sender } from './harbor.js';
import { errorOfFaults, type Remark } from './tasks.js';

const tasksAtOnce = 8;

export interface AddedTask {
  readonly taskId: string;
  readonly name: string;
}

export interface Sent {
  readonly added: AddedTask[];
  readonly failed: Remark[];
}

/** Any other answer, or none, would be the same for every task. */
const isTasksOwn = (error: unknown): boolean => !(error instanceof ApiError) || [400, 404, 413].includes(error.status);

/** Uploads, and builds or defers what is missing. A task that fails does not stop the others. */
export async function sendTasks(
  api: Connection,
  tasks: readonly LocalTask[],
  options: TaskBuildOptions,
): Promise<Sent> {
  const environments = new Environments(api, options);
  const sender: Sender = {
    template: (recipe) => environments.templateFor(recipe),
    async files(folder) {
      const archive = folder.pack();
      const upload = () => api.upload<{ id: string }>('POST', '/coppice/v1/task-files', Readable.from([archive]));
      return (await api.patiently(upload)).id;
    },
  };
  const atOnce = tasksAtOnce + (options.buildConcurrency ?? 0);
  const answers = await mapLimited(tasks, atOnce, async (task): Promise<AddedTask | Remark> => {
    try {
      const request = await task.request(sender);
      const { taskId } = await api.patiently(() => api.call<{ taskId: string }>('POST', '/coppice/v1/tasks', request));
      return { taskId, name: task.name };
    } catch (cause) {
      if (!isTasksOwn(cause)) throw new Error(`Task ${task.name}: ${messageOf(cause)}`, { cause });
      return { where: task.where, message: messageOf(cause) };
    }
  });
  return {
    added: answers.filter((answer) => 'taskId' in answer),
    failed: answers.filter((answer) => 'where' in answer),
  };
}

/** Fails with every fault, unless those tasks are to be skipped and some other is left. */
export function requireAdded({ added, failed }: Sent, skipInvalid = false, onSkip?: (remark: Remark) => void) {
  if (failed.length > 0 && (!skipInvalid || added.length === 0)) {
    throw errorOfFaults(`${failed.length} of ${added.length + failed.length} task(s) could not be added:`, failed);
  }
  for (const remark of failed) onSkip?.(remark);
  return added;
}
