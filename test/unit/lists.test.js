/** Lists that are read a page at a time: those of the store's indexes, and those of Temporal's visibility. */
import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { rmSync } from 'node:fs';
import { test } from 'node:test';
import { Client } from '@temporalio/client';
import { RecentRecords } from '../../dist/api/lists/recent-records.js';
import { SandboxLists } from '../../dist/api/lists/sandbox-lists.js';
import { AscendingWindows } from '../../dist/api/lists/ascending-windows.js';
import { firstWindow } from '../../dist/api/lists/time-window.js';
import { SandboxWorkflows } from '../../dist/api/temporal/sandbox-workflows.js';
import { WorkflowClient } from '../../dist/api/temporal/workflow-client.js';
import { presentationOf } from '../../dist/domain/sandbox/visibility.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';
import { fillIndexes } from '../../dist/storage/catalog/fill-indexes.js';
import { snapshotsList, targetOfName } from '../../dist/storage/catalog/templates.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { scratchFolder } from '../support/processes.js';
import { fc } from '../support/property.js';
import { connectToNewTemporal } from '../support/temporal.js';
import { until } from '../support/wait.js';

const machine = {
  cpuCount: 1,
  memoryMb: 128,
  diskMb: 1,
  platform: { driver: 'qemu', vmmVersion: '7', cpu: 'emulated' },
};

function emptyCatalog(t) {
  const folder = scratchFolder();
  t.after(() => rmSync(folder, { recursive: true }));
  return new Catalog(new FolderStore(folder));
}

const addBuild = ({ templates }, name, takenAt, sandboxId) =>
  templates.addBuild(targetOfName(name), {
    buildId: randomUUID(),
    snapshot: { snapshotId: 's', hostId: 'h', takenAt },
    machine,
    defaults: { user: '', workdir: '', environment: { sealed: '' } },
    sandboxId,
  });

async function allPages(read, limit) {
  const items = [];
  for (let page; !page || page.next; items.push(...page.items)) page = await read({ limit, after: page?.next });
  return items;
}

async function fill(catalog) {
  for (let filling = await fillIndexes(catalog); filling;) filling = await fillIndexes(catalog, filling);
}

test('after any changes, an index gives the pages that a scan of the records does', async (t) => {
  const change = fc.record({
    what: fc.constantFrom('build', 'snapshot', 'snapshot', 'untag', 'delete'),
    name: fc.constantFrom('a', 'b', 'c', 'd'),
    tag: fc.constantFrom('default', 'v1.tmp', '..'),
    at: fc.integer({ min: 1, max: 5 }),
  });
  const property = fc.asyncProperty(
    fc.array(change, { minLength: 6, maxLength: 14 }),
    fc.integer({ min: 1, max: 3 }),
    async (changes, limit) => {
      const catalog = emptyCatalog(t);
      const { templates, indexes } = catalog;
      for (const { what, name, tag, at } of changes) {
        const template = await templates.find(name);
        if (what === 'build' || what === 'snapshot') {
          await addBuild(catalog, `${name}:${tag}`, at, what === 'build' ? undefined : `box${at % 2}`);
        } else if (template) {
          await (what === 'untag' ? templates.removeTags(template, [tag]) : templates.delete(template));
        }
      }
      const read = () =>
        Promise.all(
          ['templates', snapshotsList(), snapshotsList('box1')].map((list) =>
            allPages((request) => indexes.page(templates.records, list, request), limit),
          ),
        );
      const scanned = await read();
      await indexes.markFilled(1);
      assert.deepEqual(await read(), scanned);
      const keys = [...(await templates.records.all()).values()].flatMap(templates.records.indexKeysOf);
      assert.equal((await catalog.store.list('indexes/')).length, keys.length + 1, 'a key was left behind');
    },
  );
  await fc.assert(property, { numRuns: 15 });
});

