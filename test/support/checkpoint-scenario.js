import assert from 'node:assert/strict';

export const countingTask = {
  id: 'counting',
  instruction: 'Count to 2.',
  setup: ': > log',
  verify: 'test "$(echo $(cat log))" = "1 2"',
};

/** Leaves its number in a file and in the memory of the episode's shell. */
export const count = (episode, number) => episode.step(`echo ${number} >> log; counted="$counted ${number}"`);

export const upTo = (last, first = 1) => Array.from({ length: last - first + 1 }, (_, at) => first + at);

/** Takes a step, which finds exactly these numbers in both places. */
export async function assertCounted(episode, numbers) {
  const { output } = await episode.step('echo $(cat log) /$counted');
  assert.equal(output.trim(), [...numbers, '/', ...numbers].join(' '));
}

export async function assertBranchAt(episode, step) {
  const [branch] = await episode.branch(1, step);
  assert.equal(branch.nextIndex, step);
  await assertCounted(branch, upTo(step));
  await branch.close();
}

/** For both drivers. */
export async function branchFromEveryStep(coppice) {
  const episode = await coppice.reset(countingTask, { idleSeconds: 0 });
  for (const number of upTo(4)) await count(episode, number);
  assert.deepEqual((await episode.describe()).checkpoints, upTo(4, 0));
  for (const step of [3, 1, 2]) await assertBranchAt(episode, step);
  const { step, reward } = await episode.grade(2);
  assert.deepEqual([step, reward, (await episode.describe()).grade], [2, 1, null]);
  await assertCounted(episode, upTo(4));
  await episode.close();
}
