/** The process in which the API reads one uploaded set of tasks. It has none of the API's variables. */
import { once } from 'node:events';
import { Connection } from '../../client/connection.js';
import { problemOf } from '../../domain/errors.js';
import { type ReaderJob, refusedExitCode } from '../../domain/rl/task-set.js';
import { removeSetFolder } from '../../storage/rl/set-folders.js';
import { addUnpacked } from './add.js';
import { unpack } from './unpack.js';

function answer(value: unknown, exitCode: number): void {
  process.stdout.write(JSON.stringify(value), () => process.exit(exitCode));
}

const [{ folder, url, apiKey }] = (await once(process, 'message')) as [ReaderJob];
// The API has died, and so cannot tidy up.
process.once('disconnect', () => void removeSetFolder(folder).finally(() => process.exit(1)));
try {
  await unpack(process.stdin, folder);
  answer(await addUnpacked(new Connection({ url, apiKey }), folder), 0);
} catch (error) {
  const { type, message } = problemOf(error);
  if (process.connected) answer({ type, message: message.replaceAll(`${folder}/`, '') }, refusedExitCode);
}
