import assert from 'node:assert/strict';
import { randomBytes, randomUUID } from 'node:crypto';
import { rmSync } from 'node:fs';
import { buffer } from 'node:stream/consumers';
import { test } from 'node:test';
import { buildLimits, dayMs } from '../../dist/domain/templates/build.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';
import { targetOfName } from '../../dist/storage/catalog/templates.js';
import { Uploads } from '../../dist/storage/catalog/uploads.js';
import { collectGarbage } from '../../dist/storage/collection/collector.js';
import { encodeManifest, manifestKey } from '../../dist/storage/remote/manifest.js';
import { emptyMap, pagesPerMb } from '../../dist/storage/page-map.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { scratchFolder } from '../support/processes.js';

function emptyCatalog(t) {
  const home = scratchFolder();
  t.after(() => rmSync(home, { recursive: true }));
  return new Catalog(new FolderStore(home));
}

const machine = {
  cpuCount: 1,
  memoryMb: 128,
  diskMb: 1,
  platform: { driver: 'qemu', vmmVersion: '1', cpu: 'emulated' },
};
const stageOf = (snapshotId) => ({
  snapshot: { snapshotId, hostId: 'h', takenAt: 1 },
  machine,
  defaults: { user: 'user', workdir: '', environment: { sealed: '' } },
});
const line = (message, isOutput) => ({ at: 1, level: 'info', message, isOutput });

test('an upload comes back whole, within its template, or not at all', async (t) => {
  const { store } = emptyCatalog(t);
  const uploads = new Uploads(store, 10 << 20);
  const content = randomBytes(9 << 20);
  await uploads.put('a', 'hash', [content.subarray(0, 7), content.subarray(7)]);
  const upload = await uploads.find('a', 'hash');
  assert.ok(content.equals(await buffer(uploads.read(upload))));
  assert.equal(await uploads.find('b', 'hash'), undefined);

  await assert.rejects(uploads.put('a', 'large', [content, content]), /at most 10485760 bytes/);
  assert.equal(await uploads.find('a', 'large'), undefined);
  await store.put(`uploads/parts/${upload.uploadId}/1`, Buffer.alloc(4 << 20));
  await assert.rejects(buffer(uploads.read(upload)), /damaged/);
});

test('a log reads the same from any offset, and a full one takes no more output', async (t) => {
  const { buildLogs } = emptyCatalog(t);
  const numbered = Array.from({ length: buildLimits.logLines + 50 }, (_, index) => line(String(index), true));
  assert.equal(await buildLogs.append('b', numbered.slice(0, 130)), false);
  assert.equal(await buildLogs.append('b', [...numbered.slice(130), line('failed')]), true);
  const messagesAt = async (offset) => (await buildLogs.read('b', offset)).map(({ message }) => message);
  assert.deepEqual(await messagesAt(198), ['198', '199']);
  assert.deepEqual(await messagesAt(buildLimits.logLines), ['failed']);
  assert.deepEqual(await messagesAt(buildLimits.logLines + 1), []);
});

test('cached steps, uploads and logs are kept while in use, and collected when old', async (t) => {
  const catalog = emptyCatalog(t);
  const { store, stepCache, uploads, builds, buildLogs } = catalog;
  const longAgo = Date.now() - buildLimits.keepMs - 2 * dayMs;
  const buildIds = {};
  for (const [id, at] of Object.entries({ old: longAgo, used: longAgo, fresh: Date.now() })) {
    const maps = { memory: emptyMap(128 * pagesPerMb), disk: emptyMap(pagesPerMb) };
    const { root } = encodeManifest({ snapshotId: id, machine, takenAt: 1, deviceState: Buffer.of(), ...maps }, {});
    await store.put(manifestKey(id), root);
    const buildId = (buildIds[id] = randomUUID());
    await stepCache.put(id, stageOf(id), buildId, at);
    await uploads.put('t', id, [Buffer.from(id)], at);
    const size = { cpuCount: 1, memoryMb: 128, minFreeDiskMb: 0 };
    await builds.add({ ...targetOfName('t'), ...size, buildId, status: 'error', createdAt: at, updatedAt: at });
    await buildLogs.append(buildId, [line(id)]);
  }
  await stepCache.find('used', longAgo + 6 * dayMs);
  await uploads.find('t', 'used', longAgo + 6 * dayMs);
  await store.put(`uploads/parts/${Date.now()}-00/0`, Buffer.from('still arriving'));
  await store.put(`uploads/parts/${longAgo}-00/0`, Buffer.from('abandoned'));

  await collectGarbage(catalog, { graceMs: 0, isSandboxOpen: async () => false });
  const keysIn = async (prefix) => (await store.list(prefix)).map(({ key }) => key);
  assert.deepEqual(await keysIn('manifests/'), ['fresh', 'used'].map(manifestKey));
  const parts = await Promise.all(
    (await keysIn('uploads/parts/')).map(async (key) => `${(await store.get(key)).data}`),
  );
  assert.deepEqual(parts.sort(), ['fresh', 'still arriving', 'used']);
  assert.deepEqual(await keysIn('builds/logs/'), [`builds/logs/${buildIds.fresh}/0`]);
  assert.deepEqual(
    (await builds.list(targetOfName('t').templateId)).map(({ buildId }) => buildId),
    [buildIds.fresh],
  );
});

test('builds that lose their tag stay for a day, and then only the last few', async (t) => {
  const { templates } = emptyCatalog(t);
  for (const [name, createdAt, kept] of [
    ['racing', Date.now(), 8],
    ['dated', Date.now() - 2 * dayMs, 5],
  ]) {
    for (let count = 0; count < 8; count++) {
      await templates.addBuild(targetOfName(name), { ...stageOf('s'), buildId: randomUUID(), createdAt });
    }
    assert.equal((await templates.find(name)).builds.length, kept);
  }
});
