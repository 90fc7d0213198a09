/** A set of tasks that is uploaded whole, for the server to read. */
import { z } from 'zod';
import { taskIdSchema } from './task.js';

/** docs/task-sets.md lists them. */
export const taskSetLimits = {
  /** Of the archive, and of the files in it. */
  bytes: 32 * 2 ** 30,
  entries: 1_000_000,
  optionsBytes: 1 << 20,
  readerHeapMb: 2048,
  atOnce: 8,
  waiting: 256,
} as const;

const remarksSchema = z.array(z.object({ where: z.string(), message: z.string() }));

export const addedSetSchema = z.object({
  tasks: z.array(z.object({ taskId: taskIdSchema, name: z.string(), instruction: z.string() })),
  skipped: remarksSchema,
  notes: remarksSchema,
});
export type AddedSet = z.infer<typeof addedSetSchema>;

/** What the API tells the process that reads a set. The archive is on its standard input. */
export interface ReaderJob {
  readonly folder: string;
  readonly url: string;
  readonly apiKey: string;
}

/** The reader prints an `AddedSet` and exits with 0, or prints a `Problem` and exits with this. */
export const refusedExitCode = 64;
