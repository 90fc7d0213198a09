import assert from 'node:assert/strict';
import { test } from 'node:test';
import { rewardOfSummingTask, summingScript, summingTask } from '../chaos/rollouts.js';
import { startChatServer } from '../support/chat-server.js';
import { Fleet } from '../support/fleet.js';
import { signalIfAlive } from '../support/processes.js';
import { allResults, rlClient } from '../support/rl.js';
import { findSeaweed, withoutSeaweed } from '../support/tools.js';
import { until } from '../support/wait.js';

const groups = 8;
const groupSize = 8;

test(
  '64 episodes end with the rewards of a calm run, though every process is killed and a host is lost',
  { skip: !findSeaweed() && withoutSeaweed },
  async (t) => {
    const fleet = await Fleet.start({ COPPICE_BASE_MEMORY_MB: '256' });
    t.after(() => fleet.destroy());
    const kept = await fleet.addMachine();
    const doomed = await fleet.addMachine();
    const chat = await startChatServer(summingScript);
    t.after(chat.stop);
    const coppice = rlClient(fleet);
    const tasks = await coppice.addTasks(Array.from({ length: groups }, (_, id) => summingTask(id)));
    const start = (size) =>
      coppice.startRollout({
        tasks,
        policy: chat.policy,
        groupSize: size,
        concurrency: 4,
        // Both kinds of checkpoint, and steps that have none.
        episode: { checkpointSeconds: 1, checkpointEvery: 2 },
      });
    const calm = await allResults(await start(1));
    assert.deepEqual(
      calm.map(({ reward }) => reward),
      tasks.map((_, id) => rewardOfSummingTask(id)),
    );

    const rollout = await start(groupSize);
    const streaming = allResults(rollout);
    const restart = async (name) => {
      await fleet.children[name].kill();
      return fleet.start(name);
    };
    const faults = [
      () => restart('api'),
      () => restart('worker'),
      () => signalIfAlive(kept.pidOf('host')),
      () => restart('temporal'),
      () => signalIfAlive(kept.pidOf('storage')),
      () =>
        until('there is a VMM', () =>
          [kept, doomed].flatMap((machine) => machine.vms()).find(({ pid, sandboxId }) => pid && sandboxId),
        ).then(({ pid }) => signalIfAlive(pid)),
      () =>
        until('the host has an episode', () => doomed.vms().length > 0, 300_000).then(() =>
          doomed.powerOff({ wipe: true }),
        ),
    ];
    for (const [at, fault] of faults.entries()) {
      const isFarEnough = () => chat.requests.length >= 4 * (groups + 2 + 5 * at);
      await until('the rollout has gone on', isFarEnough, 300_000);
      await fault();
    }
    assert.equal((await rollout.describe()).state, 'running');

    const results = await streaming;
    const brief = ({ task, outcome, reward, steps }) => ({ task, outcome, reward, steps });
    assert.deepEqual(
      results.map(brief),
      calm.flatMap((result) => Array(groupSize).fill(brief(result))),
    );
    assert.equal(new Set(results.map(({ episode }) => episode)).size, 64);
    const views = await Promise.all(results.map(({ episode }) => fleet.call('GET', `/coppice/v1/episodes/${episode}`)));
    const wentBack = views.filter(({ generation }) => generation > 0).length;
    t.diagnostic(`${wentBack} episodes went back, and ${(await rollout.describe()).progress.retries} were tried again`);
    assert.ok(wentBack > 0, 'no fault hit an episode');
    await until(
      'no sandbox is left',
      async () => (await fleet.call('GET', '/v2/sandboxes')).length + kept.vms().length === 0,
    );
  },
);
