import { requestOfLightTask } from '../../dist/domain/rl/task.js';
import { startChatServer } from '../support/chat-server.js';
import { allResults, rlClient } from '../support/rl.js';
import { timeScale, until } from '../support/wait.js';

const taskCount = 2;
const groupSize = 2;
const steps = 3;

/** Each command depends on the last one's output, on a file and on a variable, so a lost or repeated step shows. */
export function summingScript({ instruction, outputs }) {
  const last = Number(outputs.at(-1) ?? instruction);
  return outputs.length < steps ? `sum=$((sum + ${last} + $(wc -l < log))); echo $sum | tee -a log` : undefined;
}

export const summingTask = (id) => ({
  id: String(id),
  instruction: String(id),
  setup: 'echo set up >> log',
  verify: 'echo "$(tail -1 log).$(wc -l < log)" > /logs/verifier/reward.txt',
});

export const rewardOfSummingTask = (id) => Number(`${4 * id + 11}.4`);

/** Small rollouts whose rewards are known. An episode may end with no reward, but never with another. */
export class Rollouts {
  violations = [];
  counts = { rollouts: 0, episodes: 0, rewarded: 0, attemptsRepeated: 0 };
  /** Why each episode that got no reward did not. */
  causes = [];
  #ended = [];

  /** Rollouts take `episodeOptions` in turn. Its calls are those that the first release has too. */
  static async start(fleet, log, episodeOptions) {
    const rollouts = Object.assign(new Rollouts(), {
      fleet,
      log,
      episodeOptions,
      chat: await startChatServer(summingScript),
    });
    const add = (id) =>
      fleet.call('POST', '/coppice/v1/tasks', requestOfLightTask({ ...summingTask(id), template: 'base' }));
    rollouts.tasks = (await Promise.all(Array.from({ length: taskCount }, (_, id) => add(id)))).map(
      ({ taskId }) => taskId,
    );
    return rollouts;
  }

  async runOne() {
    const { fleet, tasks, chat, counts } = this;
    const episode = this.episodeOptions[counts.rollouts % this.episodeOptions.length];
    const request = { tasks, policy: chat.policy, groupSize, concurrency: 2, episode };
    const key = { 'idempotency-key': `rollout-${counts.rollouts++}` };
    const { rolloutId } = await until(
      'a rollout starts',
      () => fleet.call('POST', '/coppice/v1/rollouts', request, key),
      300_000,
    );
    this.log(`rollout ${rolloutId} began`);
    const rollout = rlClient(fleet, 300_000 * timeScale).rollout(rolloutId);
    const results = await until(`rollout ${rolloutId} gives its results`, () => allResults(rollout), 300_000);
    this.#ended.push(rollout);
    if (results.length !== taskCount * groupSize) this.violations.push(`${rolloutId} has ${results.length} results`);
    for (const result of results) this.#judge(result);
    this.log(`rollout ${rolloutId} ended with ${results.map(({ reward }) => String(reward))}`);
  }

  #judge(result) {
    const { group, outcome, reward, error, attempts } = result;
    this.counts.episodes++;
    this.counts.attemptsRepeated += attempts - 1;
    if (reward === rewardOfSummingTask(group) && result.steps === steps + 1) this.counts.rewarded++;
    else if (reward === null && outcome === 'infrastructure_error') this.causes.push(error);
    else this.violations.push(`A wrong result: ${JSON.stringify(result)}`);
  }

  async removeAll() {
    for (const rollout of this.#ended.splice(0)) await rollout.remove();
  }

  stop() {
    this.chat.stop();
  }
}
