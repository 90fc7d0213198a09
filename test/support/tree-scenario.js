import assert from 'node:assert/strict';
import { agentStepsOf, commandOf, resultOf } from './agent-scenario.js';
import { allResults, rlClient } from './rl.js';

/** Its reward is the sum of what its steps logged, so each leaf's shows which steps its guest has run. */
export const loggingTask = {
  id: 'log',
  instruction: 'Log.',
  setup: 'echo 0 > /tmp/log; chmod 666 /tmp/log',
  verify: 'echo $(($(paste -sd+ /tmp/log))) > /logs/verifier/reward.txt',
};

/** A model whose every sample logs a number of its own. */
export function countingScript(steps) {
  let samples = 0;
  return ({ outputs }) => (outputs.length < steps ? `echo ${++samples} >> /tmp/log; cat /tmp/log` : undefined);
}

/** Checks rewards, lineage and nodes against the trajectories alone. Returns how many distinct steps there are. */
export async function assertTreeIsTrue(cluster, results) {
  const leaves = await Promise.all(
    results.map(async (result) => {
      assert.equal(result.outcome, 'completed', result.error);
      const steps = agentStepsOf(await cluster.call('GET', result.trajectory));
      const logged = steps.flatMap((step) => /\d+/.exec(commandOf(step) ?? '')?.map(Number) ?? []);
      assert.equal(
        result.reward,
        logged.reduce((sum, number) => sum + number),
      );
      assert.ok(resultOf(steps.at(-2)).endsWith(`0\n${logged.join('\n')}\n`));
      return { ...result, ids: steps.map((step) => `${step.timestamp} ${commandOf(step)}`) };
    }),
  );
  const sharedBy = (a, b) => a.ids.findIndex((id, at) => id !== b.ids[at]);
  for (const leaf of leaves) {
    for (const { episode, step } of leaf.lineage) {
      assert.equal(
        sharedBy(
          leaf,
          leaves.find((other) => other.episode === episode),
        ),
        step,
      );
    }
    const partings = leaves.filter((other) => other !== leaf).map((other) => sharedBy(leaf, other));
    const expected = [...new Set(partings)]
      .filter(Boolean)
      .sort()
      .map((step) => {
        const below = leaves.filter((other) => other === leaf || sharedBy(leaf, other) >= step);
        return [step, below.length, below.reduce((sum, { reward }) => sum + reward, 0) / below.length];
      });
    assert.deepEqual(
      leaf.nodes.map(({ step, leaves: count, meanReward }) => [step, count, meanReward]),
      expected,
    );
  }
  return new Set(leaves.flatMap(({ ids }) => ids)).size;
}

/** `policy` asks a model that follows `countingScript`. */
export async function growTree(cluster, policy) {
  const request = { tasks: [loggingTask], policy, groupSize: 3, tree: { rounds: 2 } };
  const results = await allResults(await rlClient(cluster).startRollout(request));
  await assertTreeIsTrue(cluster, results);
  assert.deepEqual(
    results.map(({ lineage }) => lineage.length > 0),
    [false, true, true],
  );
}
