/** Creates that do not fit, callers that leave, and calls that are refused. `long/bursts` has a burst on real VMs. */
import assert from 'node:assert/strict';
import { after, afterEach, before, describe, test } from 'node:test';
import { defaultPayloadConverter } from '@temporalio/common';
import { SandboxWorkflows } from '../../dist/api/temporal/sandbox-workflows.js';
import { deferred } from '../../dist/domain/async.js';
import { StandInFleet } from '../support/stand-in-fleet.js';
import { findSeaweed, withoutSeaweed } from '../support/tools.js';
import { sleep, timeScale, until } from '../support/wait.js';

describe('a control plane', { skip: !findSeaweed() && withoutSeaweed }, () => {
  let fleet;
  let host;
  before(async () => {
    fleet = await StandInFleet.start(undefined, { COPPICE_QUEUE_SECONDS: '4' });
    host = await fleet.addHost('only');
  });
  afterEach(async () => {
    Object.assign(host, { before: {}, room: 4 });
    await fleet.killAll();
    await onlyTheseRemain([]);
  });
  after(() => fleet?.destroy());

  const onlyTheseRemain = (sandboxIds) =>
    until('no other sandbox remains', async () => {
      assert.deepEqual([...host.sandboxes].sort(), sandboxIds.toSorted());
      return assert.deepEqual(await fleet.openSandboxWorkflows(), sandboxIds.toSorted()) ?? true;
    });

  /** Stops each such activity on the host until `release` is called. */
  function hold(activity) {
    const reached = deferred();
    const released = deferred();
    host.before[activity] = () => {
      reached.resolve();
      return released.promise;
    };
    return { reached: reached.promise, release: released.resolve };
  }

  function createAndLeave() {
    const caller = new AbortController();
    const headers = { 'x-api-key': fleet.options.apiKey, 'content-type': 'application/json' };
    const body = JSON.stringify({ templateID: 'base', timeout: 3600 });
    const call = fetch(`${fleet.url}/v2/sandboxes`, { method: 'POST', headers, body, signal: caller.signal });
    const ended = assert.rejects(call, { name: 'AbortError' });
    return () => {
      caller.abort();
      return ended;
    };
  }

  test('refuses most of 300 creates without Temporal, serves a kill meanwhile, and keeps only what it acknowledged', async (t) => {
    const bystander = await fleet.createOne();
    let answered = 0;
    const burst = Promise.all(Array.from({ length: 300 }, () => fleet.tryCreate().finally(() => answered++)));
    await until('the host is full', () => host.sandboxes.size === 4);
    await fleet.call('DELETE', `/sandboxes/${bystander}`);
    assert.ok(answered < 150, 'the kill did not wait for the burst');

    const answers = await burst;
    const refused = answers.filter(({ status }) => status !== 201);
    for (const { status, headers, body } of refused) {
      assert.ok([429, 503].includes(status) && headers.has('retry-after'), `${status} ${body.message}`);
    }
    const acknowledged = answers.flatMap(({ body }) => body.sandboxID ?? []);
    assert.equal(acknowledged.length, 4, "the kill's room was used");
    await onlyTheseRemain(acknowledged);
    const workflows = (await fleet.sandboxWorkflows()).length;
    t.diagnostic(`${workflows} workflows were started`);
    assert.ok(workflows < 30);
  });

  test('starts all of a burst that fits', async () => {
    host.room = 40;
    await host.lease.report();
    const answers = await Promise.all(Array.from({ length: 40 }, () => fleet.tryCreate()));
    assert.deepEqual(new Set(answers.map(({ status }) => status)), new Set([201]));
    // One by one: a removal that a busy host does not take in time is left to its reconciler, and a stand-in has none.
    for (const { body } of answers) await fleet.call('DELETE', `/sandboxes/${body.sandboxID}`);
  });

  test('kills a sandbox whose caller left while it started', async () => {
    const start = hold('startSandbox');
    const leave = createAndLeave();
    await start.reached;
    await leave();
    start.release();
    await sleep(1000 * timeScale);
    await onlyTheseRemain([]);
  });

  test('starts nothing for callers who left while they waited for room', async () => {
    host.room = 0;
    host.starts = [];
    const callers = Array.from({ length: 6 }, createAndLeave);
    await until('one has been turned away', () => host.starts.length > 0);
    await Promise.all(callers.map((leave) => leave()));
    host.room = 4;
    await onlyTheseRemain([await fleet.createOne()]);
    await sleep(2000 * timeScale);
    assert.equal(host.sandboxes.size, 1);
  });

  test('starts nothing for a create that reaches a worker after its caller has given up', async () => {
    const model = await fleet.createOne();
    const { events } = await fleet.temporal.workflow.getHandle(`sandbox-${model}`).fetchHistory();
    const [payload] = events[0].workflowExecutionStartedEventAttributes.input.payloads;
    const input = defaultPayloadConverter.fromPayload(payload);
    const late = { ...input, spec: { ...input.spec, sandboxId: 'late', rootId: 'late' }, startWithinMs: 1500 };
    const start = hold('startSandbox');
    const creating = new SandboxWorkflows(fleet.temporal, timeScale).create(late).catch(() => {});
    await Promise.race([start.reached, creating]);
    await sleep(late.startWithinMs);
    start.release();
    await creating;
    await onlyTheseRemain([model]);
  });

  test('repeats a create that found no room without trying each refused epoch again', async () => {
    const key = { 'idempotency-key': 'twice' };
    Object.assign(host, { room: 0, starts: [] });
    assert.equal((await fleet.tryCreate({}, key)).status, 503);
    const fence = host.starts.at(-1);
    assert.ok(fence > 1);
    await onlyTheseRemain([]);
    Object.assign(host, { room: 4, starts: [] });
    assert.equal((await fleet.tryCreate({}, key)).status, 201);
    assert.deepEqual(host.starts, [1, fence + 1]);
  });

  test('does not extend a running sandbox whose resume it refuses', async () => {
    const path = `/sandboxes/${await fleet.createOne()}`;
    const { endAt } = await fleet.call('GET', path);
    assert.equal((await fleet.request('POST', `${path}/resume`, { timeout: 7200 })).status, 409);
    assert.equal((await fleet.call('GET', path)).endAt, endAt);
  });

  test('does not resume a sandbox for a refresh that came during its pause', async () => {
    const path = `/sandboxes/${await fleet.createOne()}`;
    const capture = hold('captureSandbox');
    const pausing = fleet.call('POST', `${path}/pause`);
    await capture.reached;
    const refreshing = fleet.request('POST', `${path}/refreshes`, { duration: 60 });
    await sleep(500 * timeScale);
    capture.release();
    await pausing;
    assert.deepEqual([(await refreshing).status, (await fleet.call('GET', path)).state], [404, 'paused']);
  });
});
