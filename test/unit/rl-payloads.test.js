/** What RL hands to Temporal fits in a payload, whatever a guest or a model has written. */
import assert from 'node:assert/strict';
import { rmSync } from 'node:fs';
import { after, test } from 'node:test';
import { episodeActivities } from '../../dist/activities/rl/episodes.js';
import { policyActivities } from '../../dist/activities/rl/policies.js';
import { actionOf, nothingRun } from '../../dist/domain/rl/actions.js';
import { rlLimits } from '../../dist/domain/rl/limits.js';
import { noReward } from '../../dist/domain/rl/rewards.js';
import { firstSchedule, Schedule } from '../../dist/domain/rl/schedule.js';
import { payloadConverter } from '../../dist/domain/temporal/converters.js';
import { isWellFormed } from '../../dist/domain/text.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { scratchFolder } from '../support/processes.js';

const home = scratchFolder();
after(() => rmSync(home, { recursive: true }));
const catalog = new Catalog(new FolderStore(home));
const { rl } = catalog;

const throughTemporal = (value) => payloadConverter.fromPayload(payloadConverter.toPayload(value));
const longest = { command: '\x01'.repeat(rlLimits.commandBytes), message: '\x02'.repeat(1 << 20) };
const mostOutput = '\0'.repeat(rlLimits.outputBytes);

async function takeStep(episodeId, decision, output) {
  const segments = [{ episodeId, generation: 0, from: 0, nonce: 'n' }];
  await rl.steps.append({ segments, length: 0 }, actionOf(decision, 0), [{ ...nothingRun, output }]);
  return { segments, length: 1 };
}

test('the longest command with the most output can be repeated, by itself or by its name in the store', async () => {
  const path = await takeStep('repeated', longest, mostOutput);
  const { repeatStep } = episodeActivities(catalog);
  const stored = async (decision) => (await rl.sourceOf(actionOf(decision, 0))).actionId;
  const same = await stored(longest);
  const other = await stored({ ...longest, command: 'true' });
  assert.equal(throughTemporal(await repeatStep(path, 0, longest.command)).output, mostOutput);
  assert.equal(throughTemporal(await repeatStep(path, 0, undefined, same)).output, mostOutput);
  await assert.rejects(repeatStep(path, 0, undefined, other), { type: 'WrongPosition' });
  await rl.scratch.delete(same);
  assert.equal((await repeatStep(path, 0, undefined, same)).output, mostOutput);
});

test("a policy's input fits, and its latest step is cut no more than it must be", async () => {
  async function latestStep(episodeId, instruction, decision, output) {
    const { segments } = await takeStep(episodeId, decision, output);
    const { describeForPolicy } = policyActivities({ steps: rl.steps, instructionOf: async () => instruction });
    const input = throughTemporal(await describeForPolicy({ segments, view: { episodeId, nextIndex: 1 } }));
    assert.equal(input.instruction, instruction);
    return input.history[0];
  }
  const plain = 'x'.repeat(rlLimits.outputBytes);
  assert.equal((await latestStep('plain', 'Act.', { command: 'ls' }, plain)).output, plain);
  assert.equal((await latestStep('long', 'Act.', longest, mostOutput)).output, mostOutput);
  const worst = await latestStep('worst', '\x03'.repeat(rlLimits.instructionBytes), longest, `a${mostOutput}z`);
  assert.match(worst.output, /^a\0{5000,} … \0{5000,}z$/);
});

test('the largest rollout without windows can continue as new when all its set-ups and builds have failed with binary output', () => {
  const { groupSize, perWorkflow } = rlLimits;
  const { concurrency, buildConcurrency } = perWorkflow;
  const tasks = Array(perWorkflow.tasks).fill('0'.repeat(20));
  const plan = { tasks, groupSize, concurrency, buildConcurrency, attempts: 1, policy: 'p'.repeat(140 << 10) };
  const unbuilt = Array.from({ length: tasks.length - concurrency }, (_, group) => [group]);
  const schedule = new Schedule('r'.repeat(40), plan, firstSchedule(tasks.length, unbuilt));
  const error = `The set-up failed: ${'\0'.repeat(1900)} the cause`;
  for (const { workflowId } of [...schedule.take(Infinity), ...schedule.builds.take(Infinity)]) {
    schedule.note({ workflowId, error }, false);
  }
  const { groups, builds } = throughTemporal({ plan, state: schedule.state }).state;
  assert.deepEqual([groups.length, builds.failed.length], [concurrency, buildConcurrency]);
  for (const failed of [groups[0], builds.failed[0]]) assert.match(failed.error, /^The set-up failed: .* the cause$/);
});

test('a message that is cut keeps its end, and no half of a character', () => {
  for (const start of ['', 'x']) {
    const { error } = noReward(`${start}${'😀'.repeat(5000)} the cause`);
    assert.ok(isWellFormed(error) && error.length <= rlLimits.messageLength);
    assert.match(error, /the cause$/);
  }
});
