/** What acts on a lagging list, or on two reads in a row. Stand-ins give the answers that Temporal gives only rarely. */
import assert from 'node:assert/strict';
import { EventEmitter } from 'node:events';
import { rmSync } from 'node:fs';
import { test } from 'node:test';
import { createControlActivities } from '../../dist/activities/control.js';
import { readConfig } from '../../dist/domain/process/config.js';
import { Reconciler } from '../../dist/host/cluster/reconciler.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';
import { sandboxPin } from '../../dist/storage/daemon/protocol.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { inActivity } from '../support/activities.js';
import { scratchFolder } from '../support/processes.js';

/** Each workflow's answers in turn. The last one stays. */
const describing = (answers) => async (id) => ({
  workflow: answers[id].length > 1 ? answers[id].shift() : answers[id][0],
});

const family = () => ({
  children: { orphan: 'ended', late: 'ended', unborn: 'forking', foreign: 'elsewhere' },
  describe: describing({
    ended: ['closed'],
    forking: ['open'],
    elsewhere: ['unknown'],
    orphan: ['unknown'],
    late: ['unknown', 'open'],
    unborn: ['unknown'],
    foreign: ['unknown'],
  }),
});

test('a drain counts only the sandboxes that it moved', async () => {
  const on = (hostId, state) => ({ state, placement: { hostId } });
  const current = {
    here: on('a', 'running'),
    paused: on('a', 'paused'),
    left: on('b', 'running'),
    ended: on('a', 'killed'),
    stuck: on('a', 'running'),
  };
  const asked = [];
  const workflows = {
    sandboxesOn: async () =>
      Object.keys(current).map((sandboxId) => ({ spec: { sandboxId }, status: on('a', 'running') })),
    describe: async (sandboxId) => ({ record: { status: current[sandboxId] } }),
    async move(sandboxId) {
      asked.push(sandboxId);
      if (sandboxId === 'stuck') throw new Error('no room');
    },
  };
  assert.deepEqual(
    await inActivity(() => createControlActivities({}, workflows, readConfig({})).moveSandboxesOff('a')),
    {
      moved: 1,
      stuck: [{ sandboxId: 'stuck', cause: 'no room' }],
      mayHaveForked: true,
    },
  );
  assert.deepEqual(asked.sort(), ['here', 'paused', 'stuck']);
  delete current.here;
  const { moved, mayHaveForked } = await inActivity(() =>
    createControlActivities({}, workflows, readConfig({})).moveSandboxesOff('a'),
  );
  assert.deepEqual([moved, mayHaveForked], [0, true]);
});

test("the collector drops a child's checkpoint only if its parent closed without starting it", async (t) => {
  const folder = scratchFolder();
  t.after(() => rmSync(folder, { recursive: true }));
  const catalog = new Catalog(new FolderStore(folder));
  const { children, describe } = family();
  for (const [sandboxId, parentId] of Object.entries(children)) {
    await catalog.checkpoints.commit(sandboxId, 1, { snapshotId: 'birth', hostId: 'a', takenAt: 1 }, parentId);
  }
  await catalog.lineage.add({ spec: { sandboxId: 'elsewhere', rootId: 'elsewhere' }, status: { state: 'killed' } });
  await inActivity(() => createControlActivities(catalog, { describe }, readConfig({})).collectGarbage(0));
  assert.deepEqual(await catalog.checkpoints.records.ids(), ['foreign', 'late', 'unborn']);
});

test("a host removes a child's VM only if its parent closed without starting it", async () => {
  const { children, describe } = family();
  const removed = [];
  const pins = Object.fromEntries(
    Object.entries(children).map(([sandboxId, parentId]) => [
      sandboxPin(sandboxId),
      { owner: { generation: 1, parentId } },
    ]),
  );
  const sandboxes = Object.assign(new EventEmitter(), { all: () => [], remove: async (id) => removed.push(id) });
  const cluster = { sandboxesOn: async () => [], describe };
  await new Reconciler('a', () => 1, sandboxes, { call: async () => ({ pins }) }, cluster, { info() {} }).sweep();
  assert.deepEqual(removed, ['orphan']);
});
