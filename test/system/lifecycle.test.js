import assert from 'node:assert/strict';
import { readdirSync, readFileSync } from 'node:fs';
import { after, afterEach, before, test } from 'node:test';
import { isDeepStrictEqual } from 'node:util';
import { Sandbox } from 'e2b';
import { Sandbox as OldSandbox } from 'e2b-2.45';
import { addToCounter, sh, startCounter } from '../support/client.js';
import { Local } from '../support/local.js';
import { standbysIn } from '../support/processes.js';
import { fc } from '../support/property.js';
import { sleep, until } from '../support/wait.js';

let local;
// Room for six sandboxes.
const settings = {
  COPPICE_HOST_MEMORY_MB: '1536',
  COPPICE_OVERCOMMIT: '2',
  COPPICE_QUEUE_SECONDS: '12',
  COPPICE_STANDBY_VMMS: '2',
  // A busy machine makes them ahead so slowly that no count of descriptors would be the last.
  COPPICE_NETWORK_SLOTS: '0',
};
before(async () => (local = await Local.start(settings)));
afterEach(async () => {
  await local.killAll();
  await until('no process is left', () => local.vms().length === 0);
});
after(() => local?.destroy());

const pathOf = ({ sandboxId }) => `/sandboxes/${sandboxId}`;
const treeOf = ({ sandboxId }) => local.call('GET', `/coppice/v1/sandboxes/${sandboxId}/tree`);

for (const [version, Class] of Object.entries({ 2.45: OldSandbox, latest: Sandbox })) {
  test(`e2b ${version}: create, get, list, timeout, pause, connect, snapshot, fork and kill`, async () => {
    const sandbox = await Class.create({ ...local.options, metadata: { 'a b': 'c&d' }, envs: { WORD: "it's" } });
    const pid = await startCounter(sandbox);
    await addToCounter(sandbox, pid, 3);
    const listed = await Class.list({ ...local.options, query: { metadata: { 'a b': 'c&d' } } }).nextItems();
    assert.deepEqual(
      listed.map(({ sandboxId }) => sandboxId),
      [sandbox.sandboxId],
    );
    const askedAt = Date.now();
    await sandbox.setTimeout(77_000);
    const countedFrom = (await sandbox.getInfo()).endAt - 77_000;
    assert.ok(countedFrom > askedAt - 1000 && countedFrom <= Date.now());

    assert.deepEqual([await sandbox.pause(), await sandbox.pause()], [true, false]);
    assert.deepEqual([(await sandbox.getInfo()).state, await sandbox.isRunning()], ['paused', false]);
    await until('a paused sandbox has no process', () => local.vms().length === 0);
    const resumed = await Class.connect(sandbox.sandboxId, local.options);
    assert.equal(await addToCounter(resumed, pid, 4), 7);
    // After one more round trip the guest knows that its output was read, so no copy repeats it.
    await sh(resumed, 'true');

    const { snapshotId } = await resumed.createSnapshot();
    for (const copy of [await Class.create(snapshotId, local.options), ...(await local.fork(resumed))]) {
      assert.equal(await addToCounter(copy, pid, 1), 8);
      assert.equal(
        await sh(copy, 'echo "$WORD $E2B_SANDBOX_ID"; cat /run/coppice/sandbox-id'),
        `it's ${copy.sandboxId}\n${copy.sandboxId}`,
      );
    }
    assert.deepEqual(
      [await Class.deleteSnapshot(snapshotId, local.options), await Class.deleteSnapshot(snapshotId, local.options)],
      [true, false],
    );
    assert.deepEqual([await resumed.kill(), await resumed.kill(), await resumed.isRunning()], [true, false, false]);
  });
}

test('random sequences of calls get the answers that a state machine gives', async () => {
  // For each call: the request, and for each state the status and the next state.
  const machine = {
    pause: ['POST', '/pause', { running: [204, 'paused'], paused: [409] }],
    connect: ['POST', '/connect', { running: [200], paused: [201, 'running'] }],
    timeout: ['POST', '/timeout', { running: [204], paused: [404] }],
    snapshot: ['POST', '/snapshots', { running: [201], paused: [409] }],
    kill: ['DELETE', '', { running: [204, 'killed'], paused: [204, 'killed'] }],
  };
  for (const calls of fc.sample(
    fc.array(fc.constantFrom('pause', 'connect', ...Object.keys(machine)), { minLength: 8 }),
    5,
  )) {
    const sandbox = await local.create();
    let state = 'running';
    for (const [method, suffix, outcomes] of calls.map((name) => machine[name])) {
      const [status, next = state] = outcomes[state] ?? [404];
      const answer = await local.request(method, pathOf(sandbox) + suffix, { timeout: 600 });
      assert.deepEqual([answer.status, (await local.record(sandbox)).state], [status, next], calls.join());
      assert.equal(await sandbox.isRunning(), (state = next) === 'running');
    }
    await sandbox.kill();
  }
});

