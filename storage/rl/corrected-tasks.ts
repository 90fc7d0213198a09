/** A task with corrected tests is another task, which differs only in its verifier. */
import { isDeepStrictEqual } from 'node:util';
import { mapLimited } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import type { Correction } from '../../domain/rl/inspection.js';
import type { Team } from '../../domain/teams/names.js';
import { Bundle, type Bundles } from './bundles.js';
import type { RlCatalog } from './rl-catalog.js';

/** The correction of one task. */
export interface TaskCorrection extends Omit<Correction, 'tasks'> {
  readonly taskId?: string;
}

const isScript = (path: string, text: string): boolean => path.endsWith('.sh') || text.startsWith('#!');

async function withFiles(
  bundles: Bundles,
  team: Team,
  earlierId: string | undefined,
  files: Readonly<Record<string, string>>,
) {
  const entries = earlierId === undefined ? [] : await bundles.read(earlierId);
  const bundle = new Bundle('The tests');
  for (const entry of entries) if (!Object.hasOwn(files, entry.path)) bundle.add(entry);
  for (const [path, given] of Object.entries(files)) {
    const unmarked = given.replace(/^\uFEFF/, '');
    const text = isScript(path, unmarked) ? unmarked.replaceAll('\r\n', '\n') : given;
    bundle.add({ path, type: 'file', mode: 0o755, content: Buffer.from(text) });
  }
  return bundles.put(bundle, team);
}

/** Goes on from the episode's present tests, and gives the new task's id. Nothing if those are its original tests. */
export async function correctTask(
  rl: RlCatalog,
  { taskId: originalId, correctedTaskId = originalId }: { taskId: string; correctedTaskId: string | undefined },
  correction: TaskCorrection,
): Promise<string | undefined> {
  const { taskId = correctedTaskId, command, files } = correction;
  const [original, corrected] = await Promise.all([rl.tasks.get(originalId), rl.tasks.get(taskId)]);
  if (
    (original.subtasks ?? corrected.subtasks) &&
    (taskId !== originalId || command !== undefined || Object.keys(files ?? {}).length > 0)
  ) {
    throw new CoppiceError(
      'BadRequest',
      `Task ${original.name} has subtasks, whose tests cannot be corrected afterwards`,
    );
  }
  const verifier = { ...corrected.verifier, command: command ?? corrected.verifier.command };
  if (files && Object.keys(files).length > 0) {
    verifier.correctedFiles = await withFiles(rl.bundles, original.team, verifier.correctedFiles, files);
  }
  return isDeepStrictEqual(verifier, original.verifier) ? undefined : rl.tasks.addSealed({ ...original, verifier });
}

export async function taskIdsByName({ tasks }: RlCatalog, taskIds: readonly string[]): Promise<Map<string, string>> {
  const byName = new Map<string, string>();
  for (const [name, taskId] of await mapLimited(taskIds, 16, async (id) => [(await tasks.get(id)).name, id] as const)) {
    if ((byName.get(name) ?? taskId) !== taskId) throw new CoppiceError('BadRequest', `Two tasks are named ${name}`);
    byName.set(name, taskId);
  }
  return byName;
}
