import assert from 'node:assert/strict';
import { after, test } from 'node:test';
import { sh } from '../support/client.js';
import { Local } from '../support/local.js';
import { signalIfAlive } from '../support/processes.js';
import { runPytest } from '../support/python.js';
import { rlClient } from '../support/rl.js';
import { findPackagePython, withoutPython } from '../support/tools.js';
import { sleep, until } from '../support/wait.js';

const local = await Local.start();
after(() => local.destroy());
const coppice = rlClient(local);

const task = { id: 'count', instruction: 'Put 3 lines in log.', setup: ': > log', verify: 'test $(wc -l < log) = 3' };
const stepsOf = ({ episodeId }) => `/coppice/v1/episodes/${episodeId}/steps`;
const outputOf = async (episode, command) => (await episode.step(command)).output.trim();
/** The API learns of a worker's kills from Temporal's visibility, which lags. */
const untilNoneIsListed = () =>
  until('none is listed', async () => (await local.call('GET', '/v2/sandboxes')).length === 0);

test("steps keep the shell's state, run once, are cut and timed out, and can be fetched again", async () => {
  const episode = await coppice.reset(task, { outputBytes: 1000, maxSteps: 7 });
  assert.equal(episode.instruction, task.instruction);
  await episode.step(
    `cd /tmp; plain="it's \\$(x)"; export shown=2; list=(a "b c"); twice() { echo $(($1 * 2)); }; unset E2B_SANDBOX`,
  );
  const exited = await episode.step('echo out; echo err >&2; late=1; exit 7');
  assert.deepEqual([exited.output, exited.exitCode], ['out\nerr\n', 7]);
  const late = await episode.step({ command: 'echo begun; sleep 600', timeoutSeconds: 15 });
  assert.deepEqual([late.output, late.timedOut], ['begun\n', true]);
  assert.equal(
    await outputOf(episode, 'echo "$PWD|$plain|$(printenv shown)|${list[1]}|$(twice 4)|$late|$E2B_SANDBOX"'),
    "/tmp|it's $(x)|2|b c|8|1|",
  );
  const long = await episode.step('seq 20000');
  assert.match(long.output, /^1\n2\n[^]*\[… 107894 bytes omitted …\][^]*20000\n$/);

  const step = { index: 5, command: 'sleep 2; echo x >> ~/log; wc -l < ~/log' };
  const repeats = Promise.all(
    Array.from({ length: 12 }, (_, at) => sleep(at && 1000).then(() => local.call('POST', stepsOf(episode), step))),
  );
  await sleep(1500);
  await local.killAndAwaitRestart('host-local-1');
  const answers = await repeats;
  assert.deepEqual(new Set(answers.map(({ output }) => output)), new Set(['1\n']));
  assert.deepEqual(await episode.result(5), answers[0]);
  for (const wrong of [
    { ...step, command: 'other' },
    { ...step, index: 9 },
  ]) {
    const { status, body } = await local.request('POST', stepsOf(episode), wrong);
    assert.deepEqual([status, body.error_code, body.nextIndex], [409, 'wrong_position', 6]);
  }

  const promptTokenIds = Array.from({ length: 400_000 }, (_, at) => at);
  await local.call('POST', stepsOf(episode), { index: 6, command: 'printf "y\\nz\\n" >> ~/log', promptTokenIds });
  assert.match(
    (await local.request('POST', stepsOf(episode), { index: 7, command: ':' })).body.message,
    /no more steps \(truncated\)/,
  );
  assert.deepEqual(await episode.grade(), {
    step: 7,
    outcome: 'truncated',
    reward: 1,
    rewards: { reward: 1 },
    error: null,
    output: '',
  });
  assert.equal((await episode.close()).state, 'closed');
  assert.deepEqual((await episode.trajectory()).steps.at(-1).metrics.prompt_token_ids, promptTokenIds);
  assert.equal((await episode.result(1)).exitCode, 7);
  await untilNoneIsListed();
});