test('at its deadline a sandbox is killed, or paused if it asked to be', async () => {
  const [killed, paused] = await Promise.all([
    local.create({ timeoutMs: 1000 }),
    local.create({ timeoutMs: 1000, lifecycle: { onTimeout: 'pause' } }),
  ]);
  await until('it is killed', async () => (await local.record(killed)).reason === 'it timed out');
  await until('it is paused', async () => (await paused.getInfo()).state === 'paused');
  assert.equal(await sh(await local.connect(paused.sandboxId), 'echo awake'), 'awake');
});

test('the tree keeps ended ancestors, even once their workflows are deleted; Temporal shows the family', async () => {
  const root = await local.create({ envs: { TOKEN: 'planted-secret' } });
  const [middle] = await local.fork(root);
  const [leaf] = await local.fork(middle);
  await local.withTemporal(async (temporal) => {
    const handle = temporal.workflow.getHandle(`sandbox-${middle.sandboxId}`);
    const described = await handle.describe();
    const { CoppiceState, CoppiceHost, CoppiceTemplate, CoppiceParent, CoppiceRoot } = described.searchAttributes;
    assert.deepEqual([CoppiceState, CoppiceHost, CoppiceTemplate, CoppiceParent, CoppiceRoot].flat(), [
      'running',
      'local-1',
      'base',
      root.sandboxId,
      root.sandboxId,
    ]);
    assert.match(await described.staticSummary(), new RegExp(`Fork of ${root.sandboxId}`));
    assert.deepEqual(
      described.raw.pendingChildren.map(({ workflowId }) => workflowId),
      [`sandbox-${leaf.sandboxId}`],
    );
    const payloads = (await handle.fetchHistory()).events.flatMap(
      (event) => event.workflowExecutionStartedEventAttributes?.input.payloads ?? [],
    );
    assert.match(String(payloads[0].data), /"sealed":/);
    assert.doesNotMatch(String(payloads[0].data), /planted-secret/);

    await Promise.all([root.kill(), middle.kill()]);
    await handle.result();
    await temporal.workflowService.deleteWorkflowExecution({
      namespace: 'default',
      workflowExecution: { workflowId: handle.workflowId },
    });
    // Temporal deletes only after its queues' next checkpoint, and then backs off.
    const isDeleted = () =>
      handle.describe().then(
        () => false,
        () => true,
      );
    await until('it is deleted', isDeleted, 180_000);
  });
  await local.killAndAwaitRestart('api');
  const { rootId, nodes } = await until('the API is back', () => treeOf(middle));
  assert.equal(rootId, root.sandboxId);
  assert.deepEqual(
    nodes.map(({ sandboxId, state, childIds }) => [sandboxId, state, childIds]),
    [
      [root.sandboxId, 'killed', [middle.sandboxId]],
      [middle.sandboxId, 'killed', [leaf.sandboxId]],
      [leaf.sandboxId, 'running', []],
    ],
  );
  assert.equal(await sh(leaf, 'echo $TOKEN'), 'planted-secret');
});

