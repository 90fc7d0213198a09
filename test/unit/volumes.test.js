import assert from 'node:assert/strict';
import { once } from 'node:events';
import * as fs from 'node:fs';
import { connect } from 'node:net';
import { constants } from 'node:os';
import { join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { after, test } from 'node:test';
import { CoppiceError } from '../../dist/domain/errors.js';
import { mountsSchema, taskMountsSchema } from '../../dist/domain/volumes/volume.js';
import { BlockCache } from '../../dist/host/volumes/block-cache.js';
import { createVolumeServer, keyOfMount } from '../../dist/host/volumes/server.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';
import { sweepVolumes } from '../../dist/storage/collection/volumes.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { VolumeContents } from '../../dist/storage/volumes/contents.js';
import { storeContent } from '../../dist/storage/volumes/editor.js';
import { blockBytes } from '../../dist/storage/volumes/entries.js';
import { VolumeObjects } from '../../dist/storage/volumes/objects.js';
import { Draft, Tree } from '../../dist/storage/volumes/tree.js';
import { scratchFolder } from '../support/processes.js';
import { fc } from '../support/property.js';

const scratch = scratchFolder();
after(() => fs.rmSync(scratch, { recursive: true, force: true }));
const newFolder = () => fs.mkdtempSync(join(scratch, 'case-'));
const dayMs = 24 * 3600_000;

/** For properties, which a folder's syncs would slow. */
function memoryStore() {
  const objects = new Map();
  const put = async (key, data) => void objects.set(key, { data, version: String(Math.random()) });
  return {
    get: async (key) => objects.get(key),
    put,
    putIf: async (key, data, version) => objects.get(key)?.version === version && put(key, data).then(() => true),
  };
}

async function newVolume() {
  const catalog = new Catalog(new FolderStore(newFolder()));
  const { id } = await catalog.volumes.add(undefined, 'data');
  const { contents } = catalog.volumes;
  const put = async (path, data) => {
    const content = await storeContent(contents.objectsOf(id), path, [Buffer.from(data)]);
    await contents.edit(id, (editor) => editor.putFile(path, {}, content, true));
  };
  const mount = async (mode) =>
    (await catalog.volumes.mountsFor(undefined, [{ name: 'data', path: '/data', mode }], { defaults: {} }))[0];
  return { catalog, id, contents, put, mount };
}

const readAll = async (reader, path) => buffer(reader.read(await reader.stat(path, 'file')));

test('property: a tree is a sorted map, and each of its versions stays as it was', async () => {
  const key = fc.stringMatching(/^[a-c]{1,4}$/);
  const batch = fc.array(fc.tuple(key, fc.option(fc.nat(), { nil: undefined, freq: 3 })), {
    maxLength: 60,
    size: 'max',
  });
  await fc.assert(
    fc.asyncProperty(fc.array(batch, { maxLength: 8 }), key, async (batches, wanted) => {
      const tree = new Tree(new VolumeObjects(memoryStore(), 'v'), 3);
      const versions = [{ root: await tree.empty(), model: [] }];
      for (const changes of batches) {
        const { root, model } = versions.at(-1);
        const next = [...new Map([...model, ...changes])]
          .filter(([, value]) => value !== undefined)
          .sort(([a], [b]) => (a < b ? -1 : 1));
        const inPage = next.filter(([each]) => each.startsWith('b') && each > `b${wanted}`).slice(0, 5);
        assert.deepEqual(
          await new Draft(tree, root, changes).list('b', wanted, 5),
          inPage.map(([each, value]) => [each.slice(1), value]),
        );
        versions.push({ root: await tree.change(root, new Map(changes)), model: next });
      }
      for (const { root, model } of versions) {
        assert.deepEqual(await new Draft(tree, root).list(''), model);
        assert.equal(await tree.get(root, wanted), new Map(model).get(wanted));
      }
    }),
  );
});

test("property: a volume does what Linux's own file system does", async () => {
  const path = fc.constantFrom('/a', '/a', '/b', '/d', '/d/a', '/d/d', '/d/d/a');
  const place = fc
    .tuple(fc.nat(2), fc.integer({ min: -3, max: 3 }))
    .map(([block, off]) => Math.max(0, block * blockBytes + off));
  const operations = {
    file: [(editor, at) => editor.make(at, { type: 'file' }), (at) => fs.writeFileSync(at, '', { flag: 'wx' })],
    folder: [(editor, at) => editor.make(at, { type: 'directory' }), (at) => fs.mkdirSync(at)],
    write: [
      (editor, at, _to, offset, data) => editor.write(at, offset, data),
      (at, _to, offset, data) => {
        const file = fs.openSync(at, 'r+');
        fs.writeSync(file, data, 0, data.length, offset);
        fs.closeSync(file);
      },
    ],
    truncate: [(editor, at, _to, size) => editor.truncate(at, size), (at, _to, size) => fs.truncateSync(at, size)],
    rename: [(editor, at, to) => editor.rename(at, to, true), (at, to) => fs.renameSync(at, to)],
    remove: [
      (editor, at) => editor.remove(at),
      (at) => (fs.statSync(at).isFile() ? fs.unlinkSync(at) : fs.rmdirSync(at)),
    ],
    removeAll: [(editor, at) => editor.remove(at, true), (at) => fs.statSync(at) && fs.rmSync(at, { recursive: true })],
  };
  const name = fc.constantFrom('file', 'file', 'write', 'write', 'truncate', 'folder', ...Object.keys(operations));
  const step = fc.tuple(name, path, path, place, fc.constantFrom(1, 5, blockBytes + 2));
  const succeeds = (work) =>
    Promise.resolve()
      .then(work)
      .then(
        () => true,
        (error) => (error.errno ? false : Promise.reject(error)),
      );
  await fc.assert(
    fc.asyncProperty(fc.array(step, { minLength: 15, maxLength: 40 }), async (steps) => {
      const folder = newFolder();
      const contents = new VolumeContents(memoryStore());
      await contents.start('v');
      for (const [index, [kind, at, to, offset, length]] of steps.entries()) {
        const data = Buffer.alloc(length, index + 1);
        const [ours, linux] = operations[kind];
        assert.equal(
          await succeeds(() => contents.edit('v', (editor) => ours(editor, at, to, offset, data))),
          await succeeds(() => linux(folder + at, folder + to, offset, data)),
        );
      }
      const reader = await contents.open('v');
      const totals = { bytes: 0, entries: 0 };
      for (const folders = ['/']; folders.length > 0;) {
        const at = folders.pop();
        const listed = await reader.list(await reader.stat(at));
        assert.deepEqual(
          listed.map(([each]) => each),
          fs.readdirSync(folder + at).sort(),
        );
        for (const [each, { type, size }] of listed) {
          Object.assign(totals, { bytes: totals.bytes + size, entries: totals.entries + 1 });
          if (type === 'directory') folders.push(join(at, each));
          else assert.ok((await readAll(reader, join(at, each))).equals(fs.readFileSync(join(folder, at, each))));
        }
      }
      const { bytes, entries } = await contents.head('v');
      assert.deepEqual({ bytes, entries }, totals);
      fs.rmSync(folder, { recursive: true });
    }),
    { numRuns: 40 },
  );
});

test('writers in several processes lose nothing, and just one of them makes a name', async () => {
  const { catalog, id, contents, put } = await newVolume();
  await put('/shared', '');
  const writers = [0, 1, 2].map(() => new VolumeContents(catalog.store));
  const made = await Promise.allSettled(
    Array.from({ length: 30 }, async (_, at) => {
      await writers[at % 3].edit(id, (editor) => editor.write('/shared', at, Buffer.of(at + 1)));
      await writers[at % 3].edit(id, (editor) => editor.make('/lock', { type: 'directory' }));
    }),
  );
  assert.deepEqual(made.map(({ reason }) => reason?.errno).sort(), [...Array(29).fill('EEXIST'), undefined]);
  assert.deepEqual(
    [...(await readAll(await contents.open(id), '/shared'))],
    Array.from({ length: 30 }, (_, at) => at + 1),
  );
});

test('collection keeps the latest and the mounted versions, and in time deletes the rest', async (t) => {
  const { catalog, id, contents, put, mount } = await newVolume();
  const mounted = new Set();
  const sizes = async () =>
    (await catalog.store.list('volumes/objects/'))
      .map(({ bytes }) => bytes)
      .filter((bytes) => bytes >= 5000)
      .sort();
  t.mock.timers.enable({ apis: ['Date'], now: Date.now() });
  async function collectDaily(days, isDryRun = false) {
    for (let day = 0; day < days; day++) {
      await sweepVolumes({ catalog, isDryRun, isMounted: async (version) => mounted.has(version) });
      t.mock.timers.tick(dayMs + 60_000);
    }
  }
  await put('/file', Buffer.alloc(5001));
  const used = await mount('read-only');
  mounted.add(used.version);
  await put('/file', Buffer.alloc(5002));
  await mount('copy-on-write');
  await put('/file', Buffer.alloc(5003));
  await put('/file', Buffer.alloc(5004));
  await collectDaily(2);
  await collectDaily(2, true);
  assert.deepEqual(await sizes(), [5001, 5002, 5003, 5004]);
  await collectDaily(2);
  assert.deepEqual(await sizes(), [5001, 5002, 5004]);
  t.mock.timers.tick(60 * dayMs);
  await collectDaily(1);
  assert.deepEqual(await sizes(), [5001, 5004]);

  await catalog.volumes.delete(undefined, id);
  await assert.rejects(contents.open(id), { type: 'NotFound' });
  await collectDaily(3);
  assert.deepEqual(
    [await sizes(), (await readAll(await contents.open(id, used.version), '/file')).length],
    [[5001], 5001],
  );
  mounted.clear();
  await collectDaily(1);
  assert.deepEqual(await catalog.store.list('volumes/'), []);
});

test('a damaged block is an error and never wrong data, and a damaged copy on a host is fetched again', async () => {
  const { catalog, id, put } = await newVolume();
  await put('/file', 'x'.repeat(5000));
  const folder = newFolder();
  const readOnHost = async () =>
    String(await readAll(await new VolumeContents(catalog.store, new BlockCache(folder, 1 << 20)).open(id), '/file'));
  const { key } = (await catalog.store.list('volumes/objects/')).find(({ bytes }) => bytes === 5000);
  await readOnHost();
  fs.writeFileSync(join(folder, key.split('/').at(-1)), 'y'.repeat(5000));
  assert.equal(await readOnHost(), 'x'.repeat(5000));
  await catalog.store.put(key, Buffer.from('y'.repeat(5000)));
  assert.equal(await readOnHost(), 'x'.repeat(5000));
  fs.rmSync(folder, { recursive: true });
  await assert.rejects(readOnHost(), /is damaged/);
});

test("a host refuses a hostile guest's calls, and makes it wait out the store's outage", async (t) => {
  const { catalog, put, mount } = await newVolume();
  await put('/file', 'text');
  const readOnly = await mount('read-only');
  const shared = await mount('shared');
  let outages = 0;
  const store = new Proxy(catalog.store, {
    get: (real, name) =>
      outages-- > 0 ? () => Promise.reject(new CoppiceError('Unavailable', 'down')) : real[name].bind(real),
  });
  const server = createVolumeServer({
    contents: new VolumeContents(store),
    mounts: [readOnly, shared],
    bytesPerSecond: Infinity,
    onFault() {},
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.after(() => server.close());
  async function call(target, operation, path, numbers = [], data = '', claimedBytes = data.length) {
    const head = Buffer.concat([
      Buffer.from(Uint32Array.of(operation, path.length, claimedBytes, 0).buffer),
      Buffer.from(keyOfMount(target)),
      Buffer.from(BigInt64Array.from([0, 1, 2, 3, 4], (at) => BigInt(numbers[at] ?? 0)).buffer),
    ]);
    const socket = connect(server.address().port, '127.0.0.1');
    socket.write(Buffer.concat([head, Buffer.from(path + data, 'latin1')]));
    const [reply] = await Promise.race([once(socket, 'data'), once(socket, 'end')]);
    socket.destroy();
    return (
      reply &&
      (Object.keys(constants.errno).find((code) => constants.errno[code] === reply.readUInt32LE(0)) ??
        String(reply.subarray(8)))
    );
  }
  assert.equal(await call(readOnly, 6, '/file', [0], 'x'), 'EROFS');
  assert.equal(await call({ ...readOnly, mode: 'shared' }, 6, '/file', [0], 'x'), 'ESTALE');
  assert.equal(await call(shared, 1, '/../file'), 'EINVAL');
  assert.equal(await call(shared, 1, '/\xff'), 'EINVAL');
  assert.equal(await call(shared, 5, '/device', [0o60666]), 'EINVAL');
  assert.equal(await call(shared, 9, '/'), 'ENOTEMPTY');
  assert.equal(await call(shared, 7, '/file', [2n ** 62n]), 'EFBIG');
  assert.equal(await call(shared, 6, '/file', [2n ** 62n], 'x'), 'EFBIG');
  assert.equal(await call(shared, 6, '/file', [0], '', 2 ** 31), undefined);
  assert.equal(await call(shared, 3, '/file', [0, 4, 1]), 'ESTALE');
  outages = 3;
  assert.equal(await call(shared, 3, '/file', [1, 2n ** 62n]), 'ext');
  assert.ok(outages < 0);
});

test('a mount is refused with the cause', () => {
  const causeOf = (schema, ...mounts) =>
    schema.safeParse(mounts.map((mount) => ({ name: 'data', path: '/data', ...mount }))).error?.issues[0].message;
  for (const path of ['data', '/', '/data/', '/a//b', '/a/../b', '/./a']) {
    assert.match(causeOf(mountsSchema, { path }), /absolute and normalised/);
  }
  assert.match(causeOf(mountsSchema, { path: '/dev/x' }), /guest's system/);
  assert.match(causeOf(mountsSchema, {}, {}), /twice/);
  assert.match(causeOf(mountsSchema, { name: 'data:rw' }), /:ro or :cow/);
  assert.match(causeOf(taskMountsSchema, { mode: 'shared' }), /affect each other/);
  assert.deepEqual(
    taskMountsSchema
      .parse([
        { name: 'a', path: '/a' },
        { name: 'a:cow', path: '/.b' },
      ])
      .map(({ mode }) => mode),
    ['read-only', 'copy-on-write'],
  );
});
