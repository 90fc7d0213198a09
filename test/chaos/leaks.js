import assert from 'node:assert/strict';
import { manifestKey, readRoot, tableKey } from '../../dist/storage/remote/manifest.js';
import { packKey } from '../../dist/storage/remote/pack.js';
import { until } from '../support/wait.js';

const standingWorkflows = ['surveyFleet', 'watchHost', 'collectGarbageHourly', 'fillIndexes'];
const emptiedFolders = [
  ...['manifests/', 'tables/', 'packs/', 'checkpoints/', 'probes/'],
  ...['rl/holds/', 'rl/steps/', 'rl/episodes/', 'rl/groups/', 'rl/rollouts/', 'rl/trajectories/'],
];

/** Kills every sandbox and deletes every snapshot. No workflow, VM, pin or object of theirs may then be left. */
export async function assertNothingLeaked(fleet) {
  const noneOpen = async (temporal) => {
    await fleet.killAll();
    const open = [];
    for await (const { workflowId, type } of temporal.workflow.list({ query: "ExecutionStatus = 'Running'" })) {
      if (!standingWorkflows.includes(type)) open.push(workflowId);
    }
    return assert.deepEqual(open, []) ?? true;
  };
  await fleet.withTemporal((temporal) => until('no workflow is stuck', () => noneOpen(temporal), 90_000));
  for (const machine of fleet.machines) {
    await until(
      'the host has only cache',
      async () => assert.deepEqual(await machine.leftovers(), []) ?? true,
      120_000,
    );
  }

  const { store, templates } = fleet.catalog;
  for (const { templateId, name } of (await templates.records.all()).values()) {
    if (name !== 'base') await fleet.call('DELETE', `/templates/${templateId}`);
  }
  const roots = await Promise.all(
    (await templates.find('base')).builds.map(({ snapshot }) => readRoot(store, snapshot.snapshotId)),
  );
  const needed = roots.flatMap((root) => [
    manifestKey(root.snapshotId),
    ...root.packs.map(packKey),
    ...[...root.memory, ...root.disk].map(({ tableId }) => tableKey(tableId)),
  ]);
  await until(
    'the store holds only the base template',
    async () => {
      await fleet.collectGarbage();
      const stored = await Promise.all(emptiedFolders.map((prefix) => store.list(prefix)));
      return assert.deepEqual(new Set(stored.flat().map(({ key }) => key)), new Set(needed)) ?? true;
    },
    120_000,
  );
}