test('bad input gets the cause in the shape of E2B, and starts nothing', async () => {
  const sandbox = await local.create();
  const base = { templateID: 'base' };
  const cases = [
    [404, /Template 'nope' not found/, 'POST', '/v2/sandboxes', { templateID: 'nope' }],
    [404, /no tag 'v9'/, 'POST', '/sandboxes', { templateID: 'base:v9' }],
    [404, /not found/, 'POST', '/sandboxes', { templateID: '../../secrets.json' }],
    [400, /not valid JSON/, 'POST', '/sandboxes', '{"templateID":'],
    [400, /^body: /, 'POST', '/sandboxes', '[]'],
    [400, /^templateID: /, 'POST', '/sandboxes', {}],
    [400, /^timeout: /, 'POST', '/sandboxes', { ...base, timeout: -1 }],
    [400, /^envVars.A=B: /, 'POST', '/sandboxes', { ...base, envVars: { 'A=B': 'c' } }],
    [400, /^metadata: may have at most/, 'POST', '/sandboxes', { ...base, metadata: { a: 'x'.repeat(20_000) } }],
    [413, /too large/, 'POST', '/sandboxes', { ...base, metadata: { a: 'x'.repeat(1_100_000) } }],
    [400, /no volume named v/, 'POST', '/sandboxes', { ...base, volumeMounts: [{ name: 'v', path: '/v' }] }],
    [401, /Invalid API key/, 'POST', '/sandboxes', base, { 'x-api-key': 'e2b_0000' }],
    ...[0, 101, 1.5, '2'].map((count) => [400, /^count: /, 'POST', `${pathOf(sandbox)}/fork`, { count }]),
    [400, /Invalid name/, 'POST', `${pathOf(sandbox)}/snapshots`, { name: 'a b' }],
    [400, /^wait: /, 'POST', `${pathOf(sandbox)}/pause?wait=soon`],
    [400, /nextToken/, 'GET', '/v2/sandboxes?nextToken=x'],
    ...['GET', 'DELETE'].map((method) => [404, /was not found/, method, '/sandboxes/unknown']),
    [404, /was not found/, 'POST', `/sandboxes/${encodeURIComponent("x' OR 1=1")}/fork`],
  ];
  for (const [status, message, ...request] of cases) {
    const answer = await local.request(...request);
    assert.deepEqual([answer.status, answer.body.code], [status, status], JSON.stringify(answer.body));
    assert.match(answer.body.message, message);
  }
  assert.deepEqual(
    local.vms().map(({ sandboxId }) => sandboxId),
    [sandbox.sandboxId],
  );
  await sandbox.pause();
  assert.equal((await local.request('POST', `${pathOf(sandbox)}/fork`)).status, 409);
});

test('on a full host each child succeeds or fails alone, a create queues and then gets 503, and nothing is left', async () => {
  const sandbox = await local.create();
  const forks = await local.call('POST', `${pathOf(sandbox)}/fork`, { count: 7 });
  assert.equal(forks.filter((fork) => fork.sandbox).length, 5);
  for (const { error } of forks.filter((fork) => fork.error)) {
    assert.match(`${error.code} ${error.message}`, /^503 .*no room for 512 MiB/);
  }
  const refused = await local.request('POST', '/v2/sandboxes', { templateID: 'base' });
  assert.deepEqual([refused.status, refused.headers.get('retry-after')], [503, '2']);
  assert.equal((await local.call('GET', '/v2/sandboxes')).length, 6);
  await until('only six are pinned', () => readdirSync(local.paths.pins).length === 6);

  const queued = local.request('POST', '/v2/sandboxes', { templateID: 'base' });
  await sleep(200);
  await sandbox.kill();
  assert.equal((await queued).status, 201);
});

test('an Idempotency-Key makes a create, a fork and a snapshot happen once', async () => {
  const twice = async (path, body, other) => {
    const headers = { 'idempotency-key': `once-${path.split('/').at(-1)}` };
    const answers = await Promise.all([0, 1].map(() => local.call('POST', path, body, headers)));
    for (const answer of [answers[1], await local.call('POST', path, body, headers)]) {
      assert.deepEqual(answer, answers[0]);
    }
    assert.equal((await local.request('POST', path, other, headers)).body.error_code, 'idempotency_request_mismatch');
    return answers[0];
  };
  const { sandboxID } = await twice('/v2/sandboxes', { templateID: 'base' }, { templateID: 'base', timeout: 9 });
  await twice(`/sandboxes/${sandboxID}/fork`, { count: 2 }, { count: 1 });
  await twice(`/sandboxes/${sandboxID}/snapshots`, {}, { name: 'other' });
  assert.equal((await local.call('GET', '/v2/sandboxes')).length, 3);
  assert.equal((await local.call('GET', `/snapshots?sandboxID=${sandboxID}`)).length, 1);
  await local.killAll();
  const repeat = await local.call(
    'POST',
    '/v2/sandboxes',
    { templateID: 'base' },
    { 'idempotency-key': 'once-sandboxes' },
  );
  assert.deepEqual([repeat.sandboxID, await local.call('GET', '/v2/sandboxes')], [sandboxID, []]);
});

