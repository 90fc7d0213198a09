/** The policy `agent`, with a small agent of the tests' own. mini-swe-agent.test.js has a real one. */
import assert from 'node:assert/strict';
import { after, afterEach, test } from 'node:test';
import { deferred } from '../../dist/domain/async.js';
import {
  addOfflineTask,
  agentStepsOf,
  commandOf,
  forkRunningAgent,
  resultOf,
  startModelFor,
  tinyAgent,
} from '../support/agent-scenario.js';
import { completion } from '../support/chat-server.js';
import { Local } from '../support/local.js';
import { signalIfAlive } from '../support/processes.js';
import { allResults, rlClient } from '../support/rl.js';
import { sleep, until } from '../support/wait.js';

const local = await Local.start();
after(() => local.destroy());
afterEach(() => until('no sandbox is left', () => local.vms().every(({ sandboxId }) => !sandboxId)));
const coppice = rlClient(local);

const task = (verify = 'true') => ({ id: 'task', instruction: 'Work.', verify });
const modelFor = (t, script, agent = tinyAgent) => startModelFor(t, local, agent, script);
const inTurn =
  (...moves) =>
  ({ outputs }) =>
    moves[outputs.length];
const endOf = async (given, options) => (await coppice.reset(given, options)).awaitEnd();

test('a running agent is forked four ways, with its memory, through a kill of the host worker', async (t) => {
  const { views, trajectories } = await forkRunningAgent(t, local, tinyAgent);
  assert.deepEqual(
    views.map(({ generation, parent }) => [generation, parent?.step]),
    [[0, undefined], ...Array(3).fill([0, 1])],
  );
  const memories = trajectories.flatMap((each) => agentStepsOf(each).slice(0, 2).map(resultOf));
  assert.equal(new Set(memories.map((text) => text.split(' ')[0])).size, 1);

  const { sequences } = await local.call('GET', `/coppice/v1/episodes/${views[1].episodeId}/sequences`);
  assert.deepEqual(
    sequences.map(({ turns, reward }) => [turns.map(({ isInherited }) => isInherited), reward]),
    [[[true, false, false], 1]],
  );
});

test('a group installs its agent once, a pause holds its calls, and a resume names the new weights', async (t) => {
  const agent = { ...tinyAgent, install: `${tinyAgent.install}; echo $RANDOM$RANDOM > /opt/installed` };
  const wait = 'cat /opt/installed; touch /tmp/waiting; until [ -e /tmp/go ]; do sleep 0.3; done';
  const { policy, requests } = await modelFor(t, inTurn(wait), agent);
  const rollout = await coppice.startRollout({
    tasks: [task()],
    policy: { ...policy, weightsVersion: 1 },
    groupSize: 2,
    episode: { idleSeconds: 1 },
  });
  const ids = [0, 1].map((member) => `${rollout.rolloutId}g0m${member}a1`);
  const views = () => Promise.all(ids.map((id) => local.call('GET', `/coppice/v1/episodes/${id}`)));
  await until('both have asked', () => requests.length === 2, 200_000);
  const sandboxes = await Promise.all((await views()).map(({ sandboxId }) => local.connect(sandboxId)));
  for (const sandbox of sandboxes) await until('it is at work', () => sandbox.files.exists('/tmp/waiting'));

  await rollout.pause();
  await local.withTemporal(async ({ workflow }) => {
    const hasHeld = async (id) =>
      JSON.stringify(await workflow.getHandle(`episode-${id}`).fetchHistory()).includes('holdAgent');
    for (const id of ids) await until('its host has been told', () => hasHeld(id));
  });
  await sleep(1000);
  for (const sandbox of sandboxes) await sandbox.files.write('/tmp/go', '');
  await until('both are paused at their next call', async () =>
    (await views()).every(({ state, nextIndex }) => state === 'paused' && nextIndex === 1),
  );
  assert.equal(requests.length, 2);

  assert.equal((await rollout.resume('two')).weightsVersion, 'two');
  const results = await allResults(rollout);
  assert.deepEqual(
    results.map(({ reward, steps }) => [reward, steps]),
    Array(2).fill([1, 2]),
  );
  const trajectories = await Promise.all(results.map(({ trajectory }) => local.call('GET', trajectory)));
  assert.equal(new Set(trajectories.map((each) => resultOf(agentStepsOf(each)[0]).split(': ')[1])).size, 1);
  const { sequences } = await local.call('GET', `/coppice/v1/episodes/${ids[0]}/sequences`);
  assert.deepEqual(
    sequences[0].turns.map(({ weightsVersion }) => weightsVersion),
    ['1', 'two'],
  );
});

