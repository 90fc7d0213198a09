/** coppice.harbor, driven by `harbor run`. Its network rules are tried against a namespace that the test makes. */
import assert from 'node:assert/strict';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, before, test } from 'node:test';
import { HarborJob } from '../support/harbor-jobs.js';
import { Local } from '../support/local.js';
import { findHarbor, withoutHarbor } from '../support/long-tools.js';
import { checkTypes } from '../support/python.js';
import { writeSet } from '../support/task-sets.js';
import { until } from '../support/wait.js';
import { probeScript, startWorld } from '../support/world.js';

const skip = !findHarbor() && withoutHarbor;
const allowed = '198.51.100.10';
const other = '198.51.100.11';
let world;
let local;
before(async () => {
  world = await startWorld([allowed, other], {});
  local = await Local.start();
});
after(async () => {
  await local?.destroy();
  await world?.stop();
});

function startJob(name, tasks, flags = [], variables = {}) {
  const set = writeSet(join(local.dataDir, 'sets', name), tasks);
  return new HarborJob(local, ['-p', set, '-e', 'coppice.harbor:Environment', ...flags], variables);
}

const script = (...lines) => ['#!/bin/bash', ...lines, ''].join('\n');
const sandboxes = () => local.call('GET', '/v2/sandboxes?state=running,paused');
const allFreed = () =>
  until('all is freed', async () => local.vms().length + (await sandboxes()).length === 0, 180_000);

test('it passes strict mypy', { skip }, () => checkTypes(findHarbor(), ['python/src/coppice/harbor']));

test('attempts fork from one start, do not see each other, and run as under Docker', { skip }, async () => {
  const task = {
    'task.toml': [
      '[environment]\ncpus = 1\nmemory_mb = 1024\nenv = {GIVEN = "${OF_THE_CALLER}"}',
      '[environment.healthcheck]\ncommand = "test -s /tmp/start"\ninterval_sec = 1\nretries = 60',
      '[verifier]\nuser = 0',
    ].join('\n'),
    'environment/Dockerfile': [
      'FROM localhost/coppice/base',
      'ENV PATH=/own:$PATH PLACE=/home/user',
      'WORKDIR $PLACE',
      'COPY --chmod=755 enter /enter',
      'USER user',
      'ENTRYPOINT ["/enter"]',
    ].join('\n'),
    // The token is drawn once, and lives on in the memory of a process.
    'environment/enter': script(
      'export TOKEN=$(cat /proc/sys/kernel/random/uuid)',
      'echo $$ > /tmp/start',
      'exec "$@"',
    ),
    'solution/solve.sh': script(
      'echo attempt >> /tmp/attempts',
      'tr "\\0" "\\n" < /proc/$(cat /tmp/start)/environ | grep -e ^TOKEN= -e ^GIVEN= | sort',
      'echo "$(id -un) $PWD ${PATH%%:*} $GIVEN $(free -m | awk \'/Mem/ {print $2 < 512}\')"',
    ),
    'tests/test.sh': script('test "$(id -u)" = 0 && wc -l < /tmp/attempts > /logs/verifier/reward.txt'),
  };
  const given = 'a "b" \\ é😀';
  const flags = ['-k', '4', '-n', '2', '--override-memory-mb', '512'];
  const trials = await startJob('forks', { task }, flags, { OF_THE_CALLER: given }).trials();
  assert.deepEqual(
    trials.map(({ outcome }) => outcome),
    [1, 1, 1, 1],
  );
  const outputs = new Set(trials.map(({ read }) => read('agent/oracle.txt')));
  assert.equal(outputs.size, 1, [...outputs].join('\n'));
  const [ofEntrypoint, token, ofCommand] = [...outputs][0].split('\n');
  assert.equal(ofEntrypoint, `GIVEN=${given}`);
  assert.match(token, /^TOKEN=[0-9a-f-]{36}$/);
  assert.equal(ofCommand, `user /home/user /own ${given} 1`);

  const idOf = ({ read }) => /Coppice episode (\w+)/.exec(read('trial.log'))[1];
  const episodes = await Promise.all(trials.map((trial) => local.call('GET', `/coppice/v1/episodes/${idOf(trial)}`)));
  assert.equal(new Set(episodes.map(({ episodeId }) => episodeId)).size, 4);
  assert.equal(new Set(episodes.map(({ parent }) => parent.episodeId)).size, 1);
  await allFreed();
});

