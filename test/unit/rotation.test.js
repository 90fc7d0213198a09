import assert from 'node:assert/strict';
import { rmSync } from 'node:fs';
import { after, test } from 'node:test';
import { deferred } from '../../dist/domain/async.js';
import { Keys } from '../../dist/domain/keys.js';
import { keepEarlierSecrets } from '../../dist/storage/catalog/resealing.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { openKeys } from '../../dist/workers/keys.js';
import { scratchFolder } from '../support/processes.js';
import { until } from '../support/wait.js';

const folder = scratchFolder();
after(() => rmSync(folder, { recursive: true }));
const [old, next] = ['a', 'b'].map((letter) => letter.repeat(32));

test('processes one step of a rotation apart accept all that the other makes', () => {
  const steps = [
    new Keys(old),
    new Keys(old, { nextSecret: next }),
    new Keys(next, { oldSecret: old }),
    new Keys(next),
  ];
  const accepts = (reader, maker) => [
    reader.acceptedTokens('envd', 'id').includes(maker.envdToken('id')),
    reader.hostKey('host', maker.fingerprint).equals(maker.hostKey('host')),
    reader.hasSigned('upload', ['x'], maker.sign('upload', ['x'])),
  ];
  for (const [at, later] of steps.slice(1).entries()) {
    for (const [reader, maker] of [
      [later, steps[at]],
      [steps[at], later],
    ]) {
      assert.deepEqual(accepts(reader, maker), [true, true, true]);
      assert.deepEqual(reader.unseal(maker.seal({ a: 'b' })), { a: 'b' });
    }
  }
  assert.deepEqual(accepts(steps[3], steps[0]), [false, false, false]);
});

test('a process that starts while the store is silent makes no id until it knows the first secret', async () => {
  const store = new FolderStore(folder);
  await keepEarlierSecrets(store, new Keys(next, { oldSecret: old }));
  const answering = deferred();
  const keys = await openKeys(
    { secret: next, timeScale: 0.01 },
    { get: (key) => answering.promise.then(() => store.get(key)) },
  );
  const sealed = new Keys(old).seal({ a: 'b' });
  assert.throws(() => keys.digest('key'), { type: 'Unavailable' });
  assert.throws(() => keys.unseal(sealed), { type: 'Unavailable' });
  answering.resolve();
  assert.equal(await until('it knows', () => keys.digest('key')), new Keys(old).digest('key'));
  assert.deepEqual(keys.unseal(sealed), { a: 'b' });
});
