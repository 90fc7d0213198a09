import type { z } from 'zod';
import { mapLimited } from '../../domain/async.js';
import { checked } from '../../domain/checked.js';
import type { Keys } from '../../domain/keys.js';
import type { idOrLightTaskSchema } from '../../domain/rl/episode.js';
import { requestOfLightTask, taskRequestSchema } from '../../domain/rl/task.js';
import type { Team } from '../../domain/teams/names.js';
import type { Catalog } from '../../storage/catalog/catalog.js';

/** Stores the light tasks among them, so that no history holds one. None is stored if any names an unknown template. */
export async function taskIdsOf(
  tasks: readonly z.output<typeof idOrLightTaskSchema>[],
  { rl, templates, volumes }: Catalog,
  keys: Keys,
  team: Team,
): Promise<string[]> {
  const requests = tasks.map((task) =>
    typeof task === 'string' ? task : checked(taskRequestSchema, requestOfLightTask(task)),
  );
  const names = new Set(requests.flatMap((task) => (typeof task === 'string' ? [] : task.environment.template)));
  await mapLimited([...names], 8, (name) => templates.resolve(name, team));
  await volumes.requireNamed(
    team,
    requests.flatMap((task) => (typeof task === 'string' ? [] : (task.environment.volumes ?? []))),
  );
  return mapLimited(requests, 16, async (task) => (typeof task === 'string' ? task : rl.tasks.add(task, keys, team)));
}
