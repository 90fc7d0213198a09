/** Reads and checks a set of tasks. Nothing here talks to a server. */
import { relative } from 'node:path';
import { checked } from '../../domain/checked.js';
import { messageOf } from '../../domain/errors.js';
import {
  defaultVerifierSeconds,
  type LightTask,
  lightTaskSchema,
  requestOfLightTask,
  taskRequestSchema,
} from '../../domain/rl/task.js';
import { storableMetadata } from '../../domain/rl/task-metadata.js';
import { type LocalTask, readHarborTask, type Sender } from './harbor.js';
import { type ReadOptions, type TaskOptions, taskOptionsSchema } from './options.js';
import { scaledSeconds } from './overrides.js';
import { selectSources, type Source } from './sources.js';

const maxFaultsShown = 20;

/** Lets a task be checked whole before anything is sent. */
const dryRunSender: Sender = { template: () => Promise.resolve('base'), files: () => Promise.resolve('0'.repeat(64)) };

/** Something to say of one task. */
export interface Remark {
  readonly where: string;
  readonly message: string;
}

export interface TaskSet {
  readonly accepted: LocalTask[];
  readonly refused: Remark[];
}

type RequestedOptions = TaskOptions & Partial<Pick<ReadOptions, 'purpose' | 'variables'>>;

function readLightTask(where: string, light: unknown, options: ReadOptions): LocalTask {
  const task = checked(lightTaskSchema, light);
  const asGiven = requestOfLightTask(task);
  const timeoutSeconds = scaledSeconds(defaultVerifierSeconds, 'verifier', options);
  const request = { ...asGiven, verifier: { ...asGiven.verifier, timeoutSeconds } };
  const hasSolution = request.solution !== undefined;
  const { name, instruction } = request;
  const { notes } = storableMetadata(task.metadata);
  return { name, instruction, where, hasSolution, notes, request: () => Promise.resolve(request) };
}

async function readSource(source: Source, options: ReadOptions): Promise<LocalTask> {
  if ('fault' in source) throw new Error(source.fault);
  const task =
    'folder' in source
      ? await readHarborTask(source.folder, options)
      : readLightTask(source.where, source.light, options);
  checked(taskRequestSchema, await task.request(dryRunSender));
  if (options.purpose === 'oracle' && !task.hasSolution) {
    throw new Error('the oracle needs a solution, and it has none');
  }
  return task;
}

function causeOf(error: unknown): string {
  const line = error instanceof Error && 'line' in error ? ` (task.toml, line ${String(error.line)})` : '';
  return (messageOf(error).split('\n\n')[0] ?? '').replaceAll('\n', ' ') + line;
}

/** Results go by name, and Harbor lets folders share one. */
function withDistinctNames(tasks: readonly LocalTask[], top: string): LocalTask[] {
  const counts = new Map<string, number>();
  for (const { name } of tasks) counts.set(name, (counts.get(name) ?? 0) + 1);
  return tasks.map((task) => {
    if (counts.get(task.name) === 1) return task;
    const name = `${task.name} (${relative(top, task.where)})`;
    return { ...task, name, request: async (sender) => ({ ...(await task.request(sender)), name }) };
  });
}

export async function checkTasks(
  from: string | readonly LightTask[],
  requested: RequestedOptions = {},
): Promise<TaskSet> {
  const { purpose, variables = process.env, ...given } = requested;
  const options = { ...checked(taskOptionsSchema, given), purpose, variables };
  const accepted: LocalTask[] = [];
  const refused: Remark[] = [];
  const linesByName = new Map<string, string>();
  for (const source of selectSources(from, options)) {
    // As in Harbor, a task that is skipped does not count.
    if (accepted.length + (options.skipInvalid ? 0 : refused.length) === options.nTasks) break;
    try {
      const task = await readSource(source, options);
      const earlier = linesByName.get(task.name);
      if (earlier !== undefined && typeof from === 'string') {
        throw new Error(`the name ${task.name} is also that of ${earlier}`);
      }
      if ('light' in source) linesByName.set(task.name, source.where);
      accepted.push(task);
    } catch (error) {
      refused.push({ where: source.where, message: causeOf(error) });
    }
  }
  return { accepted: typeof from === 'string' ? withDistinctNames(accepted, from) : accepted, refused };
}

export function errorOfFaults(heading: string, faults: readonly Remark[]): Error {
  const lines = faults.slice(0, maxFaultsShown).map(({ where, message }) => `${where}: ${message}`);
  if (faults.length > maxFaultsShown) lines.push(`and ${faults.length - maxFaultsShown} more`);
  return new Error([heading, ...lines].join('\n  '));
}

/** Fails with every fault that it finds, unless those tasks are to be skipped and some other is left. */
export async function readTasks(
  from: string | readonly LightTask[],
  requested: RequestedOptions = {},
  onSkip?: (remark: Remark) => void,
): Promise<LocalTask[]> {
  const { accepted, refused } = await checkTasks(from, requested);
  if (refused.length > 0 && (!requested.skipInvalid || accepted.length === 0)) {
    const total = accepted.length + refused.length;
    throw errorOfFaults(`${refused.length} of ${total} task(s) cannot run, so none was started:`, refused);
  }
  for (const remark of refused) onSkip?.(remark);
  return accepted;
}
