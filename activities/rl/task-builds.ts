import { setTimeout as sleep } from 'node:timers/promises';
import { Context } from '@temporalio/activity';
import { ignore, mapLimited } from '../../domain/async.js';
import type { BuildRef } from '../../domain/templates/build.js';
import type { BuildTaskInput, BuildTurn } from '../../domain/rl/messages.js';
import { type Need, needsOf } from '../../storage/rl/task-builds.js';
import type { Tasks } from '../../storage/rl/tasks.js';
import { asUnreadable } from '../../storage/stores/records.js';

const pollMs = 1000;

const claimantOf = ({ rolloutId, attempt }: BuildTaskInput, owner: string) => ({
  round: `${rolloutId} ${attempt}`,
  owner,
});

/** Whatever cannot be read is passed over here, and fails the set-up of the tasks that need it. */
async function readableNeeds(tasks: Tasks, taskId: string): Promise<Need[]> {
  const task = await tasks.getIfReadable(taskId);
  return task ? needsOf(task) : [];
}

/** The places of the tasks that lack a template. Those that need the same builds are together. */
export async function findUnbuilt(tasks: Tasks, taskIds: readonly string[]): Promise<number[][]> {
  const needs = await mapLimited(taskIds, 16, (taskId) => readableNeeds(tasks, taskId));
  const missing = new Set<string>();
  const byTemplate = new Map(needs.flat().map((need) => [need.template, need]));
  await mapLimited([...byTemplate.values()], 16, async ({ template, team }) => {
    await tasks.builds.noteUse(template, team).catch(ignore);
    if ((await tasks.builds.isBuilt(template, team).catch(asUnreadable)) !== false) return;
    missing.add(template);
    await tasks.builds.keep(template, team).catch(asUnreadable);
  });
  const sharers = new Map<string, number[]>();
  for (const [group, all] of needs.entries()) {
    const lacking = all.filter(({ template }) => missing.has(template));
    if (lacking.length === 0) continue;
    const key = JSON.stringify(lacking);
    if (!sharers.has(key)) sharers.set(key, []);
    sharers.get(key)?.push(group);
  }
  return [...sharers.values()];
}

export async function keepRecipes(tasks: Tasks, taskIds: readonly string[]): Promise<void> {
  await mapLimited([...new Set(taskIds)], 16, async (taskId) => {
    for (const { template, team } of await readableNeeds(tasks, taskId)) {
      await tasks.builds.noteUse(template, team).catch(ignore);
      await tasks.builds.keep(template, team).catch(asUnreadable);
    }
  });
}

export function taskBuildActivities(tasks: Tasks) {
  return {
    /** Effect: the recipes and uploads that these tasks wait for are kept for another while. */
    keepRecipes: (taskIds: readonly string[]) => keepRecipes(tasks, taskIds),

    /** Effect, if it answers `claimed`: the build reads `building`, and `owner` must run it or give it up. */
    async claimBuild(input: BuildTaskInput, owner: string): Promise<BuildTurn> {
      for (const need of needsOf(await tasks.get(input.taskId))) {
        const turn = await tasks.builds.claim(need, claimantOf(input, owner));
        if (turn.state !== 'built') return turn;
      }
      return { state: 'built' };
    },

    /** Changes nothing. Returns once there is no other build to wait for. */
    async awaitBuildTurn(input: BuildTaskInput, owner: string): Promise<void> {
      const signal = Context.current().cancellationSignal;
      for (const need of needsOf(await tasks.get(input.taskId))) {
        const stateNow = async () => (await tasks.builds.standingOf(need, claimantOf(input, owner))).state;
        let state = await stateNow();
        for (; state === 'busy'; state = await stateNow()) await sleep(pollMs, undefined, { signal });
        if (state !== 'built') return;
      }
    },

    /** Effect: the build no longer reads `building`. */
    giveUpBuild: (build: BuildRef, message: string) => tasks.builds.giveUp(build, message),
  };
}
