/** The FUSE daemon, the publisher, the fetcher and the collector together, against a model. */
import assert from 'node:assert/strict';
import { randomBytes } from 'node:crypto';
import { readdirSync, rmSync, statSync, symlinkSync, writeFileSync } from 'node:fs';
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { afterEach, beforeEach, test } from 'node:test';
import { deferred } from '../../dist/domain/async.js';
import { createLogger } from '../../dist/domain/process/log.js';
import { Uploader } from '../../dist/host/snapshots/uploader.js';
import { addon } from '../../dist/native/addon.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';
import { Layers } from '../../dist/storage/daemon/layers.js';
import { emptyMap } from '../../dist/storage/page-map.js';
import { collectGarbage } from '../../dist/storage/collection/collector.js';
import { encodeManifest, manifestKey, readManifest, readRoot, tableKey } from '../../dist/storage/remote/manifest.js';
import { encodeOrigin } from '../../dist/storage/snapshot-file.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { BareDisks, holdLargePuts, writeAt } from '../support/bare-disks.js';
import { scratchFolder } from '../support/processes.js';
import { seededRandom } from '../support/property.js';
import { sleep, until } from '../support/wait.js';

const mb = 2 ** 20;
let folder;
let store;
let hosts;

async function startHost(variables) {
  hosts.push(await BareDisks.start(store, variables));
  return hosts.at(-1);
}

beforeEach(() => {
  folder = scratchFolder();
  hosts = [];
  store = new FolderStore(folder);
});
afterEach(async () => {
  for (const { host } of hosts) await host.destroy();
  rmSync(folder, { recursive: true });
});

const storedBytes = async (prefix = 'packs/') => (await store.list(prefix)).reduce((sum, { bytes }) => sum + bytes, 0);

async function contentOf(host, snapshotId) {
  const disk = await host.open(snapshotId);
  return readFile(disk.file).finally(() => host.storage.call('detach', disk.vmId));
}

async function publishImage(host, image) {
  const snapshotId = await host.capture(await host.fromImage(image));
  await host.publisher.publish(snapshotId);
  return snapshotId;
}

test('a random tree of writes and snapshots reads back right: here, after a crash, and on another host', async () => {
  const random = seededRandom();
  const below = (limit) => Math.floor(random() * limit);
  const home = await startHost();
  const image = Buffer.concat([randomBytes(mb), Buffer.alloc(2 * mb), randomBytes(mb)]);
  const tree = [{ snapshotId: await home.capture(await home.fromImage(image)), model: image }];
  for (let count = 0; count < 30; count++) {
    const parent = tree[random() < 0.7 ? tree.length - 1 : below(tree.length)];
    const disk = await home.open(parent.snapshotId);
    const model = Buffer.from(parent.model);
    for (let writes = below(8); writes > 0; writes--) {
      const data = (random() < 0.3 ? Buffer.alloc : randomBytes)(1 + below(random() < 0.5 ? 5000 : 400_000));
      const position = below(model.length - data.length);
      await writeAt(disk, position, data);
      data.copy(model, position);
    }
    assert.ok((await readFile(disk.file)).equals(model));
    tree.push({ snapshotId: await home.capture(disk), model });
  }
  for (const { snapshotId } of tree) await home.storage.call('awaitLocal', snapshotId);
  for (const { snapshotId } of tree.splice(0, 10)) await home.storage.call('unpin', snapshotId);
  await home.restartDaemon();
  const away = await startHost();
  for (const { snapshotId, model } of tree.toReversed()) {
    await home.publisher.publish(snapshotId);
    for (const host of [home, away]) assert.ok((await contentOf(host, snapshotId)).equals(model));
  }
});

test('an upload holds only what changed, once, compressed, and shares unchanged tables', async () => {
  const host = await startHost();
  const image = Buffer.alloc(260 * mb);
  for (const at of [0, 257 * mb]) randomBytes(2 * mb).copy(image, at);
  const parent = await publishImage(host, image);
  const before = await storedBytes();
  const disk = await host.open(parent);
  const twice = randomBytes(mb);
  await writeAt(
    disk,
    8 * mb,
    Buffer.concat([twice, twice, Buffer.alloc(mb), Buffer.from(randomBytes(mb / 2).toString('hex'))]),
  );
  const child = await host.capture(disk);
  await host.publisher.publish(child);
  const uploaded = (await storedBytes()) - before;
  assert.ok(uploaded > 1.5 * mb && uploaded < 1.6 * mb, `uploaded ${uploaded}`);
  const old = (await readRoot(store, parent)).disk;
  const young = (await readRoot(store, child)).disk;
  assert.notDeepEqual(young[0], old[0]);
  assert.deepEqual(young[1], old[1]);
});