test("a page costs one listing and a read of each item, once an earlier release's records have been indexed", async (t) => {
  const catalog = emptyCatalog(t);
  const { store, templates, indexes } = catalog;
  for (let at = 1; at <= 30; at++) await addBuild(catalog, `t${at}`, at);
  for (const { key } of await store.list('indexes/')) await store.delete(key);
  const names = async (request) =>
    (await indexes.page(templates.records, 'templates', request)).items.map(([, { name }]) => name);
  assert.deepEqual(await names({ limit: 3 }), ['t30', 't29', 't28']);

  await fill(catalog);
  await indexes.areFilled();
  const requests = ['page', 'get'].map((name) => t.mock.method(store, name).mock);
  assert.deepEqual(await names({ limit: 3 }), ['t30', 't29', 't28']);
  assert.deepEqual(
    requests.map((mock) => mock.callCount()),
    [1, 3],
  );

  await store.delete(`templates/${targetOfName('t30').templateId}`);
  await store.put(`templates/${targetOfName('t29').templateId}`, Buffer.from('damaged'));
  assert.deepEqual(await names({ limit: 3 }), ['t28', 't27', 't26']);
  t.mock.timers.enable({ apis: ['Date'], now: Date.now() + 2 * 3600_000 });
  await names({ limit: 3 });
  assert.equal((await store.list('indexes/default/templates/')).length, 29, 'only the key that names nothing goes');
});

/** Its own order is that of `times`. */
function sourceOf(times) {
  const source = {
    calls: 0,
    all: async ({ from, to }) => {
      source.calls++;
      return times.filter((time) => time >= from && time <= to);
    },
    some: async (range, limit) => (await source.all(range)).slice(0, limit),
    count: async (range) => (await source.all(range)).length,
    timeOf: (time) => time,
  };
  return source;
}

test('after one search, an evenly spaced list gives its oldest pages for two calls each', async () => {
  const newestFirst = Array.from({ length: 10_000 }, (_, at) => 2 ** 40 - at * 30 - ((at * 7) % 25));
  const source = sourceOf(newestFirst);
  const ascending = new AscendingWindows();
  const callsFrom = async (from) => {
    const before = source.calls;
    await ascending.first('list', source, { from, to: 10 ** 15 }, 101);
    return source.calls - before;
  };
  assert.ok((await callsFrom(0)) > 2);
  for (const from of [0, newestFirst.at(-100), newestFirst.at(-5000), 0]) assert.equal(await callsFrom(from), 2);
});

test('windows of a time give every item once and in order, whatever order the server has', async () => {
  const ascending = new AscendingWindows();
  const times = fc.array(fc.oneof(fc.integer({ min: 0, max: 20 }), fc.integer({ min: 0, max: 2 ** 42 })), {
    maxLength: 80,
    size: 'max',
  });
  await fc.assert(
    fc.asyncProperty(
      times,
      fc.constantFrom('asc', 'desc'),
      fc.integer({ min: 1, max: 9 }),
      async (all, order, wanted) => {
        const source = sourceOf(all);
        const inOrder = (items) => items.toSorted((a, b) => (order === 'asc' ? a - b : b - a));
        const seen = [];
        for (let rest = { from: 0, to: 10 ** 15 }; rest;) {
          const window = await (order === 'asc'
            ? ascending.first('one list, whose guesses come from other times', source, rest, wanted)
            : firstWindow(source, rest, order, wanted));
          assert.ok(!window.rest || window.items.length >= wanted);
          seen.push(...inOrder(window.items));
          rest = window.rest;
        }
        assert.deepEqual(seen, inOrder(all));
      },
    ),
  );
});

