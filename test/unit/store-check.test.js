import assert from 'node:assert/strict';
import { rmSync } from 'node:fs';
import { test } from 'node:test';
import { counted } from '../../dist/storage/stores/counted-store.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { checkStore, UnsafeStore } from '../../dist/storage/stores/store-check.js';
import { scratchFolder } from '../support/processes.js';
import { sleep } from '../support/wait.js';

const writeAnyway = (store, key, data) => store.put(key, data).then(() => true);

/** By what the check must say: how a sound store is spoilt. */
const faults = {
  'ignores If-None-Match': (store) => ({
    putIf: (key, data, version) => (version ? store.putIf(key, data, version) : writeAnyway(store, key, data)),
  }),
  'ignores If-Match': (store) => ({
    putIf: (key, data, version) => (version ? writeAnyway(store, key, data) : store.putIf(key, data, version)),
  }),
  'are not atomic': (store) => ({
    async putIf(key, data, version) {
      if ((await store.get(key))?.version !== version) return false;
      await sleep(200);
      return writeAnyway(store, key, data);
    },
  }),
  'does not give back what was just written': (store) => {
    let first;
    return { get: (key) => (first ??= store.get(key)) };
  },
  'wrong bytes for a range': (store) => ({ getRange: async (key) => (await store.get(key)).data }),
  'does not list what was just written': () => ({ list: async () => [] }),
  'still gives what was just deleted': (store) => {
    let last;
    return { get: async (key) => (last = (await store.get(key)) ?? last) };
  },
};

for (const [fault, spoil] of Object.entries(faults)) {
  test(`the check of a store finds the fault "${fault}", and leaves nothing`, async (t) => {
    const folder = scratchFolder();
    t.after(() => rmSync(folder, { recursive: true }));
    const store = counted(new FolderStore(folder));
    await assert.rejects(
      checkStore({ ...store, ...spoil(store) }),
      (error) => error instanceof UnsafeStore && error.message.includes(fault),
    );
    assert.deepEqual(await store.list('probes/'), []);
  });
}

test('a store that never answers the losers of a race passes', async (t) => {
  const folder = scratchFolder();
  t.after(() => rmSync(folder, { recursive: true }));
  const store = counted(new FolderStore(folder));
  let writing = 0;
  let unanswered = 0;
  async function putIf(...write) {
    if (writing > 0) throw new Error(`Write ${++unanswered} was not answered in time`);
    writing++;
    return store.putIf(...write).finally(() => writing--);
  }
  await checkStore({ ...store, putIf });
  assert.equal(unanswered, 2);
});
