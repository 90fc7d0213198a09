/** Harbor itself as the judge, and the examples that need Python or take long. */
import assert from 'node:assert/strict';
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, before, test } from 'node:test';
import { startChatServer } from '../support/chat-server.js';
import { HarborJob, harborVariables } from '../support/harbor-jobs.js';
import { Local } from '../support/local.js';
import { findHarbor, withoutHarbor } from '../support/long-tools.js';
import { codeBlocksOf } from '../support/markdown.js';
import { Child, repository, runToEnd } from '../support/processes.js';
import { allResults, rlClient } from '../support/rl.js';

const skip = !findHarbor() && withoutHarbor;
let local;
before(async () => (local = await Local.start()));
after(() => local?.destroy());

async function succeed(...command) {
  const { status, stdout, stderr } = await runToEnd(command, harborVariables(local), { cwd: repository });
  assert.equal(status, 0, stdout + stderr);
  return stdout;
}

test("Harbor's models validate our trajectories", { skip }, async (t) => {
  const chat = await startChatServer(({ outputs }) => ['echo hi; exit 3', { rawArguments: '[' }][outputs.length]);
  t.after(chat.stop);
  const coppice = rlClient(local);
  const tasks = await coppice.addTasks([{ id: 'any', instruction: 'Do it.', solution: 'ls', verify: 'true' }]);
  const file = join(local.dataDir, 'trajectory.json');
  const validate = () => succeed(findHarbor(), '-m', 'harbor.utils.trajectory_validator', file);
  for (const policy of [chat.policy, { type: 'oracle' }, { type: 'noop' }]) {
    const [{ trajectory, episode }] = await allResults(await coppice.startRollout({ tasks, policy }));
    const stored = readFileSync(join(local.dataDir, `store/rl/trajectories/${episode}.json`), 'utf8');
    for (const text of [JSON.stringify(await local.call('GET', trajectory)), stored]) {
      writeFileSync(file, text);
      await validate();
    }
  }
  writeFileSync(file, '{"steps": []}');
  await assert.rejects(validate());
});

for (const environment of ['e2b', 'coppice.harbor:Environment']) {
  test(`\`harbor run -e ${environment}\` with its oracle scores 1 on every example`, { skip }, async () => {
    const trials = await new HarborJob(local, ['-p', 'examples/tasks', '-e', environment]).trials();
    assert.deepEqual(
      Object.fromEntries(trials.map(({ name, outcome }) => [name, outcome])),
      Object.fromEntries(readdirSync(join(repository, 'examples/tasks')).map((name) => [name, 1])),
    );
  });
}

test('the examples of episodes run', { skip }, async () => {
  assert.match(await succeed(process.execPath, '--import', 'tsx', 'examples/tree-search.ts'), /Reward 1 after 2 steps/);
  assert.match(
    await succeed(findHarbor(), 'examples/temporal_episode.py', `127.0.0.1:${local.port + 1}`),
    /hello\nreward 1\n/,
  );
});

test("the manual's policy in Python takes its steps", { skip }, async (t) => {
  const read = (path) => readFileSync(join(repository, path), 'utf8');
  const [shown] = codeBlocksOf(read('docs/policies.md')).filter(({ language }) => language === 'python');
  assert.ok(read('examples/temporal_policy.py').includes(shown.text));
  const worker = new Child([
    findHarbor(),
    join(repository, 'examples/temporal_policy.py'),
    `127.0.0.1:${local.port + 1}`,
  ]);
  t.after(() => worker.kill());
  const task = { id: 'look', instruction: 'Look.', verify: 'true' };
  const episode = await rlClient(local).reset(task, { policy: { type: 'activity', taskQueue: 'mine' } });
  await episode.awaitEnd();
  assert.equal((await episode.transcript()).entries.at(-1).message, 'ls gave 0, and I am done.');
});