test('phases have their own networks, steps and timeouts hold, and failures give no reward', { skip }, async () => {
  const reach = probeScript([allowed, other].map((host) => `${host}:8080`));
  const small = '[environment]\nmemory_mb = 512';
  const tasks = {
    network: {
      'task.toml': [
        `${small}\nnetwork_mode = "no-network"`,
        `[agent]\nnetwork_mode = "allowlist"\nallowed_hosts = ["${allowed}"]`,
        '[verifier]\nnetwork_mode = "public"',
      ].join('\n'),
      'solution/solve.sh': script(reach, 'touch /done'),
      'tests/test.sh': script(reach, 'echo 1 > /logs/verifier/reward.txt'),
    },
    closed: {
      'task.toml': `${small}\ncpus = 0.5\nnetwork_mode = "no-network"`,
      'solution/solve.sh': script(reach, 'touch /done'),
    },
    steps: {
      'task.toml': `${small}\n[[steps]]\nname = "a"\n[[steps]]\nname = "b"`,
      'steps/a/instruction.md': 'Make /done.',
      'steps/b/instruction.md': 'Leave it.',
      'steps/b/solution/solve.sh': script('true'),
    },
    'own-verifier': {
      'task.toml': `artifacts = ["/done"]\n${small}\n[verifier.environment]\nmemory_mb = 512`,
      'solution/solve.sh': script('touch /done /left'),
      'tests/Dockerfile': 'FROM localhost/coppice/base\nUSER root\nCOPY test.sh /tests/\n',
      'tests/test.sh': script('test -e /done -a ! -e /left && echo 1 > /logs/verifier/reward.txt'),
    },
    slow: { 'task.toml': `${small}\n[agent]\ntimeout_sec = 10`, 'solution/solve.sh': script('sleep 900') },
    unbuildable: { 'environment/Dockerfile': 'FROM localhost/coppice/base\nRUN echo the-cause; exit 3\n' },
    compose: { 'environment/docker-compose.yaml': 'services: {}\n' },
  };
  const trials = await startJob('kinds', tasks, ['-n', '2']).trials();
  const { network, closed, steps, slow, unbuildable, compose, ...rest } = Object.fromEntries(
    trials.map((trial) => [trial.name, trial]),
  );
  assert.deepEqual([network.outcome, closed.outcome, steps.outcome, rest['own-verifier'].outcome], [1, 1, 1, 1]);
  assert.equal(network.read('agent/oracle.txt'), `${allowed}:8080\n`);
  assert.equal(network.read('verifier/test-stdout.txt'), `${allowed}:8080\n${other}:8080\n`);
  assert.equal(closed.read('agent/oracle.txt'), '');
  assert.match(slow.outcome, /^AgentTimeoutError/);
  assert.match(unbuildable.outcome, /^SandboxBuildFailedError: .*unbuildable[^]*the-cause/);
  assert.match(compose.outcome, /does not support Compose/);
  await allFreed();
});

/** A job whose one attempt has got this far, and then goes on with `command`. */
async function startUntilUnderWay(name, command, flags) {
  const solve = script('touch /done', `${command} &`, 'touch /under-way', 'wait');
  const job = startJob(name, { task: { 'solution/solve.sh': solve } }, flags);
  const logOf = (path) => (path.endsWith('/trial.log') ? readFileSync(join(job.folder, path), 'utf8') : '');
  const logs = () => readdirSync(job.folder, { recursive: true }).map(logOf).join('');
  const [, sandboxId] = await until('it has a sandbox', () => /episode \w+, sandbox (\w+)/.exec(logs()), 300_000);
  const sandbox = await local.connect(sandboxId);
  await until('it is under way', () => sandbox.files.exists('/under-way'));
  return { job, sandbox };
}

test('an attempt whose sandbox went back to an earlier state gets no reward', { skip }, async () => {
  const { job, sandbox } = await startUntilUnderWay('lost', 'until test -e /go; do sleep 1; done');
  await local.checkpoint(sandbox);
  process.kill(local.vms().find(({ sandboxId }) => sandboxId === sandbox.sandboxId).pid, 'SIGKILL');
  await until('it is back', async () => (await local.record(sandbox)).recoveries.length > 0);
  // Harbor may have given up by now, which is as good.
  await until('it may go on', async () => job.hasExited || (await sandbox.files.write('/go', '')));
  const [{ outcome }] = await job.trials();
  assert.match(outcome, /^(SandboxLost|\w+Exception): /);
  await allFreed();
});

for (const signal of ['SIGTERM', 'SIGKILL']) {
  test(`everything is freed after a job gets ${signal}`, { skip }, async () => {
    const flags = signal === 'SIGKILL' ? ['--ek', 'abandon_seconds=30'] : [];
    const { job } = await startUntilUnderWay(signal, 'sleep 900', flags);
    await job.kill(signal);
    await allFreed();
  });
}