test('sandboxes are listed from Temporal by page and by filter, with those of an earlier release and those just seen', async (t) => {
  const client = new Client({ connection: await connectToNewTemporal(t) });
  const recordOf = (sandboxId, startedAt, { state = 'running', metadata = {}, templateId = 'base' } = {}) => ({
    spec: { sandboxId, rootId: sandboxId, templateId, machine, metadata, createdAt: 1 },
    status: { state, revision: 1, startedAt, placement: { hostId: 'host' } },
  });
  const start = (record, isOld = false) => {
    const { typedSearchAttributes: all, ...shown } = presentationOf(record, Date.now());
    const typedSearchAttributes = all.filter(({ key }) => !isOld || !/Ms$|Labels$/.test(key.name));
    const options = {
      workflowId: `sandbox-${record.spec.sandboxId}`,
      taskQueue: 'nobody',
      ...shown,
      typedSearchAttributes,
    };
    return until('Temporal takes it', () => client.workflow.start('sandbox', options));
  };
  const odd = `it's "odd" OR 1=1`;
  const crowded = Object.fromEntries(Array.from({ length: 500 }, (_, at) => [`key${at}`, 'value']));
  // Started out of their order, as when some have been resumed.
  const records = [...Array(24).keys()].map((at) =>
    recordOf(`s${at}`, 1000 + ((at * 7) % 12), {
      state: at % 4 ? 'running' : 'paused',
      metadata: at % 3 ? {} : { [odd]: odd },
      templateId: at === 5 ? 'other' : 'base',
    }),
  );
  records.push(recordOf('crowded', 900, { metadata: { ...crowded, [odd]: odd } }));
  for (const record of records) await start(record);
  records.push(recordOf('old', 1005));
  await start(records.at(-1), true);
  await start(recordOf('unborn', 2000, { state: 'starting' }));
  const ended = await start(recordOf('ended', 2000));

  const workflows = new SandboxWorkflows(client, 1);
  const lists = new SandboxLists(new WorkflowClient(client), workflows, new RecentRecords(workflows), 1);
  await workflows.describe('ended');
  await ended.terminate();
  await until(
    'all are visible',
    async () => (await workflows.sandboxesOn('host', 'all')).length === records.length + 1,
  );
  const idsOf = (items) => items.map(({ spec }) => spec.sandboxId);
  const listed = async (filter, order, limit) =>
    idsOf(await allPages((request) => lists.page(filter, { ...request, by: 'start', order }), limit));
  const oldestFirst = records.toSorted(
    (a, b) => a.status.startedAt - b.status.startedAt || (a.spec.sandboxId < b.spec.sandboxId ? -1 : 1),
  );

  assert.deepEqual(await listed({}, 'asc', 4), idsOf(oldestFirst));
  assert.deepEqual(await listed({}, 'desc', 3), idsOf(oldestFirst).reverse());
  for (const [filter, isWanted] of [
    [{ states: ['paused'] }, ({ status }) => status.state === 'paused'],
    [{ pairs: [[odd, odd]] }, ({ spec }) => odd in spec.metadata],
    [{ pairs: [['key499', 'value']] }, ({ spec }) => spec.sandboxId === 'crowded'],
    [{ templateIds: ['other', 'none'] }, ({ spec }) => spec.templateId === 'other'],
    [{ startedAfter: 1009 }, ({ status }) => status.startedAt >= 1009],
  ]) {
    assert.deepEqual(await listed(filter, 'asc', 5), idsOf(oldestFirst.filter(isWanted)), JSON.stringify(filter));
  }

  await start(recordOf('fresh', 3000));
  await workflows.describe('fresh');
  assert.deepEqual(idsOf((await lists.page({}, { by: 'start', limit: 1 })).items), ['fresh']);
});

test('a store that was indexed before there were teams lists its published templates, and is then filled again', async (t) => {
  const catalog = emptyCatalog(t);
  const { store, indexes, templates } = catalog;
  await addBuild(catalog, 'base', 1);
  const keys = await store.list('indexes/default/published/');
  await store.delete(keys[0].key);
  await store.put(
    'indexes/default/filled',
    Buffer.from(JSON.stringify({ format: 1, value: { filledUpTo: Date.now() + 3600_000 } })),
  );
  assert.equal((await indexes.page(templates.records, 'published', { limit: 5 })).items.length, 1);
  await fill(catalog);
  assert.deepEqual(await store.list('indexes/default/published/'), keys);
});
