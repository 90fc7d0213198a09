/** Adds an unpacked set of tasks with the client's own reader, through the routes that the client uses. */
import { existsSync, readdirSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { z } from 'zod';
import { ApiError, type Connection, isPassing } from '../../client/connection.js';
import { taskOptionsSchema } from '../../client/tasks/options.js';
import { requireAdded, sendTasks } from '../../client/tasks/send.js';
import { readTasks, type Remark } from '../../client/tasks/tasks.js';
import { readText } from '../../client/text-files.js';
import { checked } from '../../domain/checked.js';
import { CoppiceError, type ErrorType, messageOf } from '../../domain/errors.js';
import { rolloutRequestSchema } from '../../domain/rl/rollout.js';
import type { AddedSet } from '../../domain/rl/task-set.js';
import { optionsName, sourceName } from './unpack.js';

const optionsSchema = taskOptionsSchema.extend({
  /** Where the caller has the set, for messages. */
  path: z.string().min(1).max(4096).optional(),
  variables: z.record(z.string(), z.string()).default({}),
  deferBuilds: z.boolean().default(false),
  buildConcurrency: rolloutRequestSchema.shape.buildConcurrency,
});

function optionsIn(folder: string): z.output<typeof optionsSchema> {
  const file = join(folder, optionsName);
  try {
    return checked(optionsSchema, existsSync(file) ? JSON.parse(readText(file)) : {});
  } catch (error) {
    throw new CoppiceError('BadRequest', `${optionsName}: ${messageOf(error).replaceAll(file, 'it')}`);
  }
}

function nameOfSetIn(source: string): string {
  const [name, ...others] = existsSync(source) ? readdirSync(source) : [];
  if (name !== undefined && others.length === 0) return name;
  throw new CoppiceError('BadRequest', `The archive must hold exactly one folder or file under ${sourceName}/`);
}

/** `sendTasks` gives an answer of the server's as the cause only if no task is to blame for it. */
function typeOf(error: unknown): ErrorType {
  if (!(error instanceof Error && error.cause instanceof ApiError)) return 'BadRequest';
  return isPassing(error.cause) ? 'Unavailable' : 'Internal';
}

/** Whatever it returns or throws names the caller's paths. */
export async function addUnpacked(api: Connection, folder: string): Promise<AddedSet> {
  const source = join(folder, sourceName);
  const name = nameOfSetIn(source);
  const { path = name, variables, deferBuilds, buildConcurrency, ...taskOptions } = optionsIn(folder);
  const top = join(source, name);
  const forCaller = (text: string): string =>
    text
      .replaceAll(`${top}/`, () => join(path, '_').slice(0, -1))
      .replaceAll(top, () => path)
      .replaceAll(source, () => dirname(path));
  const shown = ({ where, message }: Remark): Remark => ({ where: forCaller(where), message: forCaller(message) });

  const skipped: Remark[] = [];
  const onSkip = (remark: Remark): void => void skipped.push(shown(remark));
  try {
    const tasks = await readTasks(top, { ...taskOptions, variables }, onSkip);
    const sent = await sendTasks(api, tasks, { deferBuilds, buildConcurrency });
    const instructions = new Map(tasks.map((task) => [task.name, task.instruction]));
    const added = requireAdded(sent, taskOptions.skipInvalid, onSkip);
    return {
      tasks: added.map((task) => ({ ...task, instruction: instructions.get(task.name) ?? '' })),
      skipped,
      notes: tasks.flatMap(({ where, notes }) => notes.map((message) => shown({ where, message }))),
    };
  } catch (cause) {
    throw new CoppiceError(typeOf(cause), forCaller(messageOf(cause)));
  }
}
