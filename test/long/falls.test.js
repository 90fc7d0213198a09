/** Where an episode goes back to when its guest falls. The host is a stand-in, so falls and durations come on cue. */
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { CoppiceError } from '../../dist/domain/errors.js';
import { guestFaults } from '../../dist/domain/sandbox/faults.js';
import { stepPinOf } from '../../dist/storage/rl/step-pins.js';
import { countingTask } from '../support/checkpoint-scenario.js';
import { rlClient } from '../support/rl.js';
import { StandInFleet } from '../support/stand-in-fleet.js';
import { standInWork } from '../support/stand-in-work.js';
import { findSeaweed, withoutSeaweed } from '../support/tools.js';
import { until } from '../support/wait.js';

const fallen = () => new CoppiceError('VmFailed', guestFaults.stopped);

/** A step's command is `fall`, or the seconds that it is said to take. */
function scriptedWork(host) {
  const work = standInWork(host);
  return {
    ...work,
    async runStep(call) {
      const { command } = call.source.decision;
      if (command === 'fall') throw fallen();
      const done = await work.runStep(call);
      const { snapshotId } = stepPinOf(call.checkpointFor, call, call.path.length + 1);
      const snapshot = { snapshotId, hostId: host.hostId, takenAt: Date.now() };
      return { ...done, durationMs: 1000 * Number(command), snapshot };
    },
  };
}

describe('falls', { skip: !findSeaweed() && withoutSeaweed }, () => {
  let fleet;
  let host;
  before(async () => {
    fleet = await StandInFleet.start();
    host = await fleet.addHost('host', { room: 100, leaseMs: 60_000, more: scriptedWork });
    await fleet.request('DELETE', `/sandboxes/${await fleet.createOne()}`);
  });
  after(() => fleet?.destroy());

  async function afterSteps(...seconds) {
    const episode = await rlClient(fleet).reset(countingTask, { idleSeconds: 0, agentErrorReward: -1 });
    for (const each of seconds) await episode.step(String(each));
    return episode;
  }

  const assertFallsTo = (episode, generation, nextIndex) =>
    assert.rejects(episode.step('fall'), { status: 409, position: { generation, nextIndex } });

  test("the second goes back by a minute of the agent's time, and the third ends the episode", async () => {
    const episode = await afterSteps(100, 1, 30, 30, 1);
    await assertFallsTo(episode, 1, 5);
    await assertFallsTo(episode, 2, 2);
    assert.deepEqual((await episode.describe()).checkpoints, [0, 1, 2]);
    await episode.step('30');
    await assert.rejects(episode.step('fall'), { message: /went down 3 times/ });
    await until('it has closed', async () => (await episode.describe()).state === 'closed');
    const { outcome, reward, step } = (await episode.describe()).grade;
    assert.deepEqual([outcome, reward, step], ['agent_error', -1, 4]);
  });

  test('a branch goes back no further than its own start', async () => {
    const episode = await afterSteps(100, 1);
    const [moved, unmoved] = await episode.branch(2);
    await moved.step('1');
    await assertFallsTo(moved, 1, 3);
    await assertFallsTo(moved, 2, 2);
    await assertFallsTo(unmoved, 1, 2);
    await assertFallsTo(unmoved, 2, 2);
    for (const each of [moved, unmoved, episode]) await each.close();
  });

  test('a guest that falls as it is restored goes further back too', async () => {
    const episode = await afterSteps(1, 1);
    host.before.startSandbox = () => {
      delete host.before.startSandbox;
      throw fallen();
    };
    await assertFallsTo(episode, 2, 0);
    await episode.step('1');
    await episode.close();
  });

  test('a loss that is no fall goes back to the newest checkpoint, even after two falls', async () => {
    const episode = await afterSteps(1);
    await assertFallsTo(episode, 1, 1);
    await assertFallsTo(episode, 2, 0);
    await episode.step('1');
    const { sandboxId } = await episode.describe();
    host.sandboxes.delete(sandboxId);
    await fleet.temporal.workflow.getHandle(`sandbox-${sandboxId}`).signal('vmMissing');
    await assert.rejects(episode.step('1'), { status: 409, position: { generation: 3, nextIndex: 1 } });
    await episode.close();
  });
});
