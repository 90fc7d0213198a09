/** The policy `agent` on hosts that share nothing but Temporal and S3. */
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { agentStepsOf, commandOf, resultOf, tinyAgent } from '../support/agent-scenario.js';
import { startChatServer } from '../support/chat-server.js';
import { Fleet, hubAddress } from '../support/fleet.js';
import { rlClient } from '../support/rl.js';
import { findSeaweed, withoutSeaweed } from '../support/tools.js';
import { until } from '../support/wait.js';

const skip = !findSeaweed() && withoutSeaweed;

test("after its host's loss, an agent's guest has done just what the trajectory says", { skip }, async (t) => {
  const fleet = await Fleet.start();
  t.after(() => fleet.destroy());
  const lost = await fleet.addMachine();
  let samples = 0;
  const model = await startChatServer(({ outputs }) => {
    const write = `echo ${++samples} >> log; [ ${samples} != 3 ] || sleep 900`;
    return [write, write, write, 'cat log'][outputs.length];
  }, hubAddress);
  t.after(model.stop);
  const policy = { ...model.policy, ...tinyAgent, type: 'agent' };
  const episode = await rlClient(fleet).reset({ id: 'task', instruction: 'Work.', verify: 'true' }, { policy });
  await until('its third step is under way', () => samples === 3, 300_000);
  const sandbox = await fleet.connect((await episode.describe()).sandboxId);
  await until('that has written', async () => (await sandbox.files.read('log')) === '1\n2\n3\n');

  await fleet.addMachine();
  await lost.powerOff({ wipe: true });
  const view = await episode.awaitEnd();
  const steps = agentStepsOf(await episode.trajectory());
  assert.deepEqual([view.generation, view.grade.reward, steps.length], [1, 1, 5]);
  // How far it goes back depends on which checkpoints had reached the store.
  const written = steps.slice(0, 3).map((step) => /^echo (\d+) /.exec(commandOf(step))[1]);
  t.diagnostic(`the trajectory keeps the samples ${written}`);
  assert.ok(!written.includes('3'));
  assert.match(resultOf(steps[3]), new RegExp(`: ${written.join('\n')}\n$`));
});