test('a call that was tried again while the weights changed is sampled anew', async (t) => {
  let isLoading = true;
  const { policy, requests } = await modelFor(t, () =>
    isLoading ? { status: 503, headers: { 'retry-after': '1' } } : undefined,
  );
  const rollout = await coppice.startRollout({ tasks: [task()], policy: { ...policy, weightsVersion: 1 } });
  await until('it has been tried for a while', () => requests.length > 3, 200_000);
  await rollout.resume(2);
  const { length } = requests;
  await until('the episode has heard', () => requests.length > length + 3);
  isLoading = false;
  const { value: sequences } = await rollout.sequences().next();
  assert.equal(sequences[0].turns[0].weightsVersion, '2');
});

test('a long wait for the model pauses the sandbox, and the model is not asked again', async (t) => {
  const gate = deferred();
  const { policy, requests } = await modelFor(t, ({ outputs }) => (outputs.length > 0 ? undefined : gate.promise));
  const episode = await coppice.reset(task('[ -e /tmp/done ]'), { policy, idleSeconds: 1 });
  await until('it is paused', async () => (await episode.describe()).state === 'paused', 200_000);
  await until('it has no VM', () => local.vms().every(({ sandboxId }) => !sandboxId));
  await assert.rejects(episode.step('ls'), { status: 409, message: /Its policy takes this episode's steps/ });
  gate.resolve('touch /tmp/done');
  assert.deepEqual([(await episode.awaitEnd()).grade.reward, requests.length], [1, 2]);
});

test('after the loss of its VM, the guest has done just what the trajectory says', async (t) => {
  let samples = 0;
  const { policy } = await modelFor(t, ({ outputs }) => {
    const moves = [`echo ${++samples} >> log`, `echo ${samples} >> log; [ ${samples} != 2 ] || sleep 900`, 'cat log'];
    return moves[outputs.length];
  });
  const episode = await coppice.reset(task(), { policy });
  await until('its second step is under way', () => samples === 2, 200_000);
  const { sandboxId } = await episode.describe();
  const sandbox = await local.connect(sandboxId);
  await until('that has written', async () => (await sandbox.files.read('log')) === '1\n2\n');
  signalIfAlive(local.vms().find((vm) => vm.sandboxId === sandboxId).pid);

  const view = await episode.awaitEnd();
  const steps = agentStepsOf(await episode.trajectory());
  assert.deepEqual([view.generation, view.grade.reward, steps.length], [1, 1, 4]);
  assert.match(commandOf(steps[1]), /^echo 3 /);
  assert.match(resultOf(steps[2]), /: 1\n3\n$/);
});

test('a worker that dies between an answer and its record makes the episode go back', async (t) => {
  let samples = 0;
  const { policy } = await modelFor(t, ({ outputs }) => {
    if (++samples === 2) local.crashAt('agent-answered');
    return [`echo ${samples} >> log`, `echo ${samples} >> log`, 'cat log'][outputs.length];
  });
  const episode = await coppice.reset(task(), { policy });
  const view = await episode.awaitEnd();
  const steps = agentStepsOf(await episode.trajectory());
  assert.deepEqual([local.pendingCrashes, view.generation, view.grade.reward], [[], 1, 1]);
  assert.ok(resultOf(steps[2]).endsWith(`: 1\n${/\d+/.exec(commandOf(steps[1]))}\n`), resultOf(steps[2]));
});

test("a failure of the agent's installation or of the model's server earns no reward", async (t) => {
  const { policy } = await modelFor(t, () => ({ status: 401, body: { error: 'bad key sk-secret' } }));
  await assert.rejects(coppice.reset(task(), { policy: { ...policy, install: 'echo no index; exit 7' } }), {
    message: /The agent's installation failed: no index\n\[exit code 7\]/,
  });
  for (const [change, reason] of [
    [{ command: 'no-such-agent' }, /ended with status 127 before the model had answered it.*no-such-agent/s],
    [{ apiKey: 'sk-secret' }, /answered 401: .*bad key …/],
    [{ baseUrl: 'http://127.0.0.1:9/v1', patienceSeconds: 1 }, /does not answer.*\(for 1 s\)/],
    [{ command: 'sleep 900', silenceSeconds: 2 }, /ran out of time before the model had answered it/],
  ]) {
    const { state, grade } = await endOf(task(), { policy: { ...policy, ...change } });
    assert.deepEqual([state, grade.outcome, grade.reward], ['failed', 'infrastructure_error', null]);
    assert.match(grade.error, reason);
  }
});

test('an agent that meets a limit is stopped and graded, and a busy server is waited out', async (t) => {
  const gone = task('! pgrep -f "python3 /opt/[a]gent"');
  let calls = 0;
  const endless = await modelFor(t, () => (++calls === 2 ? { status: 503 } : 'true'));
  const truncated = await endOf(gone, { policy: endless.policy, maxSteps: 3 });
  assert.deepEqual(
    [truncated.grade.outcome, truncated.grade.reward, truncated.nextIndex, calls],
    ['truncated', 1, 3, 4],
  );

  const stuck = await modelFor(t, inTurn('sleep 900'));
  const late = await endOf(gone, { policy: { ...stuck.policy, silenceSeconds: 40 } });
  assert.deepEqual([late.grade.outcome, late.grade.reward, late.nextIndex], ['agent_timeout', 1, 1]);

  const full = await modelFor(t, inTurn('true', { status: 400, body: { error: 'the context length is exceeded' } }));
  const episode = await coppice.reset(gone, { policy: full.policy });
  assert.equal((await episode.awaitEnd()).grade.outcome, 'truncated');
  assert.match(JSON.stringify((await episode.trajectory()).extra), /400 context_length_exceeded/);
});

test('an agent that kills the relay goes on, and one that brings its guest down is blamed', async (t) => {
  const killer = await modelFor(t, inTurn('sudo pkill -x relay; sleep 3', 'touch /tmp/done'));
  const view = await endOf(task('[ -e /tmp/done ]'), { policy: killer.policy });
  assert.deepEqual([view.grade.reward, view.generation, view.nextIndex], [1, 0, 3]);

  const crasher = await modelFor(t, inTurn('echo c | sudo tee /proc/sysrq-trigger'));
  const { grade, nextIndex } = await endOf(task(), { policy: crasher.policy, agentErrorReward: -1 });
  assert.deepEqual([grade.outcome, grade.reward, nextIndex], ['agent_error', -1, 1]);
});

test('calls that come at once take turns, bad ones are no steps, and a server with no ids is named at once', async (t) => {
  const post = (body) => `curl -s -w ' %{http_code}\\n' $OPENAI_BASE_URL/chat/completions -d '${body}'`;
  const ask = (text) => post(JSON.stringify({ messages: [{ role: 'user', content: text }] }));
  const command = [
    `exec 3<>/dev/tcp/127.0.0.77/28400; ${post('{')}; curl -s $ANTHROPIC_BASE_URL/other`,
    `${['a', 'b', 'c'].map((name) => `${ask(name)} > ${name} &`).join(' ')} wait`,
    'for name in a b c; do grep -q "heard $name" $name || exit 1; done; touch /tmp/done',
  ].join('\n');
  const heard = ({ body }) => completion({ content: `heard ${body.messages.at(-1).content}` });
  const { policy } = await modelFor(t, heard, { command });
  const rollout = await coppice.startRollout({ tasks: [await addOfflineTask(local, '[ -e /tmp/done ]')], policy });
  const [{ reward, steps, trajectory }] = await allResults(rollout);
  assert.deepEqual([reward, steps], [1, 3]);
  assert.match(
    JSON.stringify((await local.call('GET', trajectory)).extra),
    /must be a JSON object.* 400.*gateway serves/,
  );
  assert.match((await rollout.describe()).warning, /gave no token ids/);
});

test('branches from a checkpoint start alike, whatever their parent has done since', async () => {
  const episode = await coppice.reset(task(), { idleSeconds: 0 });
  await (await local.connect((await episode.describe()).sandboxId)).files.write('/tmp/later', '');
  const path = `/coppice/v1/episodes/${episode.episodeId}/branch`;
  const [{ episodeId }] = await local.call('POST', path, { fromCheckpoint: true });
  const branch = await coppice.episode(episodeId);
  assert.equal((await branch.step('test -e /tmp/later')).exitCode, 1);
  await Promise.all([episode.close(), branch.close()]);
});

test('an episode that nobody uses is closed, and one whose sandbox is in use is not', async () => {
  const episode = await coppice.reset(task(), { abandonSeconds: 8, idleSeconds: 0 });
  const sandbox = await local.connect((await episode.describe()).sandboxId);
  const [branch] = await Promise.all([
    episode.branch(1).then(([only]) => only.awaitEnd()),
    sandbox.commands.run('sleep 20', { timeoutMs: 0 }),
  ]);
  assert.deepEqual([branch.state, branch.reason], ['closed', 'Nobody used it for 8 s']);
  assert.equal((await episode.awaitEnd()).reason, 'Nobody used it for 8 s');
});
