/** Has each uploaded set of tasks read by a process of its own, since the reader blocks and its input is anybody's. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import type { IncomingMessage } from 'node:http';
import { isIPv6 } from 'node:net';
import type { Readable, Writable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { fileURLToPath } from 'node:url';
import { ignore } from '../../domain/async.js';
import { CoppiceError, type Problem } from '../../domain/errors.js';
import { headerOf } from '../../domain/http/http.js';
import { type ReaderJob, refusedExitCode, taskSetLimits } from '../../domain/rl/task-set.js';
import { makeSetFolder, removeAbandonedSetFolders, removeSetFolder } from '../../storage/rl/set-folders.js';
import { uploadIdleMs, UploadQueue } from '../upload-queue.js';

const readerPath = fileURLToPath(new URL('../../workers/task-sets/main.js', import.meta.url));

async function runReader(job: ReaderJob, archive: IncomingMessage, callerLeft: AbortSignal): Promise<Buffer> {
  callerLeft.throwIfAborted();
  const reader = spawn(process.execPath, [`--max-old-space-size=${taskSetLimits.readerHeapMb}`, readerPath], {
    env: {},
    stdio: ['pipe', 'pipe', 'inherit', 'ipc'],
  });
  const [input, output] = reader.stdio as unknown as [Writable, Readable];
  const stop = (): void => void reader.kill('SIGKILL');
  callerLeft.addEventListener('abort', stop);
  reader.send(job, ignore);
  archive.setTimeout(uploadIdleMs, () => archive.destroy(new Error('it stalled')));
  archive.once('end', () => archive.setTimeout(0)).pipe(input.on('error', ignore));

  const [answer] = await Promise.all([buffer(output), once(reader, 'close')]);
  // A caller that is still sending would not hear a refusal.
  archive.unpipe().resume();
  callerLeft.throwIfAborted();
  if (reader.exitCode === 0) return answer;
  if (reader.exitCode === refusedExitCode) {
    const { type, message } = JSON.parse(String(answer)) as Problem;
    throw new CoppiceError(type, message);
  }
  const hint = `If it needs more than ${taskSetLimits.readerHeapMb} MiB, split the set`;
  throw new CoppiceError(
    'Internal',
    `The reader of the task set died (${reader.signalCode ?? reader.exitCode}). ${hint}`,
  );
}

export class TaskSets {
  readonly #queue = new UploadQueue(taskSetLimits.atOnce, taskSetLimits.waiting);
  readonly #tidied = removeAbandonedSetFolders().catch(ignore);

  /** The reader calls this very server back, with the caller's key, on its plain `port`. */
  constructor(private readonly port: number) {}

  /** Returns an `AddedSet` as JSON. */
  add(request: IncomingMessage, callerLeft: AbortSignal): Promise<Buffer> {
    const { localAddress = '' } = request.socket;
    const url = `http://${isIPv6(localAddress) ? `[${localAddress}]` : localAddress}:${this.port}`;
    const apiKey = headerOf(request, 'x-api-key') ?? '';
    return this.#queue.run(async () => {
      await this.#tidied;
      const folder = await makeSetFolder();
      try {
        return await runReader({ folder, url, apiKey }, request, callerLeft);
      } finally {
        await removeSetFolder(folder);
      }
    });
  }
}
