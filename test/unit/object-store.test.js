/** One suite for every kind of object store. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { rmSync } from 'node:fs';
import { after, before, describe, test } from 'node:test';
import { z } from 'zod';
import { mapLimited } from '../../dist/domain/async.js';
import { readConfig } from '../../dist/domain/process/config.js';
import { Checkpoints } from '../../dist/storage/catalog/checkpoints.js';
import { openStore } from '../../dist/storage/stores/open-store.js';
import { Records } from '../../dist/storage/stores/records.js';
import { checkStore } from '../../dist/storage/stores/store-check.js';
import { scratchFolder } from '../support/processes.js';
import { storeKinds } from '../support/stores.js';

for (const { kind, start, skip } of storeKinds) {
  describe(kind, { skip }, () => {
    let backend;
    let store;
    before(async () => {
      backend = await start();
      Object.assign(process.env, backend.variables);
      // SeaweedFS makes writers that race wait seconds for its lock.
      store = await openStore(readConfig({ ...backend.variables, COPPICE_TIME_SCALE: '6' }));
    });
    after(() => backend?.stop());

    test('objects come back whole and by range, and a missing one is no error', async () => {
      const data = randomBytes(300_000);
      await store.put('a/b', data);
      assert.ok((await store.get('a/b')).data.equals(data));
      assert.ok((await store.getRange('a/b', 1000, 5000)).equals(data.subarray(1000, 6000)));
      assert.ok((await store.getRange('a/b', 299_990, 100)).equals(data.subarray(299_990)));
      await store.delete('a/b');
      await store.delete('a/b');
      assert.deepEqual(
        [await store.get('a/b'), await store.getRange('a/b', 0, 1), await store.list('a/')],
        [undefined, undefined, []],
      );
    });

    test('it passes the check that each role makes at its start, which leaves nothing', async () => {
      await checkStore(store);
      assert.deepEqual(await store.list('probes/'), []);
    });

    test('a listing has every object under its prefix, past one page', async () => {
      const keys = Array.from({ length: 1010 }, (_, index) => `many/${index % 2}/${String(index).padStart(4, '0')}`);
      await mapLimited([...keys, 'manyother/x'], 16, (key) => store.put(key, Buffer.from('abc')));
      assert.deepEqual(
        await store.list('many/'),
        keys.sort().map((key) => ({ key, bytes: 3 })),
      );
    });

    test('pages give each key once and in order, from any prefix, and show a change', async () => {
      const keys = ['a1', 'a2/x', 'a2/y/z', 'a3.json', 'ab/0', 'b'].map((name) => `paged/${name}`);
      for (const key of keys) await store.put(key, Buffer.of());
      const paged = async (prefix, limit) => {
        const entries = [];
        for (let page; page?.length !== 0; entries.push(...page)) {
          page = await store.page(prefix, entries.at(-1)?.key, limit);
        }
        return entries.map(({ key }) => key);
      };
      for (const limit of [1, 2, 10]) assert.deepEqual(await paged('paged/', limit), keys);
      assert.deepEqual(await paged('paged/a', 2), keys.slice(0, -1));
      assert.deepEqual(await paged('paged/a2', 1), keys.slice(1, 3));

      const [first] = await store.page('paged/', 'paged/a0', 1);
      await store.put(first.key, Buffer.from('other'));
      const [second] = await store.page('paged/', undefined, 1);
      assert.deepEqual([second.key, second.bytes, second.stamp === first.stamp], [keys[0], 5, false]);
      assert.ok(Math.abs(second.modifiedAt - Date.now()) < 60_000);
    });

    test('of writers that race for one version, exactly one wins', async () => {
      for (const round of ['create', 'replace']) {
        const version = (await store.get('raced'))?.version;
        const wins = await Promise.all(
          [0, 1, 2, 3, 4, 5].map((n) => store.putIf('raced', Buffer.from(`${round} ${n}`), version)),
        );
        assert.equal(wins.filter(Boolean).length, 1);
        assert.equal((await store.get('raced')).data.toString(), `${round} ${wins.indexOf(true)}`);
      }
    });

    test('a write over a version that was deleted does not bring the object back', async () => {
      await store.put('deleted', Buffer.from('old'));
      const { version } = await store.get('deleted');
      await store.delete('deleted');
      assert.equal(await store.putIf('deleted', Buffer.from('new'), version), false);
      assert.equal(await store.get('deleted'), undefined);
    });

    if (kind !== 'folder') {
      test('wrong credentials and a missing bucket are refusals', async (t) => {
        const open = (variables) => openStore(readConfig({ ...backend.variables, ...variables }));
        const elsewhere = await open({ COPPICE_STORE: 's3://missing', COPPICE_S3_CREATE_BUCKET: 'false' });
        await assert.rejects(elsewhere.get('a'), { type: 'StoreRefused', message: /NoSuchBucket/ });
        t.after(() => Object.assign(process.env, backend.variables));
        process.env.AWS_SECRET_ACCESS_KEY = 'not-the-secret';
        await assert.rejects((await open()).get('a'), { type: 'StoreRefused', message: /SignatureDoesNotMatch/ });
      });
    }

    test('concurrent updates of a record are all kept, and a damaged one is named', async () => {
      const records = new Records(store, 'counters/', z.number());
      await Promise.all(Array.from({ length: 12 }, () => records.update('n', (value = 0) => value + 1)));
      assert.equal(await records.get('n'), 12);
      await store.put('counters/n', Buffer.from('{"format":2,"value":1}'));
      await assert.rejects(records.get('n'), /counters\/n is from a newer release/);
      await store.put('counters/n', Buffer.from('{"format":1,"val'));
      await assert.rejects(records.get('n'), /counters\/n is damaged/);
    });

    test('a checkpoint from a stale epoch, or an older one, is refused', async () => {
      const checkpoints = new Checkpoints(store);
      const at = (takenAt) => ({ snapshotId: `s${takenAt}`, hostId: 'h', takenAt });
      await checkpoints.commit('box', 1, at(20));
      await checkpoints.commit('box', 1, at(10));
      assert.deepEqual(await checkpoints.claim('box', 2), at(20));
      await checkpoints.commit('box', 1, at(30));
      assert.deepEqual(await checkpoints.get('box'), at(20));
      await checkpoints.commit('box', 3, at(5));
      assert.deepEqual(await checkpoints.get('box'), at(5));
    });
  });
}

test('a folder that has become read-only refuses, and is not taken for an outage', async (t) => {
  const folder = scratchFolder();
  execFileSync('mount', ['-t', 'tmpfs', 'store', folder]);
  t.after(() => {
    execFileSync('umount', ['--lazy', folder]);
    rmSync(folder, { recursive: true });
  });
  const store = await openStore(readConfig({ COPPICE_STORE: folder }));
  execFileSync('mount', ['-o', 'remount,ro', folder]);
  await assert.rejects(store.put('a', Buffer.from('x')), { type: 'StoreRefused', message: /read-only/ });
});