test('a kill cuts a fork short, and leaves no child without a workflow', async () => {
  const sandbox = await local.create();
  const forking = local.request('POST', `${pathOf(sandbox)}/fork`, { count: 5 });
  await until('children are starting', () => local.vms().length > 2);
  await sandbox.kill();
  const { status, body } = await forking;
  const born = status === 201 ? body.flatMap((fork) => fork.sandbox?.sandboxID ?? []) : [];
  assert.ok(status === 201 || status === 404);
  await until('only the born run', () => local.vms().length === born.length);
});

test('periodic checkpoints become durable by themselves', async () => {
  const sandbox = await local.create({ metadata: { 'coppice.checkpointSeconds': '1' } });
  const seen = new Set();
  await until('two are taken', async () => seen.add((await local.record(sandbox)).checkpoint?.snapshotId).size > 2);
  const stored = `${local.dataDir}/store/checkpoints/${sandbox.sandboxId}`;
  await until('one is durable', () => readFileSync(stored, 'utf8').includes('snapshotId'));
});

test('one sandbox takes 500 lifecycle calls, 50 at once, across continue-as-new', async () => {
  const sandbox = await local.create();
  const pid = await startCounter(sandbox);
  await addToCounter(sandbox, pid, 42);
  const call = (index) => {
    if (index % 50 === 10) return ['pause', {}, [204, 409]];
    if (index % 50 === 30) return ['snapshots', { name: 'busy' }, [201, 409]];
    return index % 2 ? ['connect', { timeout: 600 + index }, [200, 201]] : ['timeout', { timeout: 600 }, [204, 404]];
  };
  const forkOnce = () => local.call('POST', `${pathOf(sandbox)}/fork`, {}, { 'idempotency-key': 'early' });
  const early = await forkOnce();
  const indexes = Array.from({ length: 500 }, (_, index) => index).values();
  const lane = async () => {
    for (const index of indexes) {
      const [action, body, expected] = call(index);
      const answer = await local.request('POST', `${pathOf(sandbox)}/${action}`, body);
      assert.ok(expected.includes(answer.status), `${action}: ${answer.status} ${answer.body?.message}`);
      if (answer.status > 400) assert.match(answer.body.message, /is paused/);
    }
  };
  await Promise.all(Array.from({ length: 50 }, lane));
  assert.equal(await addToCounter(await local.connect(sandbox.sandboxId), pid, 0), 42);
  assert.deepEqual(await forkOnce(), early);
  const { raw } = await local.withTemporal((temporal) =>
    temporal.workflow.getHandle(`sandbox-${sandbox.sandboxId}`).describe(),
  );
  assert.notEqual(raw.workflowExecutionInfo.firstRunId, raw.workflowExecutionInfo.execution.runId);
});

test('after churn, descriptors, mounts, processes and files are back where they were', async () => {
  const count = (path) => readdirSync(path).length;
  const descriptors = (name) => count(`/proc/${local.pidOf(name)}/fd`);
  const measure = () => ({
    vms: count(local.paths.vms),
    pins: count(local.paths.pins),
    journal: count(local.paths.journal),
    scratch: count(local.paths.scratch),
    mounts: readFileSync('/proc/mounts', 'utf8').split('\n').length,
    layers: count(local.paths.layers),
    snapshots: count(local.paths.snapshots),
    storageDescriptors: descriptors('storage-local-1'),
  });
  // A host keeps standbys once it has started a sandbox.
  await (await local.create()).kill();
  await until('the host is idle', () => local.vms().length + count(local.paths.pins) === 0);
  await until('it has its standbys', () => standbysIn(local.paths).length === 2);
  // An upload keeps its snapshot after the sandbox has gone.
  const idleAt = Date.now();
  await until('nothing is being uploaded', async () => {
    const [host] = await local.call('GET', '/coppice/v1/hosts');
    return new Date(host.reportedAt) > idleAt && host.snapshotsNotDurable === 0;
  });
  const baseline = await until('nothing changes', async () => {
    const first = measure();
    await sleep(2000);
    return isDeepStrictEqual(measure(), first) && first;
  });
  const hostDescriptors = descriptors('host-local-1');
  for (let round = 0; round < 4; round++) {
    const sandbox = await local.create();
    await local.call('POST', `${pathOf(sandbox)}/fork`, { count: round === 0 ? 7 : 2 });
    await sandbox.pause();
    await local.killAll();
  }
  await until('all is back', () => assert.deepEqual(measure(), baseline) ?? true);
  // The API's idle connections come and go.
  await until('the worker has let go', () => descriptors('host-local-1') <= hostDescriptors + 4);
});
