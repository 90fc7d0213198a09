/** A collection in pages, and what retentions and removals delete. */
import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { rmSync, utimesSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { CoppiceError } from '../../dist/domain/errors.js';
import { sha256 } from '../../dist/domain/keys.js';
import { firstRolloutView } from '../../dist/domain/rl/rollout-view.js';
import { taskSchema } from '../../dist/domain/rl/task.js';
import { dayMs } from '../../dist/domain/templates/limits.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';
import { targetOfName } from '../../dist/storage/catalog/templates.js';
import { advanceCollection, collectGarbage, newCollection } from '../../dist/storage/collection/collector.js';
import { remove } from '../../dist/storage/collection/removal.js';
import { emptyMap, PageMapBuilder, pagesPerMb } from '../../dist/storage/page-map.js';
import { encodeManifest, manifestKey, tableKey } from '../../dist/storage/remote/manifest.js';
import { packKey } from '../../dist/storage/remote/pack.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { scratchFolder } from '../support/processes.js';
import { fc, seededRandom } from '../support/property.js';

const machine = {
  cpuCount: 1,
  memoryMb: 128,
  diskMb: 1,
  platform: { driver: 'qemu', vmmVersion: '7', cpu: 'emulated' },
};
const nothingIsOpen = { graceMs: 0, isSandboxOpen: async () => false, isWorkflowOpen: async () => false };
const small = { ...nothingIsOpen, sizes: { page: 2, batch: 3 } };

async function emptyCatalog(t) {
  const folder = scratchFolder();
  t.after(() => rmSync(folder, { recursive: true }));
  const catalog = new Catalog(new FolderStore(folder));
  await catalog.indexes.markFilled(1);
  return catalog;
}

const keysIn = async ({ store }, pattern) =>
  (await store.list('')).map(({ key }) => key).filter((key) => pattern.test(key));
const snapshotKeys = /^(manifests|tables|packs|collections)\//;

/** Gives the keys of all that it needs. */
async function putSnapshot({ store }, snapshotId, packNumbers) {
  const packIds = packNumbers.map((number) => sha256(`pack ${number}`));
  const disk = new PageMapBuilder(pagesPerMb);
  for (const [page, packId] of packIds.entries()) disk.add(page, 1, packId, 0);
  const maps = { memory: emptyMap(128 * pagesPerMb), disk: disk.finish() };
  const { root, newTables } = encodeManifest(
    { snapshotId, machine, takenAt: 1, deviceState: Buffer.of(), ...maps },
    {},
  );
  const objects = [
    ...packIds.map((id) => [packKey(id), Buffer.of(1)]),
    ...[...newTables].map(([id, data]) => [tableKey(id), data]),
    [manifestKey(snapshotId), root],
  ];
  for (const [key, data] of objects) await store.put(key, data);
  return objects.map(([key]) => key);
}

const addTemplate = ({ templates }, name, snapshotId = 'none') =>
  templates.addBuild(targetOfName(name), {
    buildId: randomUUID(),
    snapshot: { snapshotId, hostId: 'h', takenAt: Date.now() },
    machine,
    defaults: { user: '', workdir: '', environment: { sealed: '' } },
  });

test('a collection that fails at any request, and goes on from its last state, keeps just what is used', async (t) => {
  const snapshots = fc.array(
    fc.record({ isUsed: fc.boolean(), packs: fc.uniqueArray(fc.nat(9), { minLength: 1, maxLength: 3 }) }),
    { minLength: 4, maxLength: 8 },
  );
  const property = fc.asyncProperty(snapshots, fc.nat(), async (all, seed) => {
    const catalog = await emptyCatalog(t);
    const needed = new Set();
    for (const [at, { isUsed, packs }] of all.entries()) {
      const keys = await putSnapshot(catalog, `s${at}`, packs);
      if (isUsed) await addTemplate(catalog, `t${at}`, `s${at}`);
      for (const key of isUsed ? keys : []) needed.add(key);
    }
    const random = seededRandom(seed);
    const fail = () => Promise.reject(new CoppiceError('Unavailable', 'not now'));
    const flaky = new Proxy(catalog.store, {
      get:
        (store, name) =>
        (...args) =>
          random() < 0.02 ? fail() : store[name](...args),
    });
    let state = newCollection(0);
    for (let calls = 0; state.stage !== undefined; calls++) {
      assert.ok(calls < 2000);
      const from = JSON.parse(JSON.stringify(state));
      state = await advanceCollection(new Catalog(flaky), from, small, 0).catch((error) =>
        error.message === 'not now' ? from : Promise.reject(error),
      );
    }
    assert.deepEqual(new Set(await keysIn(catalog, /^(manifests|tables|packs)\//)), needed);
  });
  await fc.assert(property, { numRuns: 6 });
});

test('a collection whose marks are lost deletes nothing', async (t) => {
  const catalog = await emptyCatalog(t);
  const keys = await putSnapshot(catalog, 'used', [1]);
  await addTemplate(catalog, 'kept', 'used');
  let state = newCollection(0);
  while (state.markIds.length === 0) state = await advanceCollection(catalog, state, small, 0);
  for (const key of await keysIn(catalog, new RegExp(state.markIds[0]))) await catalog.store.delete(key);
  await assert.rejects(advanceCollection(catalog, state, small, Infinity), /note collections\/.* is not in the store/);
  assert.deepEqual(await keysIn(catalog, /^(manifests|tables|packs)\//), keys.sort());
});

test('a store that takes no more writes is still collected', async (t) => {
  const catalog = await emptyCatalog(t);
  await putSnapshot(catalog, 'unused', [1]);
  t.mock.method(catalog.store, 'put', () => Promise.reject(new CoppiceError('Unavailable', 'it is full')));
  assert.equal((await collectGarbage(catalog, { ...small, graceMs: 1 })).objects, 3);
  assert.deepEqual(await keysIn(catalog, snapshotKeys), []);
});

async function addEpisode({ rl, store }, episodeId, rolloutId = null, parentId = undefined) {
  const view = {
    episodeId,
    rootId: episodeId,
    task: 't',
    taskId: '0'.repeat(20),
    rolloutId,
    state: 'closed',
    sandboxId: null,
    parent: parentId ? { episodeId: parentId, step: 1 } : null,
    generation: 0,
    nextIndex: 1,
    checkpoints: [],
    grade: null,
    reason: null,
    createdAt: new Date().toISOString(),
    endedAt: new Date().toISOString(),
    timings: { setupMs: 0, agentMs: 0, gradeMs: 0, totalMs: 0 },
  };
  await rl.episodes.put(episodeId, { view, segments: [], agent: { name: 'oracle' } });
  for (const key of [`steps/${episodeId}/n-0`, `trajectories/${episodeId}.json`, `verifier-outputs/${episodeId}/x`]) {
    await store.put(`rl/${key}`, Buffer.from('data'));
  }
}

async function addRollout(catalog, rolloutId, { tasks = [], isOver = true } = {}) {
  const plan = { tasks, policy: { type: 'oracle' }, groupSize: 1, concurrency: 1, episode: {} };
  const ending = isOver && { state: 'completed', endedAt: new Date().toISOString() };
  await catalog.rl.rollouts.put(rolloutId, { ...firstRolloutView(rolloutId, plan), ...ending });
  await catalog.rl.plans.put(rolloutId, plan);
  await catalog.rl.groups.put(`${rolloutId}/0`, []);
  for (const group of [0, 1]) await addEpisode(catalog, `${rolloutId}g${group}m0a1`, rolloutId);
}

test('a removed rollout leaves only the steps that branches have inherited, and those go with the last branch', async (t) => {
  const catalog = await emptyCatalog(t);
  const removeIt = (kind, id) => remove({ ...nothingIsOpen, catalog, isDryRun: false }, { kind, id });
  await addRollout(catalog, 'rg1');
  const ofNeighbour = await keysIn(catalog, /^(rl|indexes)\//);
  await addRollout(catalog, 'r');
  await addEpisode(catalog, 'branch', null, 'rg1m0a1');
  await addEpisode(catalog, 'twig', null, 'branch');
  await removeIt('rollout', 'r');
  await removeIt('episode', 'branch');
  await collectGarbage(catalog, nothingIsOpen);
  assert.deepEqual(
    await keysIn(catalog, /^rl\/steps\/(?!rg1g)/),
    ['branch', 'rg1m0a1', 'twig'].map((id) => `rl/steps/${id}/n-0`),
  );

  await removeIt('episode', 'twig');
  for (let generation = 0; generation < 2; generation++) await collectGarbage(catalog, nothingIsOpen);
  assert.deepEqual(await keysIn(catalog, /^(rl|indexes)\//), ofNeighbour);
});

test('a branch that still runs keeps the steps that it inherits', async (t) => {
  const catalog = await emptyCatalog(t);
  await addEpisode(catalog, 'parent');
  await catalog.rl.noteBranch('parent', 'running');
  const isWorkflowOpen = async (id) => id === 'episode-running';
  await remove({ catalog, isWorkflowOpen, isDryRun: false }, { kind: 'episode', id: 'parent' });
  assert.deepEqual(await keysIn(catalog, /^rl\/(steps|episodes)/), ['rl/steps/parent/n-0']);
});

test('so does a branch of a branch that was never stored', async (t) => {
  const catalog = await emptyCatalog(t);
  await addEpisode(catalog, 'parent');
  await catalog.rl.noteBranch('parent', 'terminated');
  await addEpisode(catalog, 'twig', null, 'terminated');
  await remove({ ...nothingIsOpen, catalog, isDryRun: false }, { kind: 'episode', id: 'parent' });
  assert.deepEqual(await keysIn(catalog, /^rl\/steps\/parent/), ['rl/steps/parent/n-0']);
});

test("a rollout's retention counts from its end, however old its listing is, and also if it was terminated", async (t) => {
  const catalog = await emptyCatalog(t);
  await addRollout(catalog, 'justended');
  await addRollout(catalog, 'terminated', { isOver: false });
  const all = await keysIn(catalog, /^rl\//);
  const past = new Date(Date.now() - 5 * dayMs);
  for (const key of all) utimesSync(join(catalog.store.root, key), past, past);
  await collectGarbage(catalog, { ...nothingIsOpen, retention: { rollouts: 3 } });
  assert.deepEqual(await keysIn(catalog, /^rl\//), all);
  assert.equal((await catalog.rl.rollouts.get('terminated')).state, 'failed');
});

test('nothing expires by default; a retention ends what is old and unused, and a dry run only counts it', async (t) => {
  const catalog = await emptyCatalog(t);
  const taskName = (letter) => `task-${letter.repeat(24)}`;
  await putSnapshot(catalog, 'oftask', [1]);
  await addTemplate(catalog, taskName('a'), 'oftask');
  for (const name of [taskName('b'), 'users-own']) await addTemplate(catalog, name);
  const taskId = await catalog.rl.tasks.addSealed(
    taskSchema.parse({
      name: 'waiting',
      instruction: 'Do it.',
      environment: { template: taskName('b') },
      agent: {},
      verifier: { command: 'true' },
    }),
  );
  await addRollout(catalog, 'ended');
  await addRollout(catalog, 'running', { tasks: [taskId], isOver: false });
  await addEpisode(catalog, 'alone');
  await catalog.lineage.add({ spec: { sandboxId: 'box', rootId: 'box' }, status: { state: 'killed' } });
  const options = { ...nothingIsOpen, isWorkflowOpen: async (id) => id === 'rollout-running' };
  const retention = { rollouts: 3, lineage: 3, taskTemplates: 3 };
  assert.deepEqual(await collectGarbage(catalog, { ...options, retention }), { objects: 0, bytes: 0 });

  const past = new Date(Date.now() - 5 * dayMs);
  const all = await keysIn(catalog, /^(?!locks)/);
  for (const template of (await catalog.templates.records.all()).values()) {
    await catalog.templates.records.put(template.templateId, { ...template, usedAt: past.getTime() });
  }
  const { rollouts } = catalog.rl;
  await rollouts.put('ended', { ...(await rollouts.get('ended')), endedAt: past.toISOString() });
  for (const key of all) utimesSync(join(catalog.store.root, key), past, past);
  assert.deepEqual(await collectGarbage(catalog, options), { objects: 0, bytes: 0 });
  const refusal = t.mock.method(catalog.rl.tasks.builds, 'noteUse', () => Promise.reject(new Error('it is full')));
  const unsure = await collectGarbage(catalog, { ...options, retention, isDryRun: true });
  assert.equal(unsure.expired.taskTemplates, undefined);
  refusal.mock.restore();
  const counted = await collectGarbage(catalog, { ...options, retention, isDryRun: true });
  assert.deepEqual(counted.expired, { rollouts: 1, episodes: 1, lineage: 1, taskTemplates: 1 });
  assert.deepEqual(await keysIn(catalog, /^(?!locks)/), all);

  assert.deepEqual((await collectGarbage(catalog, { ...options, retention })).expired, counted.expired);
  assert.deepEqual(await keysIn(catalog, /ended|alone|^lineage|^manifests|^packs/), []);
  assert.equal((await keysIn(catalog, /^rl\/steps\/running/)).length, 2);
  assert.deepEqual([...(await catalog.templates.records.all()).values()].map(({ name }) => name).sort(), [
    taskName('b'),
    'users-own',
  ]);
});