test('an episode is graded midway in a fork, pauses when idle, and branches now and at an earlier step', async () => {
  const episode = await coppice.reset(
    { ...task, verify: `touch graded; ${task.verify}` },
    { idleSeconds: 2, checkpointEvery: 0 },
  );
  await episode.step('echo 1 >> log; mark=first; sleep 1000 & echo 1 > /logs/verifier/reward.txt');
  assert.equal((await episode.grade()).reward, 0);
  assert.equal(await outputOf(episode, 'echo 2 >> log; mark=second; ls'), 'log');
  await until('it is paused', async () => (await episode.describe()).state === 'paused');
  await until('it has no process', () => local.vms().length === 0);

  const [early] = await episode.branch(1, 1);
  const [left, right] = await episode.branch(2);
  assert.equal(await outputOf(early, 'kill -0 $(pidof sleep) && echo $mark $(cat log)'), 'first 1');
  await left.step('echo 3 >> log');
  assert.deepEqual([(await left.grade()).reward, await outputOf(right, 'echo $mark $(cat log)')], [1, 'second 1 2']);
  const { steps, extra } = await left.trajectory();
  assert.deepEqual([steps.length, extra.lineage.parent_id, extra.lineage.inherited_steps], [4, episode.episodeId, 2]);
  assert.equal(await outputOf(episode, 'wc -l < log'), '2');
  await until('the tree has four agents', async () => {
    const { nodes } = await local.call('GET', `/coppice/v1/sandboxes/${(await left.describe()).sandboxId}/tree`);
    return nodes.filter(({ metadata }) => metadata['coppice.role'] === 'agent').length === 4;
  });
  await Promise.all([episode, early, left, right].map((each) => each.close()));
});

test("what is done through its sandbox's id puts off the idle pause, wakes it, and is graded", async () => {
  const episode = await coppice.reset(task, { idleSeconds: 1 });
  const untilPaused = () => until('it is paused', async () => (await episode.describe()).state === 'paused');
  await untilPaused();
  const sandbox = await local.connect((await episode.describe()).sandboxId);
  await until('it is known to run', async () => (await episode.describe()).state === 'running');
  assert.equal(await sh(sandbox, 'sleep 5; echo finished'), 'finished');
  await untilPaused();
  await sandbox.files.write('log', '1\n2\n3\n');
  assert.equal((await episode.grade()).reward, 1);
  await episode.close();
});

test('when its VM is lost, sandbox and trajectory go back to the checkpoint, and the old generation is refused', async () => {
  const episode = await coppice.reset(task, { idleSeconds: 0, checkpointEvery: 0 });
  await episode.step('echo kept >> log');
  await episode.checkpoint('local');
  await episode.step('echo lost >> log');
  await assert.rejects(episode.branch(1, 2000), /step must be/);
  const { sandboxId } = await episode.describe();
  for (const { pid } of local.vms().filter((vm) => vm.sandboxId === sandboxId)) signalIfAlive(pid);
  await assert.rejects(episode.step('echo never >> log'), { status: 409, position: { generation: 1, nextIndex: 1 } });
  assert.equal((await local.request('POST', stepsOf(episode), { index: 1, generation: 0, command: ':' })).status, 409);
  assert.equal(await outputOf(episode, 'cat log'), 'kept');
  const commands = (await episode.trajectory()).steps.slice(1).map(({ tool_calls: [call] }) => call.arguments.command);
  assert.deepEqual(commands, ['echo kept >> log', 'cat log']);
  await episode.close();
});

test('bad input names its cause and leaves nothing running', async () => {
  const reset = async (body) => {
    const answer = await local.request('POST', '/coppice/v1/episodes', body);
    return `${answer.status} ${answer.body.message}`;
  };
  assert.match(await reset({ task: { ...task, template: 'missing' } }), /^404 Template 'missing'/);
  assert.match(await reset({ task: '0'.repeat(20) }), /^404 Task 0+ was not found/);
  assert.match(await reset({ task, maxStep: 3 }), /^400 .*maxStep/);
  assert.match(await reset({ task: { ...task, setup: 'echo no luck; exit 3' } }), /^422 .*no luck\n\[exit code 3\]/);
  assert.match(
    (await local.request('POST', '/coppice/v1/task-files', 'not an archive')).body.message,
    /not a whole tar archive/,
  );
  assert.equal((await local.request('GET', '/coppice/v1/episodes/nobody')).status, 404);
  await untilNoneIsListed();
  await until('none has a process', () => local.vms().length === 0);
});

test('the Python package drives an episode', { skip: !findPackagePython() && withoutPython }, () =>
  runPytest(findPackagePython(), local, ['python/tests/live/test_first_steps.py']),
);
