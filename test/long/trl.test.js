/** TRL's own GRPOTrainer against real sandboxes. */
import assert from 'node:assert/strict';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, before, describe, test } from 'node:test';
import { Local } from '../support/local.js';
import { repository } from '../support/processes.js';
import { trainerPython } from '../support/python-environments.js';
import { checkTypes, runPython } from '../support/python.js';
import { runThroughHostLoss } from '../support/python-host-loss.js';
import { findSeaweed, withoutSeaweed } from '../support/tools.js';
import { until } from '../support/wait.js';

const python = trainerPython.find();
const skip = !python && trainerPython.missing;
const example = (name) => join(repository, 'examples/train-grpo', name);
const readText = (path) => readFileSync(path, 'utf8');
const meanReward = (episodes) => episodes.reduce((sum, { grade }) => sum + grade.reward, 0) / episodes.length;

test('the README shows the whole Python side, in under 20 lines', () => {
  const snippet = readText(example('minimal.py'));
  assert.ok(snippet.trimEnd().split('\n').length < 20);
  assert.ok(readText(join(repository, 'README.md')).includes(snippet));
});

test("the adapter's types agree with TRL's environment", { skip }, async () => {
  await checkTypes(python, ['python/src/coppice/trl.py']);
});

describe('on one machine', { skip }, () => {
  let local;
  before(async () => (local = await Local.start()));
  after(() => local?.destroy());
  const output = (...names) => join(local.dataDir, 'training', ...names);
  const weightsOf = (folder) => readFileSync(output(folder, 'model.safetensors'));

  /** Gives what the script printed, and the episodes that it made, oldest first. It must leave nothing open. */
  async function run(...args) {
    const since = new Date().toISOString();
    const printed = await runPython(python, local, args);
    await until('no VM is left', () => local.vms().length === 0);
    await until('no sandbox is left', async () => (await local.call('GET', '/v2/sandboxes')).length === 0);
    const episodes = await local.withTemporal(async ({ workflow }) => {
      const views = [];
      for await (const { workflowId } of workflow.list({ query: "WorkflowType = 'episode'" })) {
        views.push(await local.call('GET', `/coppice/v1/episodes/${workflowId.replace('episode-', '')}`));
      }
      return views.filter(({ createdAt }) => createdAt >= since).sort((a, b) => a.createdAt.localeCompare(b.createdAt));
    });
    const open = episodes.filter(({ endedAt }) => !endedAt);
    assert.deepEqual(open, []);
    const members = episodes.filter(({ parent }) => parent);
    return { printed, members, starts: episodes.filter(({ parent }) => !parent) };
  }

  async function commandsOf({ episodeId }) {
    const { steps } = await local.call('GET', `/coppice/v1/episodes/${episodeId}/trajectory`);
    return steps.flatMap((step) => step.tool_calls ?? []).map((call) => call.arguments.command);
  }

  test('two steps of the example', async () => {
    const flags = ['--steps', '2', '--eval-rounds', '1', '--out', output()];
    const { printed, members, starts } = await run(example('train.py'), ...flags);
    const tasks = readText(example('tasks.jsonl')).trimEnd().split('\n').map(JSON.parse);

    assert.equal(starts.length, tasks.length);
    for (const { id, solution } of tasks) {
      const { episodeId } = starts.find(({ task }) => task === id);
      const ofTask = members.filter(({ task }) => task === id);
      const parents = ofTask.map(({ parent }) => parent);
      assert.deepEqual(parents, Array(16).fill({ episodeId, step: 0 }));
      for (const member of ofTask) {
        const commands = await commandsOf(member);
        if (!tasks.some((task) => task.solution === commands.join())) continue;
        assert.equal(member.grade.reward, Number(commands[0] === solution), `${id}: ${commands[0]}`);
      }
    }
    assert.deepEqual(new Set(members.map(({ grade }) => grade.reward)), new Set([0, 1]));

    const [first, ...later] = [0, 16, 32, 48].map((start) => meanReward(members.slice(start, start + 16)));
    const last = later.pop();
    const logged = JSON.parse(readText(output('trainer_state.json'))).log_history.flatMap(({ reward }) => reward ?? []);
    assert.deepEqual(logged, later);
    const [, ...means] = /([\d.]+) after the warm-up, ([\d.]+) after GRPO/.exec(printed);
    assert.ok(Math.abs(means[0] - first) < 0.01 && Math.abs(means[1] - last) < 0.01, printed);
    assert.ok(!weightsOf('after').equals(weightsOf('before')));
  });

  // These two begin with the model that the example has warmed up.
  const oneStep = (tasks, folder) => [
    ...[example('minimal.py'), output('before'), tasks, '--output_dir', output(folder)],
    ...['--use_cpu', '--bf16', 'false', '--max_steps', '1', '--max_completion_length', '16', '--learning_rate', '1e-4'],
  ];

  test("the README's snippet", async () => {
    const { members, starts } = await run(...oneStep(example('tasks.jsonl'), 'snippet'));
    assert.deepEqual([starts.length, members.length], [1, 8]);
    assert.deepEqual(new Set(members.map(({ grade }) => grade.reward)), new Set([0, 1]));
    assert.ok(!weightsOf('snippet').equals(weightsOf('before')));
  });

  test('a verifier that fails gives TRL no reward, and teaches nothing', async () => {
    const tasks = join(local.dataDir, 'broken.jsonl');
    const verify = 'echo nonsense > /logs/verifier/reward.txt';
    writeFileSync(tasks, JSON.stringify({ id: 'broken', instruction: 'Copy notes to backup', verify }));
    const flags = ['--num_generations', '2', '--per_device_train_batch_size', '2', '--logging_steps', '1'];
    const { printed, members } = await run(...oneStep(tasks, 'broken'), ...flags);
    const outcomes = members.map(({ grade }) => grade.outcome);
    assert.deepEqual(outcomes, ['verifier_error', 'verifier_error']);
    assert.match(printed, /'reward': '?(nan|None)/);
    assert.ok(weightsOf('broken').equals(weightsOf('before')));
  });

  test('bad commands, failures, and episodes that are never graded', async () => {
    await run('test/long/trl_environment.py');
  });
});

test("training goes on after a host's loss", { skip: skip || (!findSeaweed() && withoutSeaweed) }, (t) =>
  runThroughHostLoss(t, python, 'test/long/trl_host_loss.py'),
);
