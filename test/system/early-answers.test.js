/** What a call no longer waits for: the workflows of a fork's children, and a worker's own choice of a host. */
import assert from 'node:assert/strict';
import { after, afterEach, before, describe, test } from 'node:test';
import { CoppiceError } from '../../dist/domain/errors.js';
import { StandInFleet } from '../support/stand-in-fleet.js';
import { findSeaweed, withoutSeaweed } from '../support/tools.js';
import { until } from '../support/wait.js';

/** A fork's children all have room. */
const forking = (host) => ({
  captureSandbox({ sandboxId, operationId, source, childIds }) {
    if (source === 'pauses') host.sandboxes.delete(sandboxId);
    for (const childId of childIds) host.sandboxes.add(childId);
    const snapshot = { snapshotId: operationId, hostId: host.hostId, takenAt: Date.now() };
    const children = childIds.map((childId) => ({ sandboxId: childId, outcome: 'running' }));
    return { snapshot, sourceRuns: source !== 'pauses', children };
  },
});

describe('a control plane', { skip: !findSeaweed() && withoutSeaweed }, () => {
  let fleet;
  let host;
  before(async () => {
    fleet = await StandInFleet.start();
    // The usual stand-in's short lease would lapse while so many workflows start.
    host = await fleet.addHost('only', { room: 200, leaseMs: 60_000, more: forking });
  });
  afterEach(async () => {
    await until('no workflow is left', async () => {
      await fleet.killAll();
      return (await fleet.openSandboxWorkflows()).length === 0;
    });
    // A kill tries its host once. What a busy one misses is its reconciler's to remove, and the stand-in has none.
    host.sandboxes.clear();
  });
  after(() => fleet?.destroy());

  const handleOf = (sandboxId, runId) => fleet.temporal.workflow.getHandle(`sandbox-${sandboxId}`, runId);
  const eventsOf = async (sandboxId, runId) => (await handleOf(sandboxId, runId).fetchHistory()).events;
  const ordersIn = (events) =>
    events.flatMap((event) => event.startChildWorkflowExecutionInitiatedEventAttributes ?? []);
  const roundsIn = (events) =>
    new Set(ordersIn(events).map((order) => String(order.workflowTaskCompletedEventId))).size;

  async function fork(sandboxId, count) {
    return (await fleet.call('POST', `/sandboxes/${sandboxId}/fork`, { count })).map(
      ({ sandbox }) => sandbox.sandboxID,
    );
  }

  test('answers a fork before its children have workflows, and every replica knows them from then on', async () => {
    const sourceId = await fleet.createOne();
    const childIds = await fork(sourceId, 40);
    const answers = await Promise.all([
      fleet.replica.request('GET', `/sandboxes/${childIds.at(-1)}`),
      fleet.replica.request('DELETE', `/sandboxes/${childIds.at(-2)}`),
      fleet.request('POST', `/sandboxes/${childIds.at(-3)}/pause`),
      // Temporal would start no child of a workflow that had closed.
      fleet.request('DELETE', `/sandboxes/${sourceId}`),
    ]);
    assert.deepEqual(
      answers.map(({ status }) => status),
      [200, 204, 204, 204],
    );
    const events = await eventsOf(sourceId);
    const births = events.filter((event) => event.childWorkflowExecutionStartedEventAttributes);
    assert.deepEqual([births.length, roundsIn(events)], [40, 1]);
    const [, forkAnswer] = events.filter((event) => event.workflowExecutionUpdateCompletedEventAttributes);
    assert.ok(events.indexOf(forkAnswer) < events.indexOf(births[0]));
  });

  test('starts children in several rounds where one task could not carry them', async () => {
    const envVars = { LARGE: 'x'.repeat(60_000) };
    const sourceId = (await fleet.call('POST', '/v2/sandboxes', { templateID: 'base', envVars })).sandboxID;
    // So much history makes it continue as new.
    const { runId } = await handleOf(sourceId).describe();
    const childIds = await fork(sourceId, 44);
    assert.equal((await fleet.replica.request('GET', `/sandboxes/${childIds.at(-1)}`)).status, 200);
    const events = await eventsOf(sourceId, runId);
    assert.deepEqual([ordersIn(events).length, roundsIn(events)], [44, 2]);
  });

  test("takes the API's choice of a host while it is fresh, and looks for itself if it is old or refused", async () => {
    const sandboxId = await fleet.createOne();
    const { generation } = host.lease;
    const lookups = async () =>
      (await eventsOf(sandboxId)).filter(
        (event) => event.markerRecordedEventAttributes?.markerName === 'core_local_activity',
      ).length;
    async function lookupsOfResume(hinted) {
      await fleet.call('POST', `/sandboxes/${sandboxId}/pause`);
      const before = await lookups();
      const request = { timeoutMs: 600_000, hinted: { hostId: 'only', generation, readAt: Date.now(), ...hinted } };
      const { record } = await handleOf(sandboxId).executeUpdate('connect', { args: [request] });
      assert.equal(record.status.state, 'running');
      return (await lookups()) - before;
    }
    await until('a resume is prompt enough to need no look', async () => (await lookupsOfResume({})) === 0);
    assert.equal(await lookupsOfResume({ readAt: Date.now() - 60_000 }), 1);
    assert.equal(await lookupsOfResume({ hostId: 'elsewhere' }), 1);
    host.before.startSandbox = ({ placement }) => {
      if (placement.generation !== generation) throw new CoppiceError('HostLost', 'it has restarted');
    };
    assert.equal(await lookupsOfResume({ generation: generation - 1 }), 1);
  });

  test("answers a fork on a host of an earlier release only after its children's workflows have started", async () => {
    host.takesHints = undefined;
    await host.lease.report();
    await until('the API has seen that', async () => {
      const sourceId = await fleet.createOne();
      await fork(sourceId, 1);
      const events = await eventsOf(sourceId);
      const birth = events.findIndex((event) => event.childWorkflowExecutionStartedEventAttributes);
      return (
        birth >= 0 && birth < events.findLastIndex((event) => event.workflowExecutionUpdateCompletedEventAttributes)
      );
    });
  });
});
