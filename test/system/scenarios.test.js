/** The main scenario of each feature that touches VMs. `npm run test:firecracker` runs these too. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { rmSync } from 'node:fs';
import { createServer } from 'node:net';
import { after, afterEach, before, test } from 'node:test';
import { Template } from 'e2b';
import { forkRunningAgent, tinyAgent } from '../support/agent-scenario.js';
import { branchFromEveryStep } from '../support/checkpoint-scenario.js';
import { addToCounter, sh, startCounter } from '../support/client.js';
import { outsideAddress } from '../support/emulated-host.js';
import { resumeHintOf, sendHint, wasHinted } from '../support/hints.js';
import { killHostWorker } from '../support/host-worker.js';
import { enterKeptEpisode } from '../support/inspection-scenario.js';
import { requireIsolation } from '../support/isolate.js';
import { coppiceCommand, repository, runToEnd, scratchFolder } from '../support/processes.js';
import { allResults, rlClient } from '../support/rl.js';
import { stepScenario } from '../support/step-scenario.js';
import { scoring, writeSet } from '../support/task-sets.js';
import { startTwoHosts } from '../support/two-hosts.js';
import { sleep, until } from '../support/wait.js';
import { reachable } from '../support/world.js';

let cluster;
const [mirror, forbidden] = [8080, 8081].map((port) => `${outsideAddress}:${port}`);
before(async () => {
  requireIsolation();
  // An emulated host finds this loopback at that address by itself.
  execFileSync('ip', ['address', 'add', outsideAddress, 'dev', 'lo']);
  for (const port of [8080, 8081]) {
    const echo = createServer((socket) =>
      socket
        .on('error', () => {})
        .unref()
        .pipe(socket),
    );
    await once(echo.listen(port, '0.0.0.0').unref(), 'listening');
  }
  cluster = await startTwoHosts({
    COPPICE_NETWORK_ALLOW: mirror,
    COPPICE_SPARE_VMS: '1',
    COPPICE_BUILD_MEMORY_MB: '256',
  });
});
afterEach(() => cluster.killAll());
after(() => cluster?.destroy());

const coppice = async (...args) => {
  const { status, stdout, stderr } = await runToEnd([...coppiceCommand, ...args], cluster.variables);
  assert.equal(status, 0, stderr);
  return stdout;
};

test('examples/fork-tree runs on an empty cluster', async (t) => {
  t.diagnostic(`\n${await coppice('hosts')}`);
  const example = [process.execPath, '--import', 'tsx', 'examples/fork-tree.ts'];
  const { status, stdout, stderr } = await runToEnd(example, cluster.variables, { cwd: repository });
  assert.equal(status, 0, stderr + cluster.logs());
  assert.match(stdout, /All 7 have process \d+, its memory and the file, and each diverged alone/);
  t.diagnostic(`\n${stdout}`);
});

test('draining moves a sandbox to the other host through the store, with its process, and it can be rolled back there', async () => {
  const sandbox = await cluster.create();
  const pid = await startCounter(sandbox);
  await addToCounter(sandbox, pid, 5);
  const { snapshotId } = await sandbox.createSnapshot();
  await addToCounter(sandbox, pid, 10);
  const digest = await sh(sandbox, 'head -c 1M /dev/urandom | tee unsynced | md5sum');
  const { hostId } = await cluster.record(sandbox);

  assert.match(await coppice('hosts', 'drain', hostId), /Moved 1 sandbox/);
  const moved = await cluster.record(sandbox);
  assert.deepEqual([moved.state, moved.hostId === hostId, moved.recoveryCount], ['running', false, 0]);
  assert.deepEqual([await addToCounter(sandbox, pid, 0), await sh(sandbox, 'md5sum < unsynced')], [15, digest]);
  await coppice('hosts', 'undrain', hostId);

  await cluster.call('POST', `/coppice/v1/sandboxes/${sandbox.sandboxId}/rollback`, { snapshotID: snapshotId });
  assert.deepEqual([await addToCounter(sandbox, pid, 0), await sandbox.files.exists('unsynced')], [5, false]);
});

test('a VM whose host worker is killed runs on, and is then forked, paused and resumed', async (t) => {
  const sandbox = await cluster.create();
  const pid = await startCounter(sandbox);
  await addToCounter(sandbox, pid, 5);
  const { hostId } = await cluster.record(sandbox);
  // In an emulated host a worker can take longer than a lease to start. With no heir, nothing is taken over meanwhile.
  const otherDrain = `/coppice/v1/hosts/${hostId === 'local-1' ? 'local-2' : 'local-1'}/drain`;
  t.after(() => cluster.call('DELETE', otherDrain));
  await cluster.call('POST', otherDrain);
  await until('the other host is drained', async () => (await cluster.call('GET', otherDrain)).state === 'done');
  // Before each capture, because a capture gives the sandbox a VMM that the living worker started.
  const killWorker = async () => {
    await killHostWorker(cluster, hostId);
    await until('the sandbox answers again', async () => (await sh(sandbox, 'echo back')) === 'back');
  };

  await killWorker();
  const [child] = await cluster.fork(sandbox);
  assert.deepEqual([await addToCounter(sandbox, pid, 1), await addToCounter(child, pid, 2)], [6, 7]);
  await killWorker();
  await sandbox.pause();
  assert.equal((await cluster.record(sandbox)).state, 'paused');
  await sandbox.connect();
  assert.deepEqual([await addToCounter(sandbox, pid, 0), await addToCounter(child, pid, 0)], [6, 7]);
  for (const each of [sandbox, child]) assert.equal((await cluster.record(each)).recoveryCount, 0);
});

test('a guest reaches what is allowed and nothing else, keeps a connection across a fork, and loses it to a new rule', async () => {
  const sandbox = await cluster.create();
  assert.deepEqual(await reachable(sandbox, [mirror, forbidden]), [mirror]);
  const relay = `exec 3<>/dev/tcp/${mirror.replace(':', '/')}; while read -r n && echo "$n" >&3 && read -r n <&3; do echo "$n"; done; echo -1`;
  const handle = await sandbox.commands.run(relay, { background: true, stdin: true, timeoutMs: 0 });
  await handle.disconnect();
  assert.equal(await addToCounter(sandbox, handle.pid, 1), 1);
  const [child] = await cluster.fork(sandbox);
  assert.equal(await addToCounter(sandbox, handle.pid, 2), 2);

  await sandbox.updateNetwork({ denyOut: ['0.0.0.0/0'] });
  assert.equal(await addToCounter(sandbox, handle.pid, 3), -1);
  assert.deepEqual([await reachable(sandbox, [mirror]), await reachable(child, [mirror, forbidden])], [[], [mirror]]);
});

test("a template is built with the network, and its start command serves on a sandbox's port", async () => {
  const template = Template()
    .fromTemplate('base')
    .runCmd(`exec 3<>/dev/tcp/${mirror.replace(':', '/')}; echo fetched >&3; head -1 <&3 > /code/page`)
    .setStartCmd('cd /code && exec python3 -m http.server 8000', 'test -s /code/page');
  const { cpuCount, memoryMB } = await (await cluster.create()).getInfo();
  await Template.build(template, 'served', { ...cluster.options, cpuCount, memoryMB });
  const { sandboxId } = await cluster.create({}, 'served');
  const headers = { 'e2b-sandbox-id': sandboxId, 'e2b-sandbox-port': '8000' };
  await until(
    'it serves',
    async () => (await (await fetch(`${cluster.url}/page`, { headers })).text()) === 'fetched\n',
  );
});

test('a spare of a hot template becomes a sandbox with its own identity, randomness and rules', async (t) => {
  const facts = 'cat /run/coppice/sandbox-id; head -c 8 /dev/urandom | od -An -tx8';
  const seen = new Set();
  const host = async () => (await cluster.call('GET', '/coppice/v1/hosts')).find(({ hostId }) => hostId === 'local-1');
  await coppice('hosts', 'drain', 'local-2');
  t.after(() => coppice('hosts', 'undrain', 'local-2'));
  // A host's report may be some seconds old, so only the sandbox's log says that it was a spare.
  const createInSpare = async (options) => {
    const { sandboxes, memory } = await host();
    if (sandboxes > 0 || memory.promisedMb === 0) return undefined;
    const sandbox = await cluster.create(options);
    const { logs } = await cluster.call('GET', `/v2/sandboxes/${sandbox.sandboxId}/logs`);
    if (logs.some(({ message }) => message.includes('spare'))) return sandbox;
    await sandbox.kill();
    await sleep(2000);
    return undefined;
  };
  for (const [at, allowInternetAccess] of [true, true, true, false].entries()) {
    const sandbox = await (at < 2
      ? cluster.create({ allowInternetAccess })
      : until('a create gets a spare', () => createInSpare({ allowInternetAccess }), 120_000));
    const [id, random] = (await sh(sandbox, facts)).split('\n');
    assert.deepEqual([id, seen.has(random)], [sandbox.sandboxId, false]);
    assert.deepEqual(await reachable(sandbox, [mirror]), allowInternetAccess ? [mirror] : []);
    seen.add(random);
    await sandbox.kill();
  }
});

test("a resume adopts the VM that a hint has loaded, and a hinted fork's child can be called at once", async () => {
  const sandbox = await cluster.create();
  const counter = await startCounter(sandbox);
  assert.equal(await addToCounter(sandbox, counter, 5), 5);
  await sandbox.pause();
  // Ahead of the API's own, which on a busy machine may lose the race with the activity.
  const { hostId, hint } = await resumeHintOf(cluster, sandbox);
  await sendHint(cluster, hostId, hint);
  await sleep(500);
  const resumed = await cluster.connect(sandbox.sandboxId);
  assert.ok(await wasHinted(cluster, resumed));
  const [child] = await cluster.fork(resumed);
  await child.setTimeout(600_000);
  assert.deepEqual([await addToCounter(resumed, counter, 1), await addToCounter(child, counter, 2)], [6, 7]);
});

test('a rollout sets a task up once, and grades each fork of it in a fork', async () => {
  const client = rlClient(cluster);
  const setup = 'cat /proc/sys/kernel/random/uuid > made';
  const tasks = await client.addTasks([
    { id: 'copy', instruction: 'Copy made.', setup, solution: 'tee copy < made', verify: 'cmp made copy' },
  ]);
  const results = await allResults(await client.startRollout({ tasks, policy: { type: 'oracle' }, groupSize: 2 }));
  assert.deepEqual(
    results.map(({ outcome, reward, error }) => [outcome, reward, error]),
    Array(2).fill(['completed', 1, null]),
  );
  const [first, second] = await Promise.all(
    results.map(async ({ episode }) => (await (await client.episode(episode)).result(0)).output),
  );
  assert.match(first, /^[\w-]{36}\n$/);
  assert.equal(second, first);
});

test("a Harbor task's Dockerfile builds as under Docker, and its ENTRYPOINT runs in every fork", async (t) => {
  const home = scratchFolder();
  t.after(() => rmSync(home, { recursive: true }));
  const lines = [
    'FROM localhost/coppice/base',
    'USER root',
    'RUN echo "a\\nb" > /f; sleep 700 &',
    `ENTRYPOINT ["sh", "-c", "echo $$ > /pid; exec \\"$@\\"", "sh"]`,
  ];
  const checks = 'test -e /done && [ $(wc -l < /f) = 2 ] && kill -0 $(< /pid) && ! pgrep -f "^sleep 700"';
  const files = { 'environment/Dockerfile': lines.join('\n'), 'tests/test.sh': scoring(checks) };
  const flags = ['--policy', 'oracle', '--group', '2', '--timeout-multiplier', '4', '--override-memory-mb', '256'];
  assert.match(await coppice('rollout', writeSet(home, { built: files }), ...flags), /\nall +2 +0 +1\.000/);
});

test("an episode's steps share one bash, through `exit`, a timeout and a branching", () =>
  stepScenario(rlClient(cluster)));

test("a branch from each of an episode's steps has that step's files and memory", () =>
  branchFromEveryStep(rlClient(cluster)));

test('a kept episode is entered, compared and graded after its end', (t) => enterKeptEpisode(t, cluster));

test('an agent in a guest with no network is forked while it waits for the model, through a kill of the host worker', (t) =>
  forkRunningAgent(t, cluster, tinyAgent, { waitMs: 200_000 }));