test('a manifest appears only after all that it needs, whichever upload fails', async () => {
  const host = await startHost();
  const away = await startHost();
  const image = randomBytes(20 * mb);
  const snapshotId = await host.capture(await host.fromImage(image));
  for (const failing of ['packs/', 'tables/', 'manifests/']) {
    store.put = (key, data) =>
      key.startsWith(failing) ? Promise.reject(new Error('refused')) : FolderStore.prototype.put.call(store, key, data);
    await assert.rejects(host.publisher.publish(snapshotId), /refused/);
    assert.equal(await readRoot(store, snapshotId), undefined);
    assert.equal((await host.storage.call('describe', snapshotId)).level, 'local');
  }
  delete store.put;
  await host.publisher.publish(snapshotId);
  assert.ok((await contentOf(away, snapshotId)).equals(image));
  assert.ok((await storedBytes()) < 21 * mb, 'packs that had been uploaded were uploaded again');
});

test("a checkpoint's upload overtakes an image's, and one that needs the image waits for it and does not repeat it", async () => {
  const host = await startHost();
  const small = await publishImage(host, randomBytes(mb));
  const image = await host.capture(await host.fromImage(randomBytes(66 * mb)));
  const checkpoint = await changeOf(small);
  const child = await changeOf(image);
  async function changeOf(snapshotId) {
    const disk = await host.open(snapshotId);
    await writeAt(disk, 0, randomBytes(4096));
    return host.capture(disk);
  }
  const { held, gate } = holdLargePuts(store);
  const uploads = [host.publisher.publish(image, 'template')];
  await held.promise;
  uploads.push(host.publisher.publish(child, 'checkpoint'));
  await host.publisher.publish(checkpoint, 'checkpoint');
  assert.equal(await readRoot(store, child), undefined);
  gate.resolve();
  await Promise.all(uploads);
  assert.ok((await storedBytes()) < 68 * mb);
  assert.ok((await contentOf(await startHost(), child)).equals(await contentOf(host, child)));
});

test('an image larger than the cache reads back right, on its own host and on another, within the bound', async () => {
  const image = randomBytes(64 * mb);
  image.copy(image, 40 * mb + 4096, 0, mb);
  const home = await startHost({ COPPICE_CACHE_MB: '16' });
  const away = await startHost({ COPPICE_CACHE_MB: '16' });
  const snapshotId = await publishImage(home, image);
  for (const host of [home, away, home]) {
    const { layers } = host.host.paths;
    const usedMb = () => readdirSync(layers).reduce((sum, name) => sum + statSync(join(layers, name)).blocks / 2048, 0);
    assert.ok((await contentOf(host, snapshotId)).equals(image));
    await until('the cache is within its bound', () => usedMb() < 17);
    await host.restartDaemon();
  }
});

test('a disk whose sync fails makes its snapshot lost, however a second sync would end', async () => {
  const host = await startHost();
  const disk = await host.open(await publishImage(host, randomBytes(mb)));
  await writeAt(disk, 0, randomBytes(4096));
  // Syncing this fails.
  const layer = join(host.host.paths.layers, `disk-${disk.vmId}`);
  rmSync(layer);
  symlinkSync('/dev/null', layer);
  const snapshotId = await host.capture(disk);
  await until('it is gone', async () => !(await host.storage.call('describe', snapshotId)));
});

test('eviction from many large, nearly empty disks does work only for their data', async (t) => {
  for (let count = 0; count < 100; count++) {
    const path = join(folder, `disk-${count}`);
    writeFileSync(path, '');
    await writeAt({ file: path }, 8192 * mb - mb, randomBytes(mb));
    writeFileSync(`${path}.origin`, encodeOrigin(emptyMap(8192 * 256)));
  }
  const evictPages = t.mock.method(addon(), 'evictPages');
  const layers = new Layers(folder, 50 * mb, createLogger('test', 'error'));
  assert.ok(layers.cachedBytes >= 100 * mb);
  layers.trim();
  await until('the cache is within its bound', () => layers.cachedBytes <= 40 * mb);
  assert.ok(evictPages.mock.callCount() <= 400, `${evictPages.mock.callCount()} evictions`);
});

test('a corrupt chunk, index or table is an error, never data', async () => {
  const snapshotId = await publishImage(await startHost(), randomBytes(mb));
  const [pack] = await store.list('packs/');
  const [table] = await store.list('tables/');
  for (const [{ key }, at, expected] of [
    [pack, 600_000, { code: 'EIO' }],
    [pack, 50, { code: 'EIO' }],
    [table, 40, { type: 'Corrupt' }],
  ]) {
    const { data } = await store.get(key);
    await store.put(key, Buffer.from(data).fill(data[at] ^ 1, at, at + 1));
    await assert.rejects(contentOf(await startHost(), snapshotId), expected);
    await store.put(key, data);
  }
});

