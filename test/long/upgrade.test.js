/** The first release fills a data folder and leaves workflows open. This one takes it over. */
import assert from 'node:assert/strict';
import { join } from 'node:path';
import { after, before, test } from 'node:test';
import { Template } from 'e2b';
import { requestOfLightTask } from '../../dist/domain/rl/task.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { build } from '../support/builds.js';
import { addToCounter, sh, startCounter } from '../support/client.js';
import { freePorts, Local } from '../support/local.js';
import { coppiceCommand, runToEnd, scratchFolder } from '../support/processes.js';
import { allResults, rlClient } from '../support/rl.js';
import { until } from '../support/wait.js';
import { firstRelease } from './upgrade.tools.js';

const task = { id: 'mark', instruction: 'Make /tmp/mark.', verify: 'test -e /tmp/mark', solution: 'touch /tmp/mark' };
let local;
let coppice;
let catalog;
const old = {};

before(async () => {
  local = new Local(await freePorts(8), scratchFolder(), { COPPICE_GC_GRACE_SECONDS: '1' });
  await local.up([process.execPath, join(firstRelease, 'dist/cli/main.js')]);
  coppice = rlClient(local);
  catalog = new Catalog(new FolderStore(join(local.dataDir, 'store')));

  old.sandbox = await local.create({ metadata: { made: 'before' } });
  old.counter = await startCounter(old.sandbox);
  await addToCounter(old.sandbox, old.counter, 40);
  await sh(old.sandbox, 'echo kept > note');
  await old.sandbox.createSnapshot({ name: 'old-snapshot' });
  await build(local, Template().fromTemplate('base').runCmd('echo built > /home/user/note'), 'old-template');

  const taskId = (await local.call('POST', '/coppice/v1/tasks', requestOfLightTask({ ...task, template: 'base' })))
    .taskId;
  const start = async (groupSize) =>
    coppice.rollout(
      (
        await local.call('POST', '/coppice/v1/rollouts', {
          tasks: [taskId],
          policy: { type: 'oracle' },
          groupSize,
          concurrency: 1,
        })
      ).rolloutId,
    );
  old.ended = await start(1);
  await allResults(old.ended);
  old.episode = await coppice.reset(taskId);
  await old.episode.step('touch /tmp/mark');
  [old.branch] = await old.episode.branch(1);
  await old.branch.close();
  [old.openBranch] = await old.episode.branch(1);
  old.open = await start(3);
  await old.open.pause();

  await local.supervisor.kill('SIGINT');
  assert.deepEqual(await catalog.store.list('indexes/'), []);
  await local.up();
});
after(() => local?.destroy());

const listed = async (path, pick) => (await local.call('GET', path)).map(pick).sort();

async function requireAllListed() {
  assert.deepEqual(await listed('/v2/templates', ({ names }) => names[0]), ['base', 'old-template']);
  assert.deepEqual(await listed(`/snapshots?sandboxID=${old.sandbox.sandboxId}`, ({ snapshotID }) => snapshotID), [
    'old-snapshot:default',
  ]);
  assert.deepEqual(
    await listed('/coppice/v1/rollouts', ({ rolloutId }) => rolloutId),
    [old.ended.rolloutId, old.open.rolloutId].sort(),
  );
  assert.deepEqual(await listed('/v2/sandboxes?metadata=made%3Dbefore', ({ sandboxID }) => sandboxID), [
    old.sandbox.sandboxId,
  ]);
}

test('all that it stored is listed at once, and then from indexes that are filled in behind it', async () => {
  await requireAllListed();
  await until('the store is indexed', () => catalog.indexes.areFilled());
  const query = "WorkflowType = 'sandbox' AND ExecutionStatus = 'Running' AND CoppiceCreatedMs IS NULL";
  await local.withTemporal((temporal) =>
    until('the sandboxes are', async () => (await temporal.workflow.count(query)).count === 0),
  );
  const lists = new Set((await catalog.store.list('indexes/')).map(({ key }) => key.split('/')[2]));
  assert.deepEqual(
    [...lists],
    ['branches', 'filled', 'published', 'rollouts', 'snapshots-of', 'snapshots', 'templates'],
  );
  assert.deepEqual(
    (await catalog.store.list('indexes/default/branches/')).map(({ key }) => key.split('/').at(-1)),
    [old.branch.episodeId, old.openBranch.episodeId].sort(),
  );
  await requireAllListed();
});

test('its sandbox, snapshot and template work after a collection', async () => {
  assert.equal((await local.collectGarbage()).state, 'done');
  assert.equal(await addToCounter(await local.connect(old.sandbox.sandboxId), old.counter, 2), 42);
  assert.equal(await sh(await local.create({}, 'old-snapshot'), 'cat note'), 'kept');
  assert.equal(await sh(await local.create({}, 'old-template'), 'cat note'), 'built');
});

test('its open episode and rollout go on, and its ended rollout can be removed', async () => {
  assert.equal((await old.episode.step('seq 1000')).output.split('\n').length, 1001);
  assert.equal((await old.episode.grade()).reward, 1);
  await old.open.resume();
  assert.deepEqual(
    (await allResults(old.open)).map(({ reward }) => reward),
    [1, 1, 1],
  );
  assert.match(
    (await runToEnd([...coppiceCommand, 'rollout', 'rm', old.ended.rolloutId], local.variables)).stdout,
    /^Removed/,
  );
  assert.deepEqual(await listed('/coppice/v1/rollouts', ({ rolloutId }) => rolloutId), [old.open.rolloutId]);
});