test('a read waits while the store is down, and then succeeds', async () => {
  const image = randomBytes(mb);
  const snapshotId = await publishImage(await startHost(), image);
  const away = await startHost();
  const disk = await away.open(snapshotId);
  store.getRange = () => Promise.reject(new Error('down'));
  const reading = readFile(disk.file);
  assert.equal(await Promise.race([reading, sleep(700, 'waiting')]), 'waiting');
  delete store.getRange;
  assert.ok((await reading).equals(image));
});

test('collection frees what nothing refers to, and spares an upload in progress and what is claimed meanwhile', async (t) => {
  const host = await startHost();
  const catalog = new Catalog(store);
  const images = [0, 1, 2].map(() => randomBytes(2 * mb));
  const dropped = await publishImage(host, images[0]);
  const claimedLate = await publishImage(host, images[1]);
  for (const snapshotId of [dropped, claimedLate]) await host.storage.call('unpin', snapshotId);
  await catalog.checkpoints.commit('ended', 1, { snapshotId: dropped, hostId: 'h', takenAt: 1 });

  const uploading = await host.capture(await host.fromImage(images[2]));
  const { promise: gate, resolve: openGate } = deferred();
  store.put = async (key, data) => {
    await FolderStore.prototype.put.call(store, key, data);
    if (key.startsWith('packs/')) await gate;
  };
  const upload = host.publisher.publish(uploading);
  await until('the pack is uploaded', async () => (await store.list('packs/')).length === 3);
  await catalog.fleet.roots.put('h', await host.publisher.roots());

  // The first marking lists templates after it has read the checkpoints.
  t.mock.method(catalog.templates.records, 'page').mock.mockImplementationOnce(async () => {
    await catalog.checkpoints.commit('open', 1, { snapshotId: claimedLate, hostId: 'h', takenAt: 1 });
    return { entries: [] };
  });
  const collection = collectGarbage(catalog, { graceMs: 1, isSandboxOpen: async (id) => id !== 'ended' });
  assert.equal((await collection).objects, 3);
  openGate();
  await upload;

  const away = await startHost();
  assert.equal(await readRoot(store, dropped), undefined);
  assert.ok((await contentOf(away, claimedLate)).equals(images[1]));
  assert.ok((await contentOf(away, uploading)).equals(images[2]));
});

test('a collection reads a manifest whole only once, unless it is written again meanwhile', async (t) => {
  const host = await startHost();
  const catalog = new Catalog(store);
  const image = randomBytes(mb);
  const steady = await publishImage(host, randomBytes(mb));
  const rewritten = await publishImage(host, image);
  await catalog.rl.holds.put('e', { workflowId: 'episode-e', snapshotIds: [steady, rewritten] });
  // As from a repeated upload, whose tables are in the store already and whose manifest comes between the markings.
  const { root, newTables } = encodeManifest((await readManifest(store, rewritten)).snapshot, {});
  for (const [tableId, data] of newTables) await store.put(tableKey(tableId), data);
  t.mock.method(catalog.templates.records, 'page').mock.mockImplementationOnce(async () => {
    await store.put(manifestKey(rewritten), root);
    return { entries: [] };
  });

  const get = t.mock.method(store, 'get');
  assert.equal((await collectGarbage(catalog, { graceMs: 0, isWorkflowOpen: async () => true })).objects, 0);
  const readsOf = (id) => get.mock.calls.filter((call) => call.arguments[0] === manifestKey(id)).length;
  assert.deepEqual([steady, rewritten].map(readsOf), [1, 2]);
  assert.ok((await contentOf(await startHost(), rewritten)).equals(image));
});

test('a host that lost its disk after an upload calls a checkpoint durable only if recovery would find it', async () => {
  const catalog = new Catalog(store);
  const wiped = await startHost();
  const snapshotId = await publishImage(await startHost(), randomBytes(mb));
  const uploader = new Uploader('h', wiped.storage, wiped.publisher, catalog, createLogger('test', 'error'));
  const awaitIt = () => uploader.await({ snapshotId, level: 'durable', sandboxId: 's', takenAt: 2 }, 60_000);
  await assert.rejects(awaitIt(), { type: 'SnapshotLost' });
  await catalog.checkpoints.commit('s', 1, { snapshotId: 'older', hostId: 'h', takenAt: 1 });
  await assert.rejects(awaitIt(), { type: 'SnapshotLost' });
  await catalog.checkpoints.commit('s', 1, { snapshotId, hostId: 'h', takenAt: 2 });
  await awaitIt();
});
